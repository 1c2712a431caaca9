"""Reading many ranges of a remote file for the latency of one."""

from __future__ import annotations

import bisect
import concurrent.futures
from collections.abc import Sequence

from lazyres.core.worker import current_process
from lazyres.fields.sources import Source

# For the whole process. Each takes a connection, and so a descriptor.
_THREADS = 64
# Neighbours share a request up to this size. Beyond it, several connections are faster than one.
_LARGEST_REQUEST = 8 << 20


def read_ranges(source: Source, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The bytes of each (start, stop). Call it inside `waiting`, and never under h5py's lock."""
    requests: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if requests and start <= requests[-1][1] and stop - requests[-1][0] <= _LARGEST_REQUEST:
            first, last = requests.pop()
            start, stop = first, max(last, stop)
        requests.append((start, stop))
    starts = [start for start, _ in requests]
    answers = _side_by_side(source, requests)
    parts = []
    for start, stop in ranges:
        position = bisect.bisect_right(starts, start) - 1
        while requests[position][1] < stop:  # overlapping ranges that were too large to merge
            position -= 1
        offset = starts[position]
        parts.append(memoryview(answers[position])[start - offset : stop - offset])
    return parts


def _side_by_side(source: Source, requests: list[tuple[int, int]]) -> list[bytes]:
    if len(requests) <= 1:
        return [source.read(*request) for request in requests]
    futures = [_executor().submit(source.read, *request) for request in requests[1:]]
    try:
        return [source.read(*requests[0]), *(future.result() for future in futures)]
    except BaseException as error:
        running = [future for future in futures if not future.cancel()]
        if isinstance(error, Exception):  # leave nothing running, but do not hold up Ctrl-C
            concurrent.futures.wait(running)
        raise


def _executor() -> concurrent.futures.ThreadPoolExecutor:
    # Kept by process: one that was inherited through fork has no threads.
    state = current_process().state
    if _executor not in state:
        state.setdefault(_executor, concurrent.futures.ThreadPoolExecutor(_THREADS, "lazyres-hdf5"))
    executor: concurrent.futures.ThreadPoolExecutor = state[_executor]
    return executor
