"""Reporting a sample that keeps the turn while others are ready to go on.

A sample that gives up its turn while it holds a lock cannot release the lock until the turn comes
back. If the next sample blocks on that lock, the turn never does. From outside, such a deadlock
looks like a slow call. So every stall is logged, and only a long one without CPU use is an error.
"""

import contextlib
import os
import time
import traceback

from lazyres._os.private.python import thread_frames
from lazyres._runtime.errors import ResourceError, warn_once
from lazyres._runtime.sample import Sample

# Of one core. A blocked process still uses a little, for heartbeats and for the watchdog itself.
# filelock polls 20 times a second, which takes up to 1.4% in a slow virtual machine.
_IDLE_CPU_SHARE = 0.03

_STALL = (
    "One sample is holding up the others. If its call is only slow, and is safe in several threads "
    "at once, put it in `waiting()`. If it waits for something that another sample holds, it will "
    "never end."
)
_LOCK_CURE = (
    "Take and release a lock inside one wait, as in `with lazyres.waiting(), lock:`. Replace a "
    "cached_property with a lazy field. Opening a remote HDF5 field is a wait, and so is each call "
    "on its value, and opening a member of a mounted archive: they need no lock, so remove any "
    "that is held around them."
)


class Watchdog:
    """Times one turn. The scheduler calls `poll` for as long as that turn holds up other samples.

    Time is counted in polls. By the clock, a job that was suspended for ten minutes would seem to
    have been idle.
    """

    POLL_SECONDS = 0.5
    #: A stall is logged after this long. From then on, CPU use is read at this interval.
    STALL_SECONDS = 10.0
    #: Long enough for an unmarked call to a slow server to end, or to time out by itself.
    DEADLOCK_SECONDS = 600.0

    def __init__(self) -> None:
        self._polls = 0
        self._cpu: _CpuMeter | None = None
        self._idle_seconds = 0.0

    def poll(self, holder: Sample) -> None:
        self._polls += 1
        if self._polls * self.POLL_SECONDS < self.STALL_SECONDS:
            return
        self._polls = 0
        if self._cpu is None:
            # Only once for each stack, since every sample of a dataset may make the same slow call.
            warn_once(f"{_STALL} {_LOCK_CURE} {_describe_stack(holder)}")
            self._cpu = _CpuMeter()
        elif self._cpu.seconds_used() > _IDLE_CPU_SHARE * self.STALL_SECONDS:
            self._idle_seconds = 0.0
        else:
            self._idle_seconds += self.STALL_SECONDS
        if self._idle_seconds >= self.DEADLOCK_SECONDS:
            raise ResourceError(
                "Concurrent samples are deadlocked: one has kept the turn for "
                f"{self.DEADLOCK_SECONDS / 60:g} minutes without using the CPU, while others were "
                "ready to go on. If its call is only slow, put it in `waiting()`. "
                f"{_LOCK_CURE} {_describe_stack(holder)}"
            )


def _describe_stack(sample: Sample) -> str:
    frame = thread_frames().get(sample.thread)
    if frame is None:  # the sample runs on a greenlet
        return "The stuck sample:\n(unknown)"
    return "The stuck sample:\n" + "".join(traceback.format_stack(frame))


class _CpuMeter:
    """Measures the CPU time of this whole process and of all its descendants.

    The sample's own thread would not do: it is idle while a thread pool, OpenMP or a program such
    as ffmpeg computes for it. Unrelated work counts too, which can only put off the error.
    """

    def __init__(self) -> None:
        self._descendants = _cpu_seconds_of_descendants()
        self._own = _own_cpu_seconds()

    def seconds_used(self) -> float:
        """Return the CPU seconds since the last call, or since the meter was made."""
        used = _own_cpu_seconds() - self._own
        earlier = self._descendants
        self._descendants = _cpu_seconds_of_descendants()
        for pid, seconds in self._descendants.items():
            used += seconds - earlier.get(pid, 0.0)
        self._own = _own_cpu_seconds()  # read last, so that listing the descendants does not count
        return used


def _own_cpu_seconds() -> float:
    """Return the time of all threads and, except on Windows, of the children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _cpu_seconds_of_descendants() -> dict[int, float]:
    """Return the time of each running descendant, by its pid."""
    import psutil

    seconds = {}
    with contextlib.suppress(psutil.Error, OSError):  # a sandbox may hide the list of processes
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):  # the process has just ended
                times = process.cpu_times()
                of_its_children = times.children_user + times.children_system
                seconds[process.pid] = times.user + times.system + of_its_children
    return seconds
