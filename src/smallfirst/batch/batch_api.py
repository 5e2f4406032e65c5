"""The files of OpenAI's Batch API, joined on `custom_id` into lines of the exchange format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.core.text import count
from smallfirst.data.row import Row, as_text
from smallfirst.engines.faults import Faults
from smallfirst.protocols.openai.replies import Malformed, output_of
from smallfirst.recording.exchange import OUTPUT_KEYS


def is_batch_line(row: Row) -> bool:
    return "custom_id" in row.fields and "outputs" not in row.fields


def joined(rows: Iterable[Row]) -> Iterator[Row]:
    """Results name their model. Requests add the input, and other lines the references, split and other columns.

    A batch holds 50,000 requests at most, so they are joined in memory.
    """
    lines: dict[str, Json] = defaultdict(lambda: {"outputs": {}})
    places: dict[str, str] = {}
    models: dict[str, Faults] = defaultdict(Faults)
    failed: set[str] = set()

    def add(row: Row) -> None:
        if row.problem:
            raise row.error(row.problem)
        key = "custom_id" if "custom_id" in row.fields else "id"
        id = as_text(row.require(key, "Each line of a batch's files has one."))
        line, fields = lines[id], row.fields
        places.setdefault(id, row.where)
        if "response" in fields or "error" in fields:
            if not (result := _result(row)):
                failed.add(id)
                return
            model, output = result
            if model in line["outputs"]:
                raise row.error(f"{model} has two results for {id!r}. Give each request a custom_id of its own.")
            models[model].note(model, output)
            line["outputs"][model] = {name: getattr(output, name) for name in OUTPUT_KEYS}
        elif isinstance(fields.get("body"), dict):
            line |= {k: v for k, v in fields["body"].items() if k in ("prompt", "messages", "tools", "response_format")}
        else:
            line |= {name: value for name, value in fields.items() if name != "outputs"}

    bad = []
    for row in rows:
        try:
            add(row)
        except SmallfirstError as error:
            bad.append(Row(row.where, {}, str(error).removeprefix(f"{row.where}: ")))
    if failed:
        log.warning(f"Some request failed for {count(len(failed), 'example')}, such as {min(failed)!r}.")
    for id, line in lines.items():
        if outputs := {model: line["outputs"][model] for model in models if model in line["outputs"]}:
            yield Row(places[id], line | {"id": id, "outputs": outputs})
    yield from bad


def _result(row: Row) -> tuple[str, Output] | None:
    response: Any = row.fields.get("response")
    if row.fields.get("error") or not isinstance(response, dict) or response.get("status_code", 200) != 200:
        return None
    try:
        body = response["body"]
        return as_text(body["model"]), output_of(body, logprobs=bool(body["choices"][0].get("logprobs")))
    except (Malformed, LookupError, TypeError, AttributeError):
        raise row.error("its response is not a completion with a 'model' and 'choices'. Remove the line.") from None
