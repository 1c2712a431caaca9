"""Reporting a stall: as an error if it is a deadlock between samples, and otherwise in the log.

A sample that gives up its turn while it holds a lock cannot release the lock until the turn comes
back. If the next sample blocks on that lock, the turn never does.
"""

import math
import time
import traceback

from lazyres._os.private.python import is_mutex, thread_frames
from lazyres._runtime.deadlock import deadlocked_on
from lazyres._runtime.errors import ResourceError
from lazyres._runtime.sample import READY, Sample
from lazyres._runtime.scopes import logger

# Seconds for which the evidence of a deadlock must last. An event, a queue or a semaphore gets
# longer than a lock, since it may be released by what cannot be seen: a C library's thread, or
# another process. A stall without such evidence is logged after the longer time.
LOCK_SECONDS = 10.0
OTHER_SECONDS = 60.0

_LOCK_CURE = (
    "Take and release a lock inside one wait, as in `with lazyres.waiting(), lock:`. Replace a "
    "cached_property with a lazy field. Opening a remote HDF5 field is a wait, and so is each call "
    "on its value: they need no lock, so remove any that is held around them."
)


class Watchdog:
    """Watches one caller's wait for a batch. `check` is to be called about twice a second."""

    def __init__(self) -> None:
        self._turn = -1
        self._look_at = self._log_at = self._blocked_since = math.inf

    def check(self, turn: int, holder: Sample | None, others: list[Sample]) -> None:
        """`turn` counts the turns so far. `others` are the samples in flight but the holder."""
        now = time.monotonic()
        if turn != self._turn:
            self._turn, self._blocked_since = turn, now
            self._look_at, self._log_at = now + LOCK_SECONDS / 2, now + OTHER_SECONDS
        ready = [other for other in others if other.state is READY]
        if holder is None or not ready:
            self._blocked_since = now
            return
        if now < self._look_at:
            return
        self._look_at = now + LOCK_SECONDS / 2  # a look is costly, but one alone may be chance
        waits = [other for other in others if other not in ready]
        if awaited := deadlocked_on([holder, *waits], ready):
            limit = LOCK_SECONDS if all(map(is_mutex, awaited)) else OTHER_SECONDS
            if now - self._blocked_since >= limit:
                raise ResourceError(
                    "Concurrent samples are deadlocked: one waits for something that another holds "
                    f"while it queues for its turn. {_LOCK_CURE} {_stack(holder)}"
                )
            return
        self._blocked_since = now
        if now >= self._log_at:
            self._log_at = math.inf
            logger.warning(
                "One sample is holding up the others. If its call is only slow, and is safe in "
                "several threads at once, put it in `waiting()`. If it waits for something that "
                "another sample holds, it will never end. %s %s",
                _LOCK_CURE,
                _stack(holder),
            )


def _stack(sample: Sample) -> str:
    frame = thread_frames().get(sample.thread)  # a greenlet has none
    lines = traceback.format_stack(frame) if frame else ["(unknown)"]
    return "".join(["The stuck sample:\n", *lines])
