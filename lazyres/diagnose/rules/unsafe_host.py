"""`unsafe-host`: a process or machine in which worker processes fail, whatever the dataset."""

from __future__ import annotations

import multiprocessing
import shutil
import sys
from collections.abc import Iterator

from lazyres.diagnose import fixes
from lazyres.diagnose.report import Finding
from lazyres.diagnose.sandbox.isolation import is_gevent_patched

_SHARED_MEMORY = "/dev/shm"
_LEAST = 32 * 2**20
# Two batches of 32 are in flight for each worker. Huge samples come in smaller batches.
_IN_FLIGHT, _MOST_IN_FLIGHT = 2 * 32, 2**30

_THREADS = 'loader = lazyres.DataLoader(dataset, num_workers=2, worker_type="thread")'


def find() -> Iterator[Finding]:
    """About the calling process, so this runs there."""
    auto = fixes.comment("This loader uses threads here:")
    auto += "\nloader = lazyres.DataLoader(dataset, num_workers=2)"
    if is_gevent_patched(["socket"]):
        message = (
            "gevent has patched this process. Its sockets do not block, so the stock DataLoader "
            "fails with BlockingIOError when a worker passes it a tensor."
        )
        yield Finding("unsafe-host", "dataset", message, auto)
    if multiprocessing.current_process().daemon:
        message = (
            "This process is daemonic, as a Celery or multiprocessing.Pool worker is, and may not "
            "have children. The stock DataLoader cannot start its workers."
        )
        yield Finding("unsafe-host", "dataset", message, auto)
    if debugger := _debugger():
        message = (
            f"A debugger ({debugger}) is attached. Workers may stall as it attaches to them, and "
            "a breakpoint in one has no terminal."
        )
        fix = f"{fixes.comment('While you debug, use threads:')}\n{_THREADS}"
        yield Finding("unsafe-host", "dataset", message, fix)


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


def shared_memory(held_bytes: int, sample_bytes: int, num_workers: int) -> Iterator[Finding]:
    """`held_bytes` are the dataset's own tensors, which move there when it is pickled."""
    in_flight = min(_MOST_IN_FLIGHT, sample_bytes * _IN_FLIGHT * num_workers)
    need, free = max(_LEAST, held_bytes + in_flight), free_shared_memory()
    if free < need:
        message = (
            f"{_SHARED_MEMORY} has {fixes.size(free)} free, and workers need about "
            f"{fixes.size(need)} of shared memory for their tensors. When it runs out they die "
            "of a bus error."
        )
        advice = "Give the container more (docker run --shm-size=8g), or use threads:"
        yield Finding("unsafe-host", "dataset", message, f"{fixes.comment(advice)}\n{_THREADS}")
