"""The files of OpenAI's Batch API, joined on `custom_id` into lines of the exchange format."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.formatting import count
from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.core.temp_storage import DiskDict, DiskSet, Spool
from smallfirst.data.row import Row, as_number, as_text, respelled
from smallfirst.logs.logged_call import FAILED, Skipped
from smallfirst.logs.logged_models import common_name, undated
from smallfirst.logs.logged_reply import answer_in, is_reply
from smallfirst.logs.logged_request import request_of
from smallfirst.models.output_faults import Faults
from smallfirst.recording.exchange_reader import OUTPUT_KEYS

MALFORMED = (LookupError, TypeError, AttributeError, ValueError)


def is_batch_line(row: Row) -> bool:
    return "custom_id" in row.fields and "outputs" not in row.fields


def joined(rows: Iterable[Row], known_models: Collection[str]) -> Iterator[Row]:
    """Results name their model. Requests add the input, and other lines the references, split and other columns."""
    join = _Join()
    bad = Spool[Row]()
    for row in rows:
        try:
            join.add(row)
        except SmallfirstError as error:
            bad.append(Row(row.where, {}, str(error).removeprefix(f"{row.where}: ")))
    if join.failures:
        log.warning(f"Some request failed for {count(join.failures, 'example')}, such as {join.first_failure!r}.")
    yield from join.lines(known_models)
    yield from bad


class _Join:
    def __init__(self) -> None:
        self._lines = DiskDict()
        self._places = Spool[tuple[str, str]]()
        self._failed = DiskSet()
        self._faults: dict[str, Faults] = defaultdict(Faults)
        self._rivals: set[str] = set()  # models of which two snapshots answered one request
        self.failures = 0
        self.first_failure: str | None = None

    def add(self, row: Row) -> None:
        if row.problem:
            raise row.error(row.problem)
        key = "custom_id" if "custom_id" in row.fields else "id"
        id = as_text(row.require(key, "Each line of a batch's files has one."))
        [line] = self._lines.get([ascii(id)])
        is_new = line is None
        line = line or {"outputs": {}}
        if "response" in row.fields or "error" in row.fields:
            self._add_result(row, id, line)
        elif isinstance(row.fields.get("body"), dict):
            line |= _request(row)
        else:
            line |= {name: respelled(value) for name, value in row.fields.items() if name != "outputs"}
        self._lines.update([(ascii(id), line)])
        if is_new:
            self._places.append((id, row.where))

    def _add_result(self, row: Row, id: str, line: Json) -> None:
        response: Any = row.fields.get("response")
        try:
            status = as_number(response.get("status_code", 200)) if isinstance(response, dict) else None
            if row.fields.get("error") or status != 200:
                raise Skipped(FAILED)
            body = response["body"]
            if not is_reply(body):
                raise ValueError
            model = as_text(body["model"])
            output = answer_in(body, None)
        except Skipped:
            self.failures += self._failed.add(id)
            self.first_failure = self.first_failure or id
            return
        except MALFORMED:
            raise row.error("its response has no 'model' with 'choices' or an 'output'. Remove the line.") from None
        if model in line["outputs"]:
            raise row.error(f"{model} has two results for {id!r}. Give each request a custom_id of its own.")
        self._rivals |= {undated(model)} & set(map(undated, line["outputs"]))
        self._faults[model].note(model, output)
        line["outputs"][model] = {name: getattr(output, name) for name in OUTPUT_KEYS}
        line["time"] = body.get("created") or body.get("created_at") or line.get("time")

    def lines(self, known_models: Collection[str]) -> Iterator[Row]:
        snapshots: dict[str, list[str]] = defaultdict(list)
        for model in self._faults:
            snapshots[model if undated(model) in self._rivals else undated(model)].append(model)
        names: dict[str, str] = {}
        for logged in snapshots.values():
            is_rival = undated(logged[0]) in self._rivals
            names |= dict.fromkeys(logged, logged[0] if is_rival else common_name(logged, known_models))
            if len(logged) > 1:
                log.warning(f"Taking {', '.join(logged)} as one model, {names[logged[0]]}.")
        for id, where in self._places:
            [line] = self._lines.get([ascii(id)])
            if outputs := {names[model]: line["outputs"][model] for model in names if model in line["outputs"]}:
                yield Row(where, line | {"id": id, "outputs": outputs})


def _request(row: Row) -> Json:
    try:
        request = request_of(row.fields["body"])
    except Skipped as reason:
        raise row.error(f"it is one of the requests {reason}. Remove the line.") from None
    except MALFORMED:
        raise row.error("its body has no 'messages', 'input' or 'prompt' that can be read. Mend the line.") from None
    return request.stored_input() | {"settings": dict(request.settings)}
