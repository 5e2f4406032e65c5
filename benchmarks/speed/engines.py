"""Our engines beside the peers."""

import multiprocessing
import random
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.speed import sides
from benchmarks.speed.turns import contest, quality_of
from benchmarks.tasks import BASE, MNLI, SMALL, TRIVIA, WMT
from smallfirst.core.example import Example
from smallfirst.data.presets import Preset, preset
from smallfirst.data.row_to_example import add_shots, pick_shots, read_examples, sample
from smallfirst.data.template import Template
from tests.support.helpers import read_lines

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def job_of(given, task, model, size, shots=0):
    own = preset(task.name)
    examples = read_examples(task.rows(given)[0][: size + shots], Template(text=own.template), own)
    examples = list(add_shots(examples, Template(shots=pick_shots(examples, shots, 0) if shots else ())))
    return sides.Job(model, examples, own.max_new_tokens)


def t5(given):
    for task, size in ((MNLI, 256), (WMT, 128)):
        job = job_of(given, task, BASE, size)
        peers = {"CTranslate2": sides.translator} | ({"`generate`": sides.generate} if given.generate else {})
        yield from contest(given, f"Base, {task.name}", job, {"`record`": sides.record}, peers, quality_of(task.name))


def choices(given):
    ours = {"`record --choices`": partial(sides.record, choices=preset(MNLI.name).fixed_labels)}
    job = job_of(given, MNLI, BASE, 128)
    return contest(given, "Base, mnli", job, ours, {"`record`": sides.record}, quality_of(MNLI.name))


def classifier(given):
    reviews = random.Random(0).sample(read_lines(given.data / "imdb.jsonl"), 160)
    labels = ("NEGATIVE", "POSITIVE")
    examples = [Example(row["text"], id=str(at), references=(labels[row["label"]],)) for at, row in enumerate(reviews)]
    peers = {"its pipeline": sides.pipeline, "its pipeline, in sorted batches": partial(sides.pipeline, batch_size=8)}
    job = sides.Job(DISTILBERT, examples, 1)
    return contest(given, "DistilBERT, imdb", job, {"`record`": sides.record}, peers, quality_of(metric="exact"))


def embeddings(given):
    for task in (MNLI, WMT):
        ours = {"`record --embeddings`": partial(sides.record, embeddings=True)}
        peers = {"`generate` with states and logits": partial(sides.generate, signals=True)}
        yield from contest(
            given, f"Base, {task.name}", job_of(given, task, BASE, 64), ours, peers, quality_of(task.name)
        )


def shots(given):
    job = job_of(given, TRIVIA, "HuggingFaceTB/SmolLM2-360M-Instruct", 64, shots=5)
    work = "SmolLM2-360M, 5-shot triviaqa"
    return contest(
        given, work, job, {"`record`": sides.record}, {"CTranslate2": sides.generator}, quality_of(metric="f1")
    )


def whisper(given):
    clips = sample(
        read_examples(given.data / "librispeech" / "manifest.jsonl", Template(), Preset(reference="text")), 32, 0
    )
    ours, peers = {"`record`": partial(sides.record, language="en")}, {"faster-whisper": sides.faster_whisper}
    return contest(
        given,
        "Whisper Tiny, LibriSpeech",
        sides.Job("openai/whisper-tiny", clips, 224),
        ours,
        peers,
        quality_of(metric="wer"),
    )


def _peak(side, job):
    """Not `ru_maxrss`, which starts at the parent's peak."""
    side(job)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(given):
    """Peak megabytes, each in a process of its own, as the limit on the output grows."""
    job = job_of(given, WMT, SMALL, 400)
    job = replace(job, examples=sorted(job.examples, key=lambda one: len(one.prompt))[-32:])
    for name, side in (
        ("`record --embeddings`", partial(sides.record, embeddings=True)),
        ("`generate`", partial(sides.generate, signals=True)),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            peaks = [pool.submit(_peak, side, replace(job, max_new_tokens=steps)).result() for steps in (8, 128)]
        yield f"{name} on 32 long sentences peaks at {peaks[0]:,.0f} MB for 8 steps and {peaks[1]:,.0f} MB for 128."
