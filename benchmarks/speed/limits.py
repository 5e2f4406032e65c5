"""How near the encoder comes to the machine's rate of matrix products, and where the other time goes."""

import timeit
from dataclasses import replace

import torch

from benchmarks.common import timed
from benchmarks.speed.engines import job_of
from benchmarks.tasks import BASE, MNLI, WMT
from smallfirst.core.model_signature import Decoding
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, in_order
from smallfirst.models.local.torch_weights import PackedLinear
from smallfirst.models.model_config import ModelSpec


def _engine(name, precision, max_new_tokens):
    spec, hardware = ModelSpec(model=BASE, engine=name, precision=precision), Hardware("cpu")
    return engine_registry.loaded(
        engine_registry.sign(spec, Decoding(max_new_tokens=max_new_tokens), hardware), hardware
    )


@torch.inference_mode()
def encoder(given):
    layer, inputs = torch.nn.Linear(2048, 2048, bias=False), torch.randn(2048, 2048)
    best = min(
        min(timeit.repeat(lambda one=one: one(inputs), number=1, repeat=8)) for one in (layer, PackedLinear(layer))
    )
    peak = 2 * 2048**3 / best / 1e9
    examples = job_of(given, MNLI, BASE, 96).examples
    with _engine("transformers", "float32", 1) as engine:
        ids, config = engine.vocabulary.encode(examples)[0], engine.model.config
        batches = [engine.batch([ids[at] for at in rows]) for rows in engine._batches(ids, {"cpu": 1024})]
        each = config.num_layers * 2 * config.d_model
        work = sum(each * len(one) * (4 * config.d_model + 3 * config.d_ff + 2 * len(one)) for one in ids.values())
        seconds = min(timed(lambda: [batch.encode() for batch in batches])[0] for _ in range(2))
        with torch.profiler.profile() as profile:
            [batch.encode() for batch in batches]
    times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    products = sum(value for key, value in times.items() if "linear" in key) / sum(times.values())
    yield (
        f"The best float32 matrix product runs at {peak:.0f} GFLOP/s. Base's float32 encoder on transformers does its "
        f"useful work at {work / seconds / 1e9:.0f}, or {work / seconds / 1e9 / peak:.0%} of that, and spends "
        f"{products:.0%} of its time in its linear layers."
    )


def phases(given):
    for task in (MNLI, WMT):
        job, seconds = job_of(given, task, BASE, 96), []
        for own in (replace(job, max_new_tokens=1), job):
            with _engine("ct2", "int8", own.max_new_tokens) as engine:
                seconds.append(timed(in_order, engine.generate(own.examples))[0])
        yield f"On {task.name} at int8, the input and the first token take {seconds[0] / seconds[1]:.0%} of the time."
