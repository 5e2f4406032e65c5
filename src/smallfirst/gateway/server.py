"""Running a gateway until it is told to stop."""

import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import uvicorn

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.gateway.auth import Keys, is_loopback
from smallfirst.gateway.connection import RequestQueue
from smallfirst.gateway.draining import DrainingServer, Readiness
from smallfirst.gateway.model_routes import ModelRoutes
from smallfirst.gateway.passthrough import INFERENCE, AllowedRoute
from smallfirst.gateway.routes import make_app
from smallfirst.gateway.startup import HomeSettings, Startup
from smallfirst.gateway.task_model_loading import TaskConfig
from smallfirst.gateway.task_serving import ServedTask
from smallfirst.gateway.tracing import start_tracing
from smallfirst.gateway.traffic_accounts import TrafficAccounts

FINISH_SECONDS = 120
IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
BACKLOG = 2048


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    timeout: float
    max_requests: int
    pass_through: Sequence[str]
    keys: Keys
    forward_keys: bool
    drain: int | None
    home: HomeSettings


def serve(named: Mapping[str, TaskConfig], other: TaskConfig | None, settings: ServerConfig) -> None:
    """`other` takes every request of no named task."""
    allowed = [AllowedRoute.parse(route) for route in (*INFERENCE, *settings.pass_through)]
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET))
        with _explained(settings):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((settings.host, settings.port))
        tracing = start_tracing(stack, may_capture=not settings.home.redact)
        startup = Startup(named, other, settings.home, settings.timeout, tracing)
        replica = startup.replica(stack)
        tasks = replica.tasks
        queue = RequestQueue(tasks.meters, TrafficAccounts(tasks.outbox), tracing, settings.max_requests)
        tasks.meters.in_flight.set_function(lambda: queue.in_flight)
        routes = ModelRoutes(replica, allowed, startup.first.config, settings.keys if settings.forward_keys else None)
        readiness = Readiness(settings.drain, not is_loopback(settings.host))
        config = uvicorn.Config(
            make_app(routes, queue, settings.keys, readiness),
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=FINISH_SECONDS,
        )
        config.load()
        server = DrainingServer(config, readiness, listener)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):  # also before and after uvicorn has them
                stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        # Until here connections are refused, which any load balancer may safely take elsewhere.
        with _explained(settings):
            listener.listen(BACKLOG)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        served = "; ".join(f"{task.name}: {_chain(task)}" if tasks.named else _chain(task) for task in tasks.all)
        log.info(f"Serving {served} at http://{host}:{listener.getsockname()[1]}/v1")
        server.serve_until_stopped()


def _chain(task: ServedTask) -> str:
    return " > ".join(task.runner.models[stage.model].name for stage in task.runner.stages)


@contextmanager
def _explained(settings: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        raise SmallfirstError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}. Choose another --port or --host."
        ) from None
