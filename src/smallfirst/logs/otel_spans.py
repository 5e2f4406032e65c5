"""OpenTelemetry's spans, in OTLP's JSON or as the SDK prints them. Their attributes follow one of two conventions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.timestamps import moment_of
from smallfirst.data.row import Row, as_text
from smallfirst.logs import openinference, otel_genai
from smallfirst.logs.logged_call import FAILED, NOT_GENERATION, LoggedCall, Skipped, seconds_between, session_in
from smallfirst.logs.message_shapes import decoded
from smallfirst.logs.span_attributes import flattened


def spans_in(envelope: Json) -> Iterator[Json]:
    for resource in _either(envelope, "resourceSpans", "resource_spans", "batches"):
        for scope in _either(resource, "scopeSpans", "scope_spans", "instrumentationLibrarySpans"):
            for span in scope.get("spans") or ():
                yield span | {"attributes": _value({"kvlistValue": {"values": span.get("attributes")}})}


def _either(fields: Json, *names: str) -> list[Json]:
    return next((fields[name] for name in names if fields.get(name)), [])


def matches(row: Row) -> bool:
    is_flat = any(name.startswith("attributes.") for name in row.fields)
    return is_flat or row.has("attributes") or row.has("spanId")


def read(row: Row) -> LoggedCall:
    attributes = _attributes(row)
    convention = next((module for module in (openinference, otel_genai) if module.is_generation(attributes)), None)
    if convention is None:
        raise Skipped(NOT_GENERATION)
    status = as_text(row.first("status.code", "status.status_code", "status_code"))
    if status == "2" or "ERROR" in status.upper() or "error.type" in attributes:
        raise Skipped(FAILED)
    call: LoggedCall = convention.read(attributes)
    start = moment_of(row.first("startTimeUnixNano", "start_time_unix_nano", "start_time"))
    end = moment_of(row.first("endTimeUnixNano", "end_time_unix_nano", "end_time"))
    call.output.seconds = seconds_between(start, end)
    id, parent = (
        row.text("spanId", "span_id", "context.span_id"),
        row.text("parentSpanId", "parent_span_id", "parent_id"),
    )
    return replace(call, id=id, time=start, session=session_in(attributes), parent=parent)


def _attributes(row: Row) -> Json:
    given = decoded(row.fields.get("attributes"))
    if isinstance(given, list):
        given = _value({"kvlistValue": {"values": given}})
    prefixed = {name: value for name, value in row.fields.items() if name.startswith("attributes.")}
    return flattened(given or {name.removeprefix("attributes."): value for name, value in prefixed.items()})


def _value(typed: Json) -> Any:
    """OTLP wraps each value in its type, and writes integers as text."""
    if not typed:
        return None
    kind, value = next(iter(typed.items()))
    if kind.startswith("array"):
        return [*map(_value, value.get("values") or ())]
    if kind.startswith("kvlist"):
        return {pair["key"]: _value(pair.get("value") or {}) for pair in value.get("values") or ()}
    return int(value) if kind.startswith("int") else value
