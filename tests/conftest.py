import gc
import json
import re

import pytest

from smallfirst.core.output import Output
from smallfirst.metrics.judge import WRONG_ANSWERS

pytest.register_assert_rewrite("tests.support")

SLOWEST = {"test_cluster", "test_home", "test_install", "test_llama_server", "test_package", "test_speech"}


def pytest_ignore_collect(collection_path, config):
    """Where slow tests are left out, a file of them is not even imported, since that alone takes seconds."""
    quick = config.getoption("markexpr") == "not slow" and collection_path.name.startswith("test_")
    return (quick and "\npytestmark = pytest.mark.slow" in collection_path.read_text(encoding="utf-8")) or None


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST)
    gc.freeze()  # unloading a model collects garbage, which would walk all that has been imported


@pytest.fixture
def fake():
    from smallfirst.models import engine_registry
    from tests.support import fake_engine

    fake_engine.install()
    engine = fake_engine.FakeEngine
    engine.calls, engine.most_loaded, engine.fail_after = [], 0, None
    yield engine
    del engine_registry.ENGINES["fake"]


@pytest.fixture
def upstream():
    from tests.support.upstream import Upstream

    with Upstream() as server:
        yield server


@pytest.fixture
def judges(fake, monkeypatch, tmp_path):
    """`longer` prefers the longer answer, and `first` says A, unless one is nonsense. Others repeat their own name."""

    def verdict(engine, example):
        fake.calls.append((engine.model, example.prompt))
        answers = [json.loads(one) for one in re.findall(r"^Answer [AB]: (.*)$", example.prompt, re.MULTILINE)]
        a, b = (-1 if answer in WRONG_ANSWERS else len(answer) for answer in answers)
        longer = "A" if a > b else "B" if b > a else "tie"
        return Output({"longer": longer, "first": "A" if min(a, b) >= 0 else longer}.get(engine.model, engine.model))

    monkeypatch.setattr(fake, "_output", verdict)
    monkeypatch.setattr("smallfirst.metrics.judge.cache_folder", lambda: tmp_path)
    return fake
