"""`run` from a folder of Parquet files."""

import pyarrow.parquet as pq
import pytest

import smallfirst as sf
from tests.support.helpers import read_lines
from tests.support.jobs import write_parquet_folder
from tests.support.serving import sums_cascade


def test_each_file_gets_its_answers_once_and_they_are_those_of_one_file(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url)
    data = write_parquet_folder(tmp_path / "in", [*(f"{number} + 2" for number in range(29)), ""])
    (data / "_temporary").mkdir()
    (data / "_temporary" / "half.parquet").write_bytes(b"PAR1")
    pq.write_table(pq.read_table(data / "day=0" / "part.parquet").slice(0, 0), data / "day=0" / "rowless.parquet")
    whole = sf.run(cascade, data, tmp_path / "whole.jsonl")
    upstream.requests.clear()
    for _ in range(2):
        parts = sf.run(cascade, data, tmp_path / "out")
        assert (parts.rows, parts.errors, parts.deferred) == (30, 1, whole.deferred)
        assert parts.cost == pytest.approx(whole.cost)
        assert len(upstream.asked("small")) == 29
    assert parts.first_error.startswith("day=2/part.parquet, id q29: ")
    assert sorted((tmp_path / "out").glob("*/*.parquet")) == [
        tmp_path / f"out/day={day}/part.parquet" for day in range(3)
    ]
    assert parts.to_frame()["answer"].tolist()[:29] == [line["answer"] for line in read_lines(whole.path)[:29]]
    for name in ("answers", "answers.parquet"):
        with pytest.raises(sf.SmallfirstError, match="would be read as inputs"):
            sf.run(cascade, data, data / name)
