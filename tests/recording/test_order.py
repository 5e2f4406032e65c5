"""A recording that was stopped early is a fair sample of the draws."""

from itertools import islice

import numpy as np
import pytest
import scipy.stats

import smallfirst as sf
from smallfirst.recording.missing_outputs import MissingOutputs
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import load_replay
from smallfirst.recording.writer import new_model
from tests.support.fake_engine import sums
from tests.support.helpers import imported


@pytest.mark.slow
def test_the_first_examples_come_evenly_from_the_whole_file(tmp_path):
    lines = [{"id": str(row), "prompt": f"row {row}", "outputs": {"a": {"quality": 1}}} for row in range(20_000)]
    missing = MissingOutputs(RecordingReader(imported(tmp_path, lines)), new_model("b", 1), embeddings=False)
    first = [int(example.id) / 20_000 for example in islice(missing, 500)]
    assert scipy.stats.kstest(first, "uniform").pvalue > 0.01


def stopped_after(inputs, rows, folder, monkeypatch, **options):
    whole = MissingOutputs.__iter__
    monkeypatch.setattr(MissingOutputs, "__iter__", lambda missing: islice(whole(missing), inputs))
    return load_replay(sf.record(rows, ["fake:small", "fake:large"], folder / "r", **options))


@pytest.mark.slow
def test_copies_beyond_the_stop_are_not_counted(tmp_path, fake, monkeypatch):
    frequent = [{"id": f"f{copy}", "prompt": "1000000 + 7", "reference": "1000007"} for copy in range(400)]
    replay = stopped_after(300, sums(1600) + frequent, tmp_path, monkeypatch)
    copies = sum(id.startswith("f") for id in replay.examples["id"].to_pylist())
    assert (len(fake.calls), len(replay) - copies) == (600, 299)
    assert scipy.stats.binomtest(copies, len(replay), 0.2).pvalue > 0.01
    assert replay.left_out.unanswered == 2000 - len(replay)


def test_a_group_is_asked_together(tmp_path, fake, monkeypatch):
    rows = [row | {"topic": str(number % 40)} for number, row in enumerate(sums(200))]
    replay = stopped_after(50, rows, tmp_path, monkeypatch, group="topic")
    assert np.bincount(replay.clusters).tolist() == [5] * 10
