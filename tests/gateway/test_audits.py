"""What an audit keeps."""

import json
import time
from datetime import datetime

import openai
import pytest

import smallfirst as sf
from tests.support.helpers import chat, read_lines
from tests.support.serving import serving, sums_cascade

pytestmark = pytest.mark.slow


def test_a_one_stage_cascades_audits_keep_all_that_fitting_again_needs(upstream, tmp_path):
    saved = sums_cascade(tmp_path, upstream.url, keep=0.5)
    assert sf.Cascade.load(saved).verdict == "single-model"
    began = time.time()
    with serving(saved, "--audit", 1, "--record-to", tmp_path / "traffic") as served:
        create = served.client().chat.completions.create
        for n in range(40):
            reply = create(model="m", messages=chat(f"{n % 20} + 2"), max_tokens=50, stream=bool(n % 2))
            assert not any(piece.choices[0].logprobs for piece in (reply if n % 2 else [reply]))
        create(model="m", messages=chat("1 large:400"))
        create(model="m", messages=chat("1 large:429"))
        with pytest.raises(openai.BadRequestError):
            create(model="m", messages=chat("1 small:400"))
        assert served.stop() == 0
    sf.export(tmp_path / "traffic", tmp_path / "lines.jsonl")
    lines = read_lines(tmp_path / "lines.jsonl")
    failed = {line["messages"][0]["content"]: line for line in lines if "settings" not in line}
    assert failed.keys() == {"1 large:400", "1 small:400"}
    assert "HTTP 400" in failed["1 large:400"]["outputs"]["large"]["error"]
    checksum = json.loads((saved / "cascade.json").read_text())["checksum"]
    draws = [line for line in lines if "settings" in line]
    assert len(draws) == 40
    for line in draws:
        assert (line["settings"], line["served_by"], line["random"]) == ({"max_tokens": 50}, checksum, True)
        assert began <= datetime.fromisoformat(line["time"]).timestamp() <= time.time()
        assert len(line["outputs"]["small"]["logprobs"]) == 3
    assert sf.fit(tmp_path / "traffic", defer=0.4, rule="chow-sum").verdict == "cascade"
    sf.export(sf.import_(tmp_path / "lines.jsonl", tmp_path / "again"), tmp_path / "again.jsonl")
    assert read_lines(tmp_path / "again.jsonl") == lines
