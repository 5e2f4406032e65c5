"""Running a gateway until it is told to stop."""

import signal
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import uvicorn

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.gateway.auth import check_host
from smallfirst.gateway.connection import RequestQueue
from smallfirst.gateway.passthrough import INFERENCE, AllowedRoute
from smallfirst.gateway.routes import Gateway, make_app
from smallfirst.gateway.startup import HomeSettings, start_replica
from smallfirst.gateway.task_model_loading import TaskConfig
from smallfirst.gateway.task_serving import ServedTask

DRAIN_SECONDS = 120
IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first


@dataclass(frozen=True)
class ServerConfig:
    host: str
    port: int
    timeout: float
    max_requests: int
    pass_through: Sequence[str]
    home: HomeSettings


def serve(named: Mapping[str, TaskConfig], other: TaskConfig | None, settings: ServerConfig) -> None:
    """`other` takes every request of no named task."""
    key = check_host(settings.host)
    allowed = [AllowedRoute.parse(route) for route in (*INFERENCE, *settings.pass_through)]
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        replica = start_replica(named, other, settings.home, settings.timeout, stack)
        tasks = replica.tasks
        queue = RequestQueue(tasks.meters, settings.max_requests)
        tasks.meters.in_flight.set_function(lambda: queue.in_flight)
        models = (other or next(iter(named.values()))).config
        config = uvicorn.Config(
            make_app(Gateway(replica, queue, allowed, models), key),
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
        served = "; ".join(f"{task.name}: {_chain(task)}" if tasks.named else _chain(task) for task in tasks.all)
        log.info(f"Serving {served} at http://{host}:{listener.getsockname()[1]}/v1")
        server.run([listener])


def _chain(task: ServedTask) -> str:
    return " > ".join(task.runner.models[stage.model].name for stage in task.runner.stages)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise SmallfirstError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
