"""Work on a Ray cluster.

A pool of actors is handed blocks of work. With `spread` those are the inputs that reach one model, while deciding,
ordering and writing stay with the caller. Either way it is the same code as on one machine.
"""

import logging
import os
import pickle
import site
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.files import cache_folder
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.request import Request
from smallfirst.models.engine import Hardware

Worker = Callable[[Hardware], Callable[[Any], Any]]  # loads a model, and gives what runs it on a block

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on every system
MAX_CPUS = 8  # for one worker, whose replicas share their weights
ROWS_PER_WORKER = 8192  # in one pool's life, which has to repay its start
BLOCK_ROWS = 256
BLOCKS_PER_WORKER = 4
RESTARTS = 2  # of a worker, and of a block: Ray's default has no limit, and each try may be paid for


@contextmanager
def connected(wanted: bool) -> Iterator[None]:
    """To the cluster that the program already uses, or the one at RAY_ADDRESS, or else to a new one on this machine."""
    if not wanted:
        yield
        return
    require_extra("ray", "--ray")
    local = os.environ.get("RAY_ADDRESS", "local") in ("", "local")
    with _environment(**LOOPBACK_ONLY if local else {}):
        import ray

        ours = not ray.is_initialized()
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if ours and local:
                with quiet_start():
                    ray.init("local", include_dashboard=False, **options)
            elif ours:
                ray.init(**options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise SmallfirstError(f"Cannot reach Ray: {first_line(error)}. Check RAY_ADDRESS.") from None
    try:
        yield
    finally:
        if ours:
            ray.shutdown()


@contextmanager
def quiet_start() -> Iterator[None]:
    """For starting nodes that report no usage.

    A head node asks the cloud providers' metadata addresses where it runs, even so, unless it finds this file at home.
    """
    home = str(Path.home())
    folder = cache_folder() / "ray"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with _environment(
        HOME=str(folder), SMALLFIRST_HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0"
    ):
        yield


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@dataclass(frozen=True)
class WorkerShape:
    workers: int
    cpus: float
    gpus: float


def shape_of(hardware: Hardware, remote: bool = False) -> WorkerShape:
    """What models.toml leaves open fills the cluster: a worker for each GPU, or for each 8 cores of a machine."""
    import ray

    pool, nodes = hardware.pool, [node["Resources"] for node in ray.nodes() if node["Alive"]]
    assert pool
    on_gpus = not remote and hardware.device != "cpu" and any(node.get("GPU") for node in nodes)
    gpus = (1 if on_gpus or (hardware.device or "").startswith("cuda") else 0) if pool.gpus is None else pool.gpus
    smallest = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
    cpus = pool.cpus or (1 if gpus or remote else min(smallest, MAX_CPUS))
    room = sum(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) // gpus if gpus else 10**6) for node in nodes)
    if not room:
        raise SmallfirstError(
            f"No machine of the cluster has {cpus:g} CPUs and {gpus:g} GPUs. Lower them in models.toml."
        )
    # A server's concurrency holds for each worker, so more than one has to be asked for.
    return WorkerShape(int(min(room, pool.workers or (1 if remote else room))), cpus, gpus)


def window_on(hardware: Hardware, remote: bool = False) -> int | None:
    """How many inputs to hand over at once, where the work is on a cluster."""
    return ROWS_PER_WORKER * shape_of(hardware, remote).workers if hardware.pool else None


class _Actor:
    """Blocks travel as pickles, as Ray's own objects do. None is ever stored."""

    def __init__(self, payload: bytes, cpus: float) -> None:
        os.environ["HOME"] = os.environ.get("SMALLFIRST_HOME") or str(Path.home())
        os.environ["OMP_NUM_THREADS"] = str(max(int(cpus), 1))
        worker, hardware = pickle.loads(payload)
        try:
            self.run = worker(hardware)
        except SmallfirstError as error:
            self.run = partial(_raise, error)

    def __call__(self, block: dict[str, Any]) -> dict[str, Any]:
        number, work = pickle.loads(block["work"][0])
        try:
            result = self.run(work)
        except SmallfirstError as error:
            result = error
        return {"result": [pickle.dumps((number, result))]}


def _raise(error: Exception, _: object) -> None:
    raise error


def spread(
    worker: Worker, requests: Sequence[Request], hardware: Hardware, remote: bool = False
) -> Iterator[tuple[list[int], Any]]:
    """For each block as it finishes: its requests' positions, and what the worker gave for them."""
    if not requests:
        return
    shape = shape_of(hardware, remote)
    size = min(BLOCK_ROWS, -(-len(requests) // (BLOCKS_PER_WORKER * shape.workers)))
    # Like lengths batch well, and with the longest first the workers end together.
    order = sorted(range(len(requests)), key=lambda position: -len(requests[position].as_text()))
    blocks = [order[first : first + size] for first in range(0, len(order), size)]
    work = [[requests[position] for position in block] for block in blocks]
    for number, result in each(worker, work, hardware, shape):
        yield blocks[number], result


def each(worker: Worker, blocks: Sequence[Any], hardware: Hardware, shape: WorkerShape) -> Iterator[tuple[int, Any]]:
    """For each block as it finishes: its number, and what the worker gave for it."""
    import ray.data

    items = [{"work": pickle.dumps(numbered)} for numbered in enumerate(blocks)]
    workers = min(shape.workers, len(blocks))
    own = replace(hardware, pool=None, device="cuda" if shape.gpus else "cpu")
    # Ray deprecates the arguments that bound the retries. They last until 2.64, where the package's range ends.
    with warnings.catch_warnings(action="ignore"), _data_context():
        data = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
            _Actor,
            batch_size=1,
            # It may shrink, so that the job outlives a machine.
            compute=ray.data.ActorPoolStrategy(
                min_size=1, max_size=workers, initial_size=workers, max_tasks_in_flight_per_actor=1
            ),
            fn_constructor_args=(pickle.dumps((worker, own)), shape.cpus),
            num_cpus=shape.cpus,
            num_gpus=shape.gpus,
            max_restarts=RESTARTS,
            max_task_retries=RESTARTS,
        )
    try:
        for batch in data.iter_batches(batch_size=None, prefetch_batches=0):
            for number, result in map(pickle.loads, batch["result"]):
                if isinstance(result, SmallfirstError):
                    raise result
                yield number, result
    except ray.exceptions.RayError as error:
        raise SmallfirstError(
            f"Ray's workers keep failing ({first_line(error)}). Check their memory and that smallfirst is installed "
            "on each machine, and repeat the command: what was written is kept."
        ) from error


@contextmanager
def _data_context() -> Iterator[None]:
    import ray.data

    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with ray.data.DataContext.current(context):
        yield
