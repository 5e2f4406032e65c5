"""From a log's records to entries. Each call has its own output, and the calls of one session are one draw."""

from collections.abc import Iterable, Iterator

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.formatting import count
from smallfirst.core.hashing import digest
from smallfirst.core.progress import log
from smallfirst.core.temp_storage import DiskSet
from smallfirst.data.presets import Preset
from smallfirst.data.row import Row, listed
from smallfirst.data.row_to_example import BadRow, split_of
from smallfirst.logs.import_types import Entry, Skips
from smallfirst.logs.log_registry import read_call
from smallfirst.logs.logged_call import REPEATED, WRAPPER, LoggedCall, Skipped
from smallfirst.task.answer_types import answer_of


def log_entries(
    records: Iterable[Row], task: Preset, group: str | None, unnamed: str, skips: Skips
) -> Iterator[Entry | BadRow]:
    """`unnamed` is the model of a call that names none. Only some calls need have the reference or the group."""
    seen = DiskSet()
    unseen_columns = {column for column in (task.reference, group) if column}
    answered = None
    in_sessions = sessions = 0
    for number, row in enumerate(records, 1):
        try:
            call = read_call(row)
            references = task.references(row) if not task.reference or row.has(task.reference) else ()
            if call.id and call.time and not seen.add(_fingerprint(call)):
                raise Skipped(REPEATED)
            if _is_logged_at_two_levels(call, seen):
                raise Skipped(WRAPPER)
        except Skipped as reason:
            skips[str(reason)] += 1
            continue
        except SmallfirstError as error:
            yield BadRow(str(number), str(error))
            continue
        answered = row
        unseen_columns = {column for column in unseen_columns if not row.has(column)}
        id = call.id or str(number)
        while not seen.add(f"id:{id!a}"):  # some servers give every reply the same id
            id = f"{id}-{number}"
        if call.session and not group:
            in_sessions += 1
            sessions += seen.add(f"session:{call.session!a}")
        example = Example.of(
            call.request,
            id=id,
            time=call.time,
            references=references,
            split=split_of(row.get("split")),
            group=row.text(group) if group else call.session,
        )
        yield Entry(row.where, example, {call.model or unnamed: call.output})
    if sessions < in_sessions:
        log.info(
            f"{count(in_sessions, 'call')} belong to {count(sessions, 'session')}, and a promise counts each session "
            "once. If the calls of a session are unrelated, name a field that tells them apart, as in --group id."
        )
    if answered and unseen_columns:
        raise SmallfirstError(
            f"No call has a field {min(unseen_columns)!r}. {listed(answered.fields)} "
            "A dotted name, such as metadata.label, reaches into one."
        )


def _is_logged_at_two_levels(call: LoggedCall, seen: DiskSet) -> bool:
    """A framework and the SDK under it may each log a call, in a span and in its child. The first one read counts."""
    if not call.parent and not call.id:
        return False
    answer = digest(answer_of(call.output))
    if f"span:{call.parent!a}:{answer}" in seen or f"child:{call.id!a}:{answer}" in seen:
        return True
    for kind, id in (("span", call.id), ("child", call.parent)):
        if id:
            seen.add(f"{kind}:{id!a}:{answer}")
    return False


def _fingerprint(call: LoggedCall) -> str:
    """Equal for one call in two exports that overlap, and not for one input that was asked twice."""
    return digest(call.id, call.time, call.request.key, call.output.text)
