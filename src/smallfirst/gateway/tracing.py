"""Trace headers, and OpenTelemetry spans by the GenAI conventions: one for a request, and one for each model's call."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.gateway.client_errors import is_header
from smallfirst.gateway.traffic_accounts import CallRecord
from smallfirst.models.remote.forwarding import TRACE_HEADERS
from smallfirst.task.answer_types import answer_of
from smallfirst.task.turns import TOOLS, turns_of

REQUEST_ID = "x-request-id"
FORWARDED = ("traceparent", "tracestate", REQUEST_ID, "x-client-request-id")
MAX_HEADER = 512
QUEUED_SPANS = 16_384
ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_PROPAGATOR = TraceContextTextMapPropagator()
_REQUEST_SPAN = ContextVar[Span | None]("request_span", default=None)


def forward_trace_headers(headers: Mapping[str, str]) -> None:
    given = {name: value for name in FORWARDED if (value := headers.get(name))}
    TRACE_HEADERS.set({name: value for name, value in given.items() if len(value) <= MAX_HEADER and is_header(value)})


def start_tracing(stack: ExitStack, may_capture: bool) -> "Tracing | None":
    """None unless the environment names a collector."""
    if not any(map(os.environ.get, ENDPOINTS)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") == "grpc":
        log.warning("Spans go out by OTLP over HTTP, and not gRPC. Name the collector's HTTP port, usually 4318.")
    named = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "smallfirst"}
    provider = TracerProvider(resource=Resource.create(named), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), QUEUED_SPANS))
    stack.callback(provider.shutdown)
    captures = os.environ.get(CAPTURE, "").casefold() in ("true", "span_only", "span_and_event")
    return Tracing(provider.get_tracer("smallfirst"), captures and may_capture)


class Tracing:
    """No span holds an error's message, since that may quote the prompt."""

    def __init__(self, tracer: Tracer, captures_text: bool) -> None:
        self._tracer = tracer
        self._captures_text = captures_text

    @contextmanager
    def request(self, method: str, route: str, record: CallRecord) -> Iterator[None]:
        given = TRACE_HEADERS.get() or {}
        span = self._tracer.start_span(f"{method} {route}", _PROPAGATOR.extract(given), SpanKind.SERVER)
        _REQUEST_SPAN.set(span)
        TRACE_HEADERS.set(_under(span))
        try:
            yield
        finally:
            if record.status >= 500:
                span.set_status(StatusCode.ERROR)
            attributes = {
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": record.status,
                "smallfirst.task": record.task,
                "smallfirst.key": record.key,
                "smallfirst.model": record.model,
                "smallfirst.cost": record.cost,
                "smallfirst.request_id": given.get(REQUEST_ID),
            }
            _end(span, attributes)

    @contextmanager
    def call(self, model: LoadedModel, requests: Sequence[Request]) -> Iterator[list[Output]]:
        """The caller adds the outputs to the list."""
        parent, signature = _REQUEST_SPAN.get(), model.signature
        outputs: list[Output] = []
        if not parent or not parent.get_span_context().trace_flags.sampled:
            yield outputs
            return
        request = requests[0]
        operation = "transcription" if request.audio else "chat" if request.messages else "text_completion"
        kind = SpanKind.CLIENT if signature.server else SpanKind.INTERNAL
        name = signature.model if signature.server else model.name
        span = self._tracer.start_span(f"{operation} {name}", set_span_in_context(parent), kind)
        before = TRACE_HEADERS.set(_under(span))
        try:
            yield outputs
        finally:
            TRACE_HEADERS.reset(before)
            attributes = {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": signature.engine if signature.server else "smallfirst",
                "gen_ai.request.model": name,
                **_results(outputs),
                **(_texts(request, outputs) if self._captures_text else {}),
            }
            if attributes["error.type"]:
                span.set_status(StatusCode.ERROR)
            _end(span, attributes)


def _under(span: Span) -> dict[str, str]:
    headers = dict(TRACE_HEADERS.get() or {})
    _PROPAGATOR.inject(headers, set_span_in_context(span))
    return headers


def _end(span: Span, attributes: Mapping[str, Any]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    span.end()


def _results(outputs: Sequence[Output]) -> dict[str, Any]:
    if not outputs:
        return {"error.type": "cancelled"}
    first = outputs[0]
    error = first.error and str((first.failure and first.failure.status) or first.fault or "_OTHER")
    return {
        "error.type": error,
        "gen_ai.response.model": first.version,
        "gen_ai.response.finish_reasons": [one.finish_reason for one in outputs if one.finish_reason] or None,
        "gen_ai.usage.input_tokens": sum(one.input_tokens or 0 for one in outputs) or None,
        "gen_ai.usage.output_tokens": sum(one.output_tokens or 0 for one in outputs) or None,
    }


def _texts(request: Request, outputs: Sequence[Output]) -> dict[str, str]:
    def message(role: str, text: str) -> dict[str, object]:
        return {"role": role, "parts": [{"type": "text", "content": text}]}

    asked = [message(role.split()[0], text) for role, text in turns_of(request) if role != TOOLS]
    answers = [
        message("assistant", answer_of(one) or "") | {"finish_reason": one.finish_reason or "stop"}
        for one in outputs
        if not one.error
    ]
    return {"gen_ai.input.messages": json.dumps(asked), "gen_ai.output.messages": json.dumps(answers)}
