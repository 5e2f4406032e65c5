"""Rules that read the request and earlier stages see the same in a replay and in a live run."""

from dataclasses import replace

import pytest

import smallfirst as sf
from smallfirst.cascade.stage import Stage, Threshold
from smallfirst.rules.rule_registry import make_rule
from tests.support.fake_engine import sums


class ShortInputs:
    needs = ["request"]

    def score(self, outputs):
        assert not any(hasattr(output.request, "references") for output in outputs)
        return [-len(output.request.as_text()) for output in outputs]


class Seconded:
    needs = ["text", "earlier"]

    def score(self, outputs):
        return [sum(before.text == output.text for before in output.earlier.values()) for output in outputs]


@pytest.fixture
def recording(fake, tmp_path):
    return sf.record(sums(200), ["fake:small", "fake:middle", "fake:large"], tmp_path / "r")


def deferred_ids(cascade):
    return [row["id"] for row, answer in zip(sums(200), cascade.batch(sums(200)), strict=True) if answer.deferred]


@pytest.mark.slow
def test_a_rule_reads_the_request_and_never_its_references(recording):
    cascade = sf.fit(recording, models=["fake:small", "fake:large"], defer=0.5, rule=f"{__name__}:ShortInputs")
    assert deferred_ids(cascade) == sf.check(cascade, recording).deferred == [f"s{n}" for n in range(100, 200)]


@pytest.mark.slow
def test_a_rule_reads_the_outputs_of_the_stages_before(recording, fake):
    cascade = sf.fit(recording, models=["fake:small", "fake:large"], defer=0.5, rule="chow-sum")
    small, large = cascade.fitted.stages
    signature = small.signature.model_copy(update={"model": "middle"})
    middle = Stage("fake:middle", signature, rule=make_rule(f"{__name__}:Seconded"), threshold=Threshold(0.5))
    cascade.fitted = replace(cascade.fitted, stages=(replace(small, threshold=Threshold(1.0)), middle, large))
    answers = cascade.batch(sums(200))
    first = sf.Cascade(replace(cascade.fitted, stages=(Stage("fake:small", small.signature),))).batch(sums(200))
    wrong = [answer.text != row["reference"] for answer, row in zip(first, sums(200), strict=True)]
    assert [answer.model for answer in answers] == ["fake:large" if is_wrong else "fake:middle" for is_wrong in wrong]
    shares = [stage["answers"] for stage in sf.check(cascade, recording).to_dict()["stages"]]
    assert shares == pytest.approx([0, 1 - sum(wrong) / 200, sum(wrong) / 200])
    assert 20 < sum(wrong) < 80
