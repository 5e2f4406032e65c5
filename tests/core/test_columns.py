"""The quick ways with many rows give what the plain ways do."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallfirst.core import disk_sort, temp_storage
from smallfirst.core.arrow_columns import evenly, values_of
from smallfirst.core.hashing import digest, digests, prompt_digests, unit_interval
from smallfirst.core.json_writer import dumped

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
texts = st.text(st.characters(exclude_categories=()), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def stored_digest(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


@quick
@given(st.lists(values | st.just(()), max_size=3), texts)
def test_digests_are_those_that_stored_files_hold(parts, prompt):
    assert digest(*parts) == stored_digest(*parts)
    assert prompt_digests([prompt]) == [stored_digest({"prompt": prompt})]
    assert digests(parts, [prompt] * len(parts)) == [stored_digest(part, prompt) for part in parts]
    assert unit_interval([digest(prompt)]).tolist() == [int(stored_digest(prompt)[:13], 16) / 16**13]


@quick
@given(values)
def test_a_line_is_ascii_and_reads_as_the_standard_librarys_does(value):
    assert json.loads(dumped(value).decode("ascii")) == json.loads(json.dumps(value))


@quick
@given(st.lists(st.none() | st.lists(st.none() | st.floats(allow_nan=False), max_size=3), max_size=6))
def test_a_columns_values(lists):
    column = pa.chunked_array([lists[:2], lists[2:]], pa.large_list(pa.float64()))[1:]
    assert values_of(column) == lists[1:]


@pytest.mark.parametrize("run_bytes", [300, 2**20])
def test_a_sort_on_disk_is_a_stable_sort(monkeypatch, run_bytes):
    monkeypatch.setattr(disk_sort, "RUN_BYTES", run_bytes)
    places = np.random.default_rng(0).integers(0, 50, 500) / 50
    rows = disk_sort.DiskSort(pa.schema({"row": pa.int64()}))
    for some in np.array_split(np.arange(500), 37):
        rows.add(pa.table({"row": some}), places[some])
    tables = list(evenly(rows.ranges(), 64))
    assert [len(table) for table in tables] == [64] * 7 + [52]
    assert pa.concat_tables(tables)["row"].to_pylist() == sorted(range(500), key=places.__getitem__)


def test_what_was_seen_is_known():
    drawn = [f"\ud800{number}" for number in np.random.default_rng(0).integers(0, 300, 600)]
    seen = temp_storage.DiskSet()
    assert [seen.add(text) for text in drawn] == [text not in drawn[:row] for row, text in enumerate(drawn)]
    together = temp_storage.DiskSet()
    new = [one for some in temp_storage.chunks(drawn, 11) for one in together.add_all(some)]
    assert new == [text not in drawn[:row] for row, text in enumerate(drawn)]
    assert (drawn[0] in seen, "other" in seen) == (True, False)
