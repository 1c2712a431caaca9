"""Memory and descriptors that a worker keeps for each new sample that it reads.

Many caches are bounded: a pool, an `lru_cache`, a file for each of fifty shards. So reading goes
on, in runs of twice the length, for as long as the growth does and the worker can afford it.
"""

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lazyres._check.graph import LARGE
from lazyres._os.files import descriptor_limit

_FIRST_RUN = 16
_MOST_BYTES = 512 * 10**6
_SPARE_DESCRIPTORS = 32
# Whatever the limit is here, this is the usual one where the training will run.
_USUAL_LIMIT = 1024


class Usage(NamedTuple):
    memory: float
    files: float

    def since(self, earlier: "Usage", samples: int = 1) -> "Usage":
        return Usage(*((now - then) / samples for now, then in zip(self, earlier, strict=True)))


class Growth(NamedTuple):
    """What was still growing when the reading stopped."""

    samples: int
    #: The length of an epoch, if it is known.
    length: int | None
    #: Over all of `samples`, and for each sample of the last run.
    total: Usage
    rate: Usage
    file_limit: int
    #: The container of the dataset's that grew most.
    path: str = "dataset"


def usage() -> Usage:
    """Memory that no file backs. Copying a parent's page adds none, as it was counted already."""
    if sys.platform != "linux":
        return Usage(0, 0)
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc's: freed memory would hide what reuses it
        ctypes.CDLL(None).malloc_trim(0)
    try:
        with open("/proc/self/statm") as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except FileNotFoundError:
        return Usage(0, 0)
    return Usage((resident - shared) * mmap.PAGESIZE, len(os.listdir("/proc/self/fd")))


def file_limit() -> int:
    return limit if 0 < (limit := descriptor_limit()) < _USUAL_LIMIT else _USUAL_LIMIT


def matters(rate: Usage, length: int | None) -> bool:
    """Whether an epoch at this rate would take too much. One of unknown length may be long."""
    length = 10**5 if length is None else length
    return rate.memory * length >= LARGE or rate.files * length >= file_limit()


def follow(
    reads: Iterator[object], length: int | None, has_time: Callable[[], bool]
) -> Growth | None:
    """Go through `reads`, each step of which reads a new sample, until the growth ends."""
    start = before = usage()
    count, found = 0, None
    while True:
        wanted, done = max(_FIRST_RUN, count), 0
        if found:  # no more than fits
            room = file_limit() - _SPARE_DESCRIPTORS - before.files
            fits = [(room, found.rate.files), (_MOST_BYTES - found.total.memory, found.rate.memory)]
            wanted = int(min(wanted, *(left / rate for left, rate in fits if rate > 0)))
        # An error at another index is no matter of growth, and nothing else has read that index.
        with contextlib.suppress(Exception):
            for _ in itertools.islice(reads, max(0, wanted)):
                done += 1
                if not has_time():
                    break
        if done < max(min(wanted, _FIRST_RUN), 1):
            return found
        now, count = usage(), count + done
        rate, before = now.since(before, done), now
        if not matters(rate, length):
            return None
        found = Growth(count, length, now.since(start), rate, file_limit())
        if done < wanted or not has_time():
            return found


def timer(seconds: float, deadline: float) -> Callable[[], bool]:
    """True for so long, but never for so long that the check would take it for a hang."""
    now = time.monotonic()
    until = now + min(seconds, (deadline - now) / 2)
    return lambda: time.monotonic() < until
