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
from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.model import Model, Serving
from smallfirst.cascade.placing import cost_unit, placed, warn_of_lacking_signals
from smallfirst.cascade.policy import Policy
from smallfirst.cascade.runner import Runner
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.storage import FORMAT_1_POLICY, identity
from smallfirst.cascade.summary import Summary
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.data.template import Template
from smallfirst.engines.base import Hardware
from smallfirst.engines.spec import Config
from smallfirst.gateway.app import is_loopback, make_app
from smallfirst.gateway.audits import Auditor
from smallfirst.gateway.capture import Capture, prepare
from smallfirst.gateway.meters import Meters
from smallfirst.gateway.monitor import Monitor
from smallfirst.gateway.responding import Gateway
from smallfirst.gateway.serving import Served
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


def serve(served: Fitted | Sequence[Stage], settings: Settings) -> None:
    """Of bare stages, the last answers and the others are only audited."""
    key = check_host(settings.host)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        gateway = _gateway(served, settings, stack)
        config = uvicorn.Config(
            make_app(gateway, key),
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
        runner = gateway.served.runner
        models = " > ".join(runner.models[stage.model].name for stage in runner.stages)
        log.info(f"Serving {models} at http://{host}:{listener.getsockname()[1]}/v1")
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


def _gateway(served: Fitted | Sequence[Stage], settings: Settings, stack: ExitStack) -> Gateway:
    fitted = served if isinstance(served, Fitted) else None
    summary = fitted.summary if fitted else None
    writer = stack.enter_context(writing(settings.record_to)) if settings.record_to else None
    if isinstance(served, Fitted):
        stages = [placed(stage, settings.config, settings.hardware) for stage in served.stages]
        everyone = _with_others(stages, served.summary.large_stage, writer, settings)
        warn_of_lacking_signals(stages)
    else:
        stages = list(served[-1:])
        everyone = list(served if settings.audit else stages)
    meters = Meters()
    unit = cost_unit(everyone, summary.expected.cost_unit if summary else None)
    monitor = Monitor(summary, fitted.first_scores if fitted else np.zeros(0), unit, meters)
    means = Means(device=settings.hardware.device, config=settings.config)
    name = monitor.metric = settings.metric or (_own_metric(summary) if summary and settings.audit else None)
    metric = make_metric(name, summary.labels if summary else (), means.device, means.config) if name else None
    capture = None
    if writer:
        # A student belongs to its cascade. Fitting on this traffic trains a new one.
        prepare(writer, [stage for stage in everyone if not stage.student], fitted.template if fitted else Template())
        scored_by = settings.metric or (name if name != "choice" else None)
        capture = Capture(writer, scored_by, means, meters, identity(fitted) if fitted else None)
        stack.callback(capture.close)
    serving = Serving(settings.timeout, lambda model, fault: meters.faults.labels(model, fault).inc())
    models = {stage.model: Model(stage, unit, settings.hardware, serving) for stage in everyone}
    # A cascade of format 1 was tested with every cut-off accepted, which no client should get unasked.
    policy = fitted.policy if fitted and fitted.policy != FORMAT_1_POLICY else Policy()
    large = summary.expected.large_model if summary else stages[-1].model
    runner = Runner(stages, policy, summary.settings if summary else (), large, models, settings.hardware)
    auditor = Auditor(settings.audit, list(models.values()), metric if fitted else None, capture, monitor)
    gateway = Gateway(
        Served(runner, fitted.template if fitted else Template(), auditor, monitor), settings.max_requests
    )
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
    staged = [stage.model for stage in stages]
    if large.model not in (*others, *staged):
        log.warning(f"{large.model} is not loaded, so {staged[-1]} answers even at settings that it was not tested at.")
    added = [placed(stage, settings.config, settings.hardware) for name, stage in others.items() if name not in staged]
    return sorted([*stages, *added], key=lambda stage: stage.model == large.model)


def _own_metric(summary: Summary) -> str:
    """A cascade's file may name a metric, but only the user can ask for their own code to run."""
    metric = summary.expected.metric or "exact"
    if is_custom(metric):
        raise SmallfirstError(f"Audits would run the metric {metric}. If you trust it, say so with --metric {metric}.")
    return metric
