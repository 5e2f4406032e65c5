"""`answer` gives back every row, with the user's cells as they were."""

import csv
import datetime
import json
import tempfile
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.styles import Font

import smallfirst as sf
from smallfirst.data.number_formats import shown
from tests.support.helpers import SHARED, cli, needs_shared_data

ADDED = ["answer", "model", "probability", "error"]
ECHO = "python:tests.jobs.test_own_cells:echo"
FAULTS = SHARED.parent / "faults" / "tables"
OPTIONS = {"template": "{text}", "student": "none"}
some = settings(max_examples=30, deadline=None, derandomize=True, database=None)

usual = ["", " ", " a ", "007", "NA", "+1", "-", "-1e-05", "+44 20 7946 0000", "@shop", "text", "a\r\nb", '"', "é😀"]
texts = st.sampled_from(usual) | st.text(" ab1,;|\"'\n\r\t-%", max_size=8)
moments = st.datetimes(datetime.datetime(1950, 1, 1), datetime.datetime(2100, 1, 1))
KINDS = {
    pa.string(): texts | st.just("=1+1"),
    pa.int32(): st.integers(-(2**31), 2**31 - 1),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.date32(): moments.map(datetime.datetime.date),
    pa.timestamp("ns", "Europe/Paris"): moments,
    pa.decimal128(9, 2): st.integers(-999, 999).map(lambda cents: Decimal(cents).scaleb(-2)),
    pa.list_(pa.int8()): st.lists(st.integers(0, 9), max_size=2),
    pa.dictionary(pa.int8(), pa.string()): texts,
}


def echo(text):
    return f"<{text}>"


def expected_answers(inputs):
    return [echo(text) if text and text.strip() else None for text in inputs]


def rows_of(path, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@st.composite
def arrow_tables(draw):
    inputs = ["first", *draw(st.lists(texts | st.none(), max_size=5))]
    columns = {"text": pa.array(inputs)}
    for number, kind in enumerate(draw(st.lists(st.sampled_from(list(KINDS)), max_size=4))):
        values = draw(st.lists(KINDS[kind] | st.none(), min_size=len(inputs), max_size=len(inputs)))
        columns[f"column {number}"] = pa.array(values, kind)
    return pa.table(columns)


@pytest.mark.slow
@settings(some, max_examples=100)
@given(st.data(), st.lists(st.sampled_from(["", "note", " Note ", "id"]), max_size=3, unique=True), st.booleans())
def test_any_csv(data, others, quote_all):
    header = data.draw(st.permutations(["text", *others]))
    drawn = data.draw(st.lists(st.lists(texts, min_size=len(header), max_size=len(header)), max_size=6))
    rows = [["first"] * len(header), *drawn]
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder) / "in.csv", Path(folder) / "out.csv"
        with source.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL).writerows([header, *rows])
        sf.answer(source, echo, out, **OPTIONS)
        written = rows_of(out)
    assert [row[: len(header)] for row in written] == [header, *rows]
    inputs = [row[header.index("text")].replace("\r\n", "\n").replace("\r", "\n").strip() for row in rows]
    assert [row[len(header)] or None for row in written[1:]] == expected_answers(inputs)


@pytest.mark.slow
@some
@given(arrow_tables())
def test_any_parquet_file(table):
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, source := Path(folder) / "in.parquet")
        written = pq.read_table(sf.answer(source, echo, Path(folder) / "out.parquet", **OPTIONS).path)
        assert written.drop_columns(ADDED).equals(pq.read_table(source))
    assert written["answer"].to_pylist() == expected_answers(table["text"].to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
@settings(some, max_examples=15)
@given(arrow_tables())
def test_any_frame(library, table):
    module = pytest.importorskip(library)
    frame = module.from_arrow(table) if library == "polars" else table.to_pandas().set_axis([7] * len(table))
    with tempfile.TemporaryDirectory() as folder:
        done = sf.answer(frame, echo, Path(folder) / "out.parquet", **OPTIONS)
        answers = pq.read_table(Path(folder) / "out.parquet")["answer"].to_pylist()
    assert done[list(frame.columns)].equals(frame)
    assert [one if isinstance(one, str) else None for one in done["answer"]] == answers
    assert answers == expected_answers(table["text"].to_pylist())


def cells_of(sheet, columns):
    rows = sheet.iter_rows(max_col=columns)
    return [[(cell.value, cell.data_type, cell.number_format) for cell in row] for row in rows]


lines = texts.filter(lambda text: "\r" not in text and text != "text")
values = lines | moments | st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.just("=A1&1")
formats = st.sampled_from(["General", "0.0%", "000", "#,##0.00"])


@pytest.mark.slow
@some
@given(st.lists(st.tuples(lines, values, formats), max_size=5))
def test_any_workbook(rows):
    book = openpyxl.Workbook()
    book.active.append(["text", "value"])
    for number, (text, value, number_format) in enumerate([("first", 1, "0"), *rows], 2):
        book.active.append([text, value])
        if isinstance(value, int | float):
            book.active.cell(number, 2).number_format = number_format
    with tempfile.TemporaryDirectory() as folder:
        book.save(source := Path(folder) / "in.xlsx")
        sheet = openpyxl.load_workbook(sf.answer(source, echo, Path(folder) / "out.xlsx", **OPTIONS).path).active
        assert cells_of(sheet, 2) == cells_of(openpyxl.load_workbook(source).active, 2)
    assert [cell.value for cell in sheet["C"][2:]] == expected_answers(text.strip() for text, _, _ in rows)


def labelled(source, out, *flags, template="{text}"):
    return cli("answer", source, "-m", ECHO, "--template", template, "-o", out, "--student", "none", *flags)


@needs_shared_data
def test_the_reported_tables(tmp_path):
    assert labelled(FAULTS / "one-column.csv", tmp_path / "a.csv", template="{review}").status == 0
    reviews = (FAULTS / "one-column.csv").read_text().splitlines()[1:]
    assert [row[:2] for row in rows_of(tmp_path / "a.csv")[1:]] == [[review, echo(review)] for review in reviews]
    assert labelled(FAULTS / "own-cells.csv", tmp_path / "b.csv", "--json").json["guarded_cells"] == 0
    assert [row[:3] for row in rows_of(tmp_path / "b.csv")] == rows_of(FAULTS / "own-cells.csv")


def test_only_a_cell_that_would_run_is_guarded_and_those_are_counted(tmp_path):
    running = ["=1+1", " =x", "+A1", "-2+3", "@SUM(A1)", "+ SUM (1)", "-2+3+cmd|' /C calc'!A0", "\t=A1", "-Sheet1!A1"]
    harmless = ["+1", "-", "=", "+1 (555) 123-4567", "+1-555-123-4567", "- late, again", "@shop thanks!", "-1e+05"]
    harmless += ["-" + "a" * 120_000, "-" + "1 " * 60_000, "-" + "|" * 120_000]  # which take no time
    result = sf.answer([*running, *harmless], lambda _: "+1", tmp_path / "out.csv", **OPTIONS)
    assert [row[:2] for row in rows_of(result.path)[1:]] == [
        *([f"'{text}", "+1"] for text in running),
        *([text, "+1"] for text in harmless),
    ]
    assert "9 cells would have run as a formula" in str(result)


def test_a_malformed_row_keeps_its_id_and_its_text(tmp_path):
    (source := tmp_path / "in.csv").write_text('text,id\nfine,1\nlate, again,2\n"a" b,3\n')
    assert labelled(source, tmp_path / "out.csv").status == 2
    written = [(*row[:2], bool(row[-1])) for row in rows_of(tmp_path / "out.csv")[1:]]
    assert written == [("fine", "1", False), ("late, again", "2", True), ('"a" b', "3", True)]


def test_json_lines_keep_their_numbers_and_a_broken_line(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "a", "price": [3.00, 1e3]}\n{"text": "b"}\n{"id": 3, oops\n')
    assert labelled(source, tmp_path / "out.jsonl").status == 2
    first, second, broken = (tmp_path / "out.jsonl").read_text().splitlines()
    assert first.startswith('{"text": "a", "price": [3.00, 1e3], "answer": "<a>"')
    assert (list(json.loads(second)), json.loads(broken)["unread_line"]) == (["text", *ADDED], '{"id": 3, oops')


def test_an_ambiguous_header_names_the_flag(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nText, finally\nCheap, but fine\n")
    assert "--header 1 or --header 2" in " ".join(labelled(source, tmp_path / "a.csv").err.split())
    for line, expected in ((1, ["Text, finally", "Cheap, but fine"]), (2, ["Cheap"])):
        assert labelled(source, tmp_path / "a.csv", "--header", line).status == 0
        assert [row[0] for row in rows_of(tmp_path / "a.csv")[1:]] == expected
    assert "no column 'text' in the line that --header 9" in labelled(source, tmp_path / "a.csv", "--header", 9).err
    source.write_text("id,kind\n1,photo\n2,text\n3,video\n")
    assert "could be line 1 or line 3" in labelled(source, tmp_path / "b.csv").err


@pytest.fixture
def workbook(tmp_path):
    """With a title, a second sheet, and two formulas, of which the second has a saved value."""
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["Loans"], [], ["text", "rate", "due", "sum", "twice", "half"]):
        sheet.append(row)
    sheet.append(["car", 0.065, datetime.date(2026, 3, 4), 1200, "=D4*2", "=D4/2"])
    sheet["B4"].number_format, sheet["C4"].number_format, sheet["H4"].font = "0.0%", "d mmm yyyy", Font(bold=True)
    book.create_sheet("Notes").append(["kept"])
    book.save(tmp_path / "plain.xlsx")
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "in.xlsx", "w") as saved:
        for name in plain.namelist():
            content = plain.read(name).replace(b"<v></v>", b"<v/>").replace(b"<v />", b"<v/>")
            saved.writestr(name, content.replace(b"D4/2</f><v/>", b"D4/2</f><v>600</v>"))
    return tmp_path / "in.xlsx"


def test_a_prompt_gets_what_the_sheet_shows_and_the_copy_keeps_types_and_formulas(tmp_path, workbook):
    result = labelled(workbook, tmp_path / "out.xlsx", template="{text} {rate} {due} {sum} {half}")
    assert (result.status, "a formula has no saved value" in result.err) == (0, True)
    for data_only in (False, True):
        before, after = (
            openpyxl.load_workbook(path, data_only=data_only) for path in (workbook, tmp_path / "out.xlsx")
        )
        assert cells_of(after.active, 6) == cells_of(before.active, 6)
    assert (after.active["F4"].value, after["Notes"]["A1"].value) == (600, "kept")
    assert [cell.value for cell in after.active["G"][2:]] == ["answer", "<car 6.5% 4 Mar 2026 1200 600>"]
    streamed = openpyxl.load_workbook(tmp_path / "out.xlsx", read_only=True)
    assert [cell.value for cell in streamed.active[3]][6:] == ADDED
    streamed.close()


def test_a_workbook_goes_to_other_formats_and_a_prompt_never_gets_a_blank_for_a_formula(tmp_path, workbook):
    labelled(workbook, tmp_path / "out.parquet")
    [row] = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert list(row.values())[:7] == ["car", 0.065, datetime.datetime(2026, 3, 4), 1200, "=D4*2", 600, "<car>"]
    labelled(workbook, tmp_path / "out.csv")
    assert rows_of(tmp_path / "out.csv")[1][:7] == ["car", "0.065", "2026-03-04", "1200", "'=D4*2", "600", "<car>"]
    refused = labelled(workbook, tmp_path / "other.csv", template="{text} {twice}")
    assert (refused.status, "'twice' is a formula without a saved value" in refused.err) == (2, True)


def test_what_a_sheet_cannot_hold_as_a_number_becomes_text(tmp_path):
    result = sf.answer(
        [{"text": "a", "id": 2**60 + 1, "n": 2}, {"text": "b", "n": "x"}], echo, tmp_path / "o.xlsx", **OPTIONS
    )
    rows = list(openpyxl.load_workbook(result.path).active.values)[1:]
    assert [row[:3] for row in rows] == [("a", str(2**60 + 1), 2), ("b", None, "x")]


def test_number_formats():
    moment = datetime.datetime(2026, 3, 4, 15, 7, 9)
    accounting = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
    cases = {
        (0.065, "0%"): "7%",
        (2.675, "0.00"): "2.68",
        (-1234.5, '"$"#,##0.00'): "-$1,234.50",
        (-1234.5, "#,##0_);[Red](#,##0)"): "(1,235)",
        (1234.5, "#,##0.00\\ [$€-407]"): "1,234.50 €",
        (-3, accounting): "$(3.00)",
        (0, accounting): "$-",
        (5551234567, "(000) 000-0000"): "(555) 123-4567",
        (1234567, '0.0,,"M"'): "1.2M",
        (0.5, "#.0#"): ".5",
        (12345, "0.00E+00"): "1.23E+04",
        (99999, "0E+00"): "1E+05",
        (2.5, 'General" kg"'): "2.5 kg",
        (moment, "dd/mm/yyyy hh:mm"): "04/03/2026 15:07",
        (moment, "[$-409]dddd, mmmm d, yy h:mm:ss AM/PM;@"): "Wednesday, March 4, 26 3:07:09 PM",
        (moment.time(), "mm:ss"): "07:09",
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm"): "26:05",
        (moment, "mm-dd-yy"): None,
        (1.5, "# ?/?"): None,
        (1, "[>5]0.0;0"): None,
    }
    assert {case: shown(*case) for case in cases} == cases
