"""Which inputs run together."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallfirst.jobs.run.resumable_output import LineJob
from smallfirst.models.batching import evenly


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), max_size=80), st.integers(1, 256), st.integers(1, 20), st.integers(1, 8))
def test_each_input_is_in_one_batch_within_the_limits(lengths, max_tokens, max_rows, replicas):
    batches = evenly(dict(enumerate(lengths)), max_tokens, max_rows, replicas)
    assert sorted(at for batch in batches for at in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[at] for at in batch) <= max_tokens
        assert len(batch) <= max_rows


@pytest.mark.parametrize(("rows", "replicas", "sizes"), [(24, 2, [6] * 4), (12, 1, [6, 6]), (3, 4, [1] * 3)])
def test_replicas_get_equal_work(rows, replicas, sizes):
    assert list(map(len, evenly(dict.fromkeys(range(rows), 10), 100, 64, replicas))) == sizes


@pytest.mark.parametrize(
    ("rows", "known", "sizes"),
    [(150, 150, [150]), (600, 600, [128, 472]), (150, 0, [128, 22]), (3000, 3000, [128, 256, 512, 1024, 1024, 56])],
)
def test_windows_double_up_to_their_limit_and_take_in_a_few_last_rows(rows, known, sizes):
    assert list(map(len, LineJob(list, "", "", 1024).windows(iter(range(rows)), known))) == sizes
