"""`unsafe-host`: a process or machine in which worker processes fail, whatever the dataset."""

import multiprocessing
import shutil
import sys
from collections.abc import Iterator

from lazyres.core.sizes import format_size
from lazyres.diagnose import loaders
from lazyres.diagnose.advice import Fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.report import Finding, finding
from lazyres.system import gevent

_SHARED_MEMORY = "/dev/shm"
_LEAST = 32 * 2**20
# Two batches of 32 are in flight for each worker. Huge samples come in smaller batches.
_IN_FLIGHT, _MOST_IN_FLIGHT = 2 * 32, 2**30


def find(evidence: Evidence) -> Iterator[Finding]:
    if evidence.starts_no_processes:
        return
    fix = loaders.changed(Fix.NO_WORKERS, evidence.loader, worker_type=None)
    if gevent.is_patched("socket"):
        message = (
            "gevent has patched this process. Its sockets do not block, so the stock DataLoader "
            "fails with BlockingIOError when a worker passes it a tensor."
        )
        yield finding("unsafe-host", "dataset", message, fix)
    if multiprocessing.current_process().daemon:
        message = (
            "This process is daemonic, as a Celery or multiprocessing.Pool worker is, and may not "
            "have children. The stock DataLoader cannot start its workers."
        )
        yield finding("unsafe-host", "dataset", message, fix)
    if debugger := _debugger():
        message = (
            f"A debugger ({debugger}) is attached. Workers may stall as it attaches to them, and "
            "a breakpoint in one has no terminal."
        )
        yield finding("unsafe-host", "dataset", message, loaders.without_processes(evidence.loader))
    yield from _shared_memory(evidence)


def _debugger() -> str | None:
    # A notebook kernel imports pydevd whether or not anything is attached.
    attached = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    if attached and attached():
        return "pydevd"
    if (tracer := sys.gettrace()) is None:
        return None
    owner = getattr(tracer, "__self__", tracer)
    package = str(getattr(owner, "__module__", type(owner).__module__)).partition(".")[0]
    return None if package in ("coverage", "hypothesis", "trace") else package


def free_shared_memory() -> float:
    try:
        return shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        return float("inf")  # not Linux


def _shared_memory(evidence: Evidence) -> Iterator[Finding]:
    held_bytes = evidence.inventory.tensor_bytes if evidence.with_pickling else 0
    sizes = [r.sample_bytes for each in evidence.trials.readings().values() for r in each]
    in_flight = min(_MOST_IN_FLIGHT, max(sizes, default=0) * _IN_FLIGHT * evidence.plan.num_workers)
    need, free = max(_LEAST, held_bytes + in_flight), free_shared_memory()
    if free < need:
        message = (
            f"{_SHARED_MEMORY} has {format_size(free)} free, and workers need about "
            f"{format_size(need)} of shared memory for their tensors. When it runs out they die "
            "of a bus error. Give the container more, as with docker run --shm-size=8g."
        )
        yield finding("unsafe-host", "dataset", message, loaders.without_processes(evidence.loader))
