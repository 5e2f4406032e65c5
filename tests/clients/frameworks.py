"""`make clients`: frameworks through the gateway, before upstreams of each protocol."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.providers import Providers
from tests.support.serving import EASY, HARD, serving, three_cascades
from tests.support.upstream import answer

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".clients" / "bin" / "python"
PROGRAMS = [
    "agents",
    *(f"pydantic_ai {provider}:any" for provider in ("openai", "openai-chat", "anthropic")),
    *(f"langchain {api}" for api in ("chat", "responses", "messages")),
]


@pytest.fixture(scope="module", params=range(3), ids=["chat", "responses", "messages"])
def gateway(request, tmp_path_factory):
    with Providers() as upstream:
        cascade = three_cascades(tmp_path_factory.mktemp("clients"), upstream.url)[request.param]
        with serving(cascade.partition("=")[2]) as served:
            yield served


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_answered_by_each_stage(gateway, program):
    # Nothing else is in its environment, so no tracing is on.
    variables = {"OPENAI_BASE_URL": gateway.url, "ANTHROPIC_BASE_URL": gateway.url.removesuffix("/v1")}
    variables |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
    before = gateway.get("/status")["answers"]
    done = subprocess.run(
        [PYTHON, HERE / "programs.py", program, EASY, HARD], env=variables, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]
    for prompt, texts in zip((EASY, HARD), json.loads(done.stdout.splitlines()[-1]), strict=True):
        right = answer("large", prompt)
        assert texts == [right, right, f"The tool said {right}", f"The tool said {right}"]
    after = gateway.get("/status")["answers"]
    assert all(after[model] - before.get(model, 0) >= 2 for model in ("small", "large"))
