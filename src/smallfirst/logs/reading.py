"""From a log's records to entries. Each call is a draw of its own, with its own output."""

from collections.abc import Iterable, Iterator

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.hashing import digest
from smallfirst.core.scratch import Seen
from smallfirst.data.examples import BadRow, split_of
from smallfirst.data.presets import Preset
from smallfirst.data.row import Row, listed
from smallfirst.logs.call import REPEATED, Call, Skipped
from smallfirst.logs.entry import Entry, Skips
from smallfirst.logs.formats import read_call


def log_entries(
    records: Iterable[Row], task: Preset, group: str | None, unnamed: str, skips: Skips
) -> Iterator[Entry | BadRow]:
    """`unnamed` is the model of a call that names none. Only some calls need have the reference or the group."""
    seen = Seen()
    unseen_columns = {column for column in (task.reference, group) if column}
    answered = None
    for number, row in enumerate(records, 1):
        try:
            call = read_call(row)
            references = task.references(row) if not task.reference or row.has(task.reference) else ()
            if call.id and call.time and not seen.add(_fingerprint(call)):
                raise Skipped(REPEATED)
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
        example = Example.of(
            call.request,
            id=id,
            time=call.time,
            references=references,
            split=split_of(row.get("split")),
            group=row.text(group) if group else None,
        )
        yield Entry(row.where, example, {call.model or unnamed: call.output})
    if answered and unseen_columns:
        raise SmallfirstError(
            f"No call has a field {min(unseen_columns)!r}. {listed(answered.fields)} "
            "A dotted name, such as metadata.label, reaches into one."
        )


def _fingerprint(call: Call) -> str:
    """Equal for one call in two exports that overlap, and not for one input that was asked twice."""
    return digest(call.id, call.time, call.request.key, call.output.text)
