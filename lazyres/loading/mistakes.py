"""Noticing that a worker's first samples block in calls that are not marked as waits."""

import time
from collections.abc import Callable
from typing import TypeVar

from lazyres.scheduling.counts import traffic
from lazyres.system.processes import times_blocked

T = TypeVar("T")

_SAMPLES = 64
_BLOCKED_IN_A_ROW = 8
_BLOCKED_SECONDS = 0.001

_IN_OWN_CALL = (
    "If that call is safe in several threads at once, and uses no file, connection or decoder "
    "that samples share, put it inside `with lazyres.waiting():`. Otherwise read through a field "
    "such as lazyres.object_store, or raise num_workers."
)
_IN_SHARED_FILE = (
    "It reads a remote file that all samples share, and such a read cannot be a wait. Open the "
    'file in a field with per="thread", or in a `with` block in __getitem__.'
)


class UnmarkedWaits:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.samples_left = _SAMPLES
        self._blocked_in_a_row = 0

    def watch(self, load: Callable[[], T]) -> T:
        self.samples_left -= 1
        counts = traffic.get()
        marks = counts.waits + counts.cache_hits
        requests = counts.requests
        blocks = times_blocked()
        started = time.perf_counter()
        cpu = time.process_time()
        result = load()
        cpu = time.process_time() - cpu
        idle = time.perf_counter() - started - cpu
        if counts.waits + counts.cache_hits > marks:
            self.samples_left = 0
        # Idle time alone may mean that other processes had the cores.
        elif idle > max(_BLOCKED_SECONDS, cpu / 2) and times_blocked() != blocks:
            self._blocked_in_a_row += 1
        else:
            self._blocked_in_a_row = 0
        if self._blocked_in_a_row == _BLOCKED_IN_A_ROW:
            cure = _IN_SHARED_FILE if counts.requests > requests else _IN_OWN_CALL
            self._warn(
                f"Nothing overlaps: each sample blocks for about {idle * 1e3:.0f} ms in a call "
                f"that is not marked as a wait. {cure}"
            )
        return result
