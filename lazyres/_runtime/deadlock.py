"""The evidence for a deadlock: what a thread is blocked on, and who else could release it.

Lending the turn to a READY sample would tell for sure, but two samples would then run at once. So
this only looks, and in doubt it finds nothing.
"""

import contextlib
import functools
import itertools
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterable
from types import BuiltinMethodType, FrameType
from typing import Any

from lazyres._os.file_locks import flocks
from lazyres._os.private import python as locks
from lazyres._os.private.python import operands, thread_frames
from lazyres._os.references import MAX_OBJECTS, package_of, reachable
from lazyres._runtime.sample import Sample

# A thread that is in these modules waits for a turn or for a batch, and releases nothing meanwhile.
_WAITS_FOR_SAMPLES = ("lazyres._runtime.scheduler", "lazyres._loader")
# These wait for a turn or for a read, and keep no lock of their own from one turn to the next.
_OWN_WAITS = ("lazyres._runtime", "lazyres._storage", "lazyres._remote")
# A thread that will release something has it within this many references. Further away, the
# thread of a test runner or a notebook leads to every object of the program.
_NEAR = 10


def deadlocked_on(active: list[Sample], ready: list[Sample]) -> list[Any]:
    """What the `active` samples wait for, if they all do and only `ready` ones can release it."""
    frames, awaited = thread_frames(), {}
    for sample in active:
        # Waits may share a lock, so one that still gets anywhere may be about to release it.
        if not (objects := _blocked_on(frames.pop(sample.thread, None))):
            return []
        awaited.update({id(value): value for value in objects})
    held_up = {sample.thread: frames.pop(sample.thread, None) for sample in ready}
    frames.pop(threading.get_ident(), None)
    owners = {key: locks.owner(value) for key, value in awaited.items()}
    if not set(owners.values()) <= {None, *held_up, *(sample.thread for sample in active)}:
        return []
    # Most locks do not know their owner, and any thread may set an event or fill a queue. Those
    # that could are the ones that can get at it: an executor's thread has the future that it will
    # complete, and a READY sample has the lock that it took.
    if unowned := {key for key, owner in owners.items() if owner is None}:
        if unowned - _reached_from(held_up.values()):
            return []
        busy = [frame for frame in frames.values() if _may_release(frame, unowned)]
        # An executor's queue may be long.
        reached = _reached_from(busy, _NEAR, max_items=MAX_OBJECTS)
        if unowned & reached or len(reached) >= MAX_OBJECTS:
            return []
    return list(awaited.values())


def _blocked_on(frame: FrameType | None) -> list[Any]:
    """The object that a thread waits for, or several that it may be. A greenlet has no frame."""
    if frame is None or _calling_module(frame).startswith(_OWN_WAITS):
        return []
    if frame.f_code is threading.Condition.wait.__code__:
        # Semaphores, events, queues and futures all wait here. With a timeout the wait ends by
        # itself, as `stop.wait(30)` does between two retries.
        return [frame.f_locals["self"]] if frame.f_locals["timeout"] is None else []
    if package_of(frame.f_globals) == "multiprocessing" and frame.f_code.co_name != "__enter__":
        return []  # the semaphores inside its queues and events are released by other processes
    values, missing = operands(frame)
    values = [value.func if type(value) is functools.partial else value for value in values]
    if tool := _file_lock_held_here(frame, values):
        return [tool]
    values = [v.__self__ if issubclass(type(v), BuiltinMethodType) else v for v in values]
    # A lock that comes from a property or a call is no operand, so take the nearest ones.
    for level in reachable(values, Sample) if missing & {"__enter__", "acquire"} else [values]:
        if found := [value for value in level if locks.is_taken(value)]:
            return [] if any(map(locks.held_elsewhere, found)) else found
    return [value for value in values if type(value) is queue.SimpleQueue and value.empty()]


def _file_lock_held_here(frame: FrameType, values: list[Any]) -> Any:
    """`flock` or filelock's class, if the thread is in it for a file that this process has locked.

    Each taker opens the file anew, so the means of locking is all that they have in common.
    """
    flock = getattr(sys.modules.get("fcntl"), "flock", None)
    if any(value is flock for value in values):
        held, wanted = flocks()
        return flock if wanted and wanted <= held else None
    base = getattr(sys.modules.get("filelock"), "BaseFileLock", ())
    for caller, _ in traceback.walk_stack(frame):  # it polls, so it may be anywhere in there
        lock: Any = caller.f_locals.get("self")
        if issubclass(type(lock), base):
            with contextlib.suppress(OSError):
                return base if os.stat(lock.lock_file).st_ino in flocks()[0] else None
    return None


def _may_release(top: FrameType, awaited: set[int]) -> bool:
    """False for a thread that itself waits for the samples, or for the same as they do."""
    if _calling_module(top).startswith(_WAITS_FOR_SAMPLES):
        return False
    return awaited.isdisjoint(map(id, _blocked_on(top)))


def _calling_module(top: FrameType) -> str:
    """The module of the innermost frame that is not of the standard library."""
    for frame, _ in traceback.walk_stack(top):
        if package_of(frame.f_globals) not in sys.stdlib_module_names:
            return str(frame.f_globals.get("__name__"))
    return ""


def _reached_from(
    tops: Iterable[FrameType | None], depth: int | None = None, **limit: int
) -> set[int]:
    frames = [frame for top in tops if top for frame, _ in traceback.walk_stack(top)]
    # An idle event loop keeps copies of the samples' contexts, which lead to a Sample.
    levels = itertools.islice(reachable(frames, Sample, **limit), depth)
    return {id(value) for level in levels for value in level}
