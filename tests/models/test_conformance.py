"""The public engine interface: a user's engines come in as the built-in ones do, and all pass one suite."""

import importlib.metadata
import re

import pytest

import smallfirst as sf
from smallfirst.models import engine_registry
from smallfirst.recording.replay import load_replay
from tests.support.tiny_models import SMALL


def counted(request, model):
    if request.audio:
        return sf.Output(error="It reads text.")
    words = (request.lone_text or "").split()[:3]
    doubt = len(request.lone_text) % 7 / 7 * (model == "small")
    return sf.Output(
        " ".join(words) + "x" * (doubt > 0.6),
        [-doubt] * len(words),
        [f" {word}" for word in words],
        finish_reason="stop",
    )


class Echo(sf.Engine):
    def generate(self, requests, needs):
        yield [(position, counted(request, self.signature.model)) for position, request in enumerate(requests)]


class AsyncEcho(sf.AsyncEngine):
    async def ask(self, request, needs):
        output = counted(request, self.signature.model)
        output.tokens = None
        output.logprobs = output.logprobs and output.logprobs[: request.max_tokens]
        return output


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(engine_registry, "ENGINES", dict(engine_registry.ENGINES))
    return sf.register_engine


@pytest.mark.slow
@pytest.mark.parametrize("engine", [Echo, AsyncEcho])
def test_an_engine_of_one_method_records_fits_and_runs(register, engine, tmp_path):
    register("echo", engine)
    sf.check_engine("echo:small")
    texts = [f"word {'x' * n} and more" for n in range(60)]
    config = tmp_path / "models.toml"
    config.write_text(
        "".join(
            f'[models.{name}]\nmodel = "echo:{name}"\nprices.per_hour = {price}\n'
            for name, price in (("small", 1), ("large", 1e6))
        )
    )
    recording = sf.record(texts, ["small", "large"], tmp_path / "r", config=config)
    assert (load_replay(recording).cost > 0).all()
    sf.fit(recording, defer=0.3, rule="chow-sum").save(tmp_path / "c")
    answers = sf.Cascade.load(tmp_path / "c").batch(texts)
    deferred = [str(number) for number, answer in enumerate(answers, 1) if answer.deferred]
    assert deferred == sf.check(tmp_path / "c", recording).deferred != []


def test_an_installed_package_adds_its_engine_by_an_entry_point(monkeypatch):
    point = importlib.metadata.EntryPoint("echo", f"{__name__}:Echo", engine_registry.ENTRY_POINTS)
    monkeypatch.setattr(engine_registry, "entry_points", lambda group: [point] * (group == point.group))
    assert engine_registry.engine_class("echo") is Echo
    assert (engine_registry.find_spec("echo:small", {}).engine, engine_registry.public_name("echo:small")) == (
        "echo",
        "small",
    )


def test_a_built_in_name_cannot_be_taken(register):
    with pytest.raises(sf.SmallfirstError, match="cannot be called 'openai'"):
        register("openai", Echo)


def test_the_remote_engine_conforms(upstream):
    sf.check_engine(f"openai:small@{upstream.url}")
    assert len(upstream.requests) == 15


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ct2", "transformers"])
def test_the_local_engines_conform(engine, tmp_path):
    (tmp_path / "models.toml").write_text(f'[models.m]\nmodel = "{engine}:{SMALL}"\nprecision = "float32"')
    assert sf.check_engine("m", config=tmp_path / "models.toml") is None


def raising(pairs):
    if any(output.error for _, output in pairs):
        raise FileNotFoundError
    return pairs


def changing(**fields):
    def change(pairs):
        for _, output in pairs:
            for name, value in fields.items():
                setattr(output, name, value(pairs) if callable(value) else value)
        return pairs

    return change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda pairs: pairs[1:], "each position one output"),
        (changing(logprobs=[1.5, 2.0, 0.1]), "above 0"),
        (changing(tokens=["a"]), "differ in number"),
        (changing(tokens=None), "passes a request's max_tokens"),
        (changing(logprobs=[-1.0] * 99, tokens=None), "passes the signature's max_new_tokens"),
        (changing(text=lambda pairs: str(len(pairs))), "depends on what shares its batch"),
        (changing(text=None), "neither a text nor tool calls"),
        (changing(cost=-1.0), "negative"),
        (raising, "raises FileNotFoundError"),
    ],
)
def test_the_suite_finds_each_flaw(register, spoil, problem):
    class Flawed(Echo):
        def generate(self, requests, needs):
            return map(spoil, super().generate(requests, needs))

    register("flawed", Flawed)
    with pytest.raises(sf.SmallfirstError, match=re.escape(problem)):
        sf.check_engine("flawed:small")
