"""Putting a gateway together, and running it until it is told to stop."""

import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import uvicorn

from smallfirst.batch.scoring import Means
from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.live import cost_unit, placed
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.data.template import Template
from smallfirst.engines.base import Hardware
from smallfirst.engines.spec import Config
from smallfirst.gateway.answering import Line
from smallfirst.gateway.app import is_loopback, make_app
from smallfirst.gateway.audits import Auditor
from smallfirst.gateway.capture import Capture, prepare
from smallfirst.gateway.exchange import Gateway
from smallfirst.gateway.meters import Meters
from smallfirst.gateway.models import Model
from smallfirst.gateway.monitor import Monitor
from smallfirst.metrics.registry import is_custom, make_metric
from smallfirst.recording.writer import Writer, writing

KEY = "SMALLFIRST_API_KEY"
DRAIN_SECONDS = 120
IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    audit: float
    record_to: Path | None
    metric: str | None
    timeout: float
    max_requests: int
    config: Config
    hardware: Hardware


def check_host(host: str) -> str | None:
    """The key that clients must give."""
    key = os.environ.get(KEY, "").strip()
    if not key and not is_loopback(host):
        raise SmallfirstError(f"Serving on {host} needs a key that clients must give. Put one in {KEY}.")
    return key or None


def serve(served: Cascade | Sequence[Stage], settings: Settings) -> None:
    """Of bare stages, the last answers and the others are only audited."""
    key = check_host(settings.host)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        gateway = _gateway(served, settings, stack)
        template = served._template if isinstance(served, Cascade) else Template()
        config = uvicorn.Config(
            make_app(gateway, template, key),
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has drained, which would end the process before the last write.
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(
                    signal.signal, number, signal.signal(number, lambda *_: setattr(server, "should_exit", True))
                )
        server = uvicorn.Server(config)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info(
            f"Serving {' > '.join(gateway.line.models[one.model].name for one in gateway.line.stages)} "
            f"at http://{host}:{listener.getsockname()[1]}/v1"
        )
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise SmallfirstError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None


def _gateway(served: Cascade | Sequence[Stage], settings: Settings, stack: ExitStack) -> Gateway:
    cascade = served if isinstance(served, Cascade) else None
    summary, meters = cascade._summary if cascade else None, Meters()
    writer = stack.enter_context(writing(settings.record_to)) if settings.record_to else None
    if isinstance(served, Cascade):
        stages = [placed(stage, settings.config, settings.hardware) for stage in served._stages]
        everyone = _with_others(stages, served._summary.large_stage, writer, settings)
    else:
        stages, everyone = list(served[-1:]), list(served if settings.audit else served[-1:])
    unit = cost_unit(everyone, summary.expected.cost_unit if summary else None)
    monitor = Monitor(summary, cascade._fitted_scores if cascade else np.zeros(0), unit, meters)
    means, metric, capture = Means(device=settings.hardware.device, config=settings.config), None, None
    name = settings.metric or (_own_metric(cascade) if cascade and settings.audit else None)
    if name:
        metric, monitor.metric = make_metric(name, summary.labels if summary else (), means.device, means.config), name
    if writer:
        prepare(writer, everyone, cascade._template if cascade else Template())
        capture = Capture(writer, settings.metric or (name if name != "choice" else None), means, meters)
        stack.callback(capture.close)
    models = {one.model: Model.load(one, unit, settings.hardware, settings.timeout, meters) for one in everyone}
    large = summary.expected.large_model if summary else stages[-1].model
    line = Line(stages, models, large, summary.settings if summary else (), unit, settings.hardware)
    auditor = Auditor(settings.audit, list(models.values()), metric if cascade else None, capture, monitor)
    gateway = Gateway(line, auditor, monitor, settings.max_requests)
    meters.in_flight.set_function(lambda: gateway.in_flight)
    return gateway


def _with_others(stages: list[Stage], large: Stage, writer: Writer | None, settings: Settings) -> list[Stage]:
    """The stages, the models that only audits run, and last the large one where it is to be had."""
    # A recording's row counts only where each of its models has an output.
    recorded = writer.manifest.models if writer and writer.manifest.traffic is not None else ()
    others = {model.name: Stage(model.name, model.signature, model.prices) for model in recorded}
    known = settings.config.get(large.model)
    if settings.audit or (large.signature and large.signature.server) or (known and not large.signature):
        others[large.model] = large
    own = [stage.model for stage in stages]
    if large.model not in (*others, *own):
        log.warning(f"{large.model} is not loaded, so {own[-1]} answers even at settings that it was not tested at.")
    found = [placed(one, settings.config, settings.hardware) for name, one in others.items() if name not in own]
    return sorted([*stages, *found], key=lambda stage: stage.model == large.model)


def _own_metric(cascade: Cascade) -> str:
    """A cascade's file may name a metric, but only the user can ask for their own code to run."""
    metric = cascade.expected.metric or "exact"
    if is_custom(metric):
        raise SmallfirstError(f"Audits would run the metric {metric}. If you trust it, say so with --metric {metric}.")
    return metric
