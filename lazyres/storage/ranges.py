"""Reading many ranges of a remote file for the latency of one."""

import bisect
import functools
from collections.abc import Sequence

from lazyres.scheduling.parallel import gather
from lazyres.storage.file import File

_AT_ONCE = 64
# Neighbours share a request up to this size. Beyond it, several connections are faster than one.
_LARGEST_REQUEST = 8 << 20


def read_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The bytes of each (start, stop). Ranges that touch or overlap share a request."""
    # Each range is looked up by itself: its neighbour in this batch may not be cached.
    hits = [file.peek(start, stop) for start, stop in ranges]
    missing = [span for span, hit in zip(ranges, hits, strict=True) if hit is None]
    fetched = iter(_fetch(file, missing) if missing else ())
    return [next(fetched) if hit is None else memoryview(hit) for hit in hits]


def _fetch(file: File, ranges: list[tuple[int, int]]) -> list[memoryview]:
    requests: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if requests and start <= requests[-1][1] and stop - requests[-1][0] <= _LARGEST_REQUEST:
            first, last = requests.pop()
            start, stop = first, max(last, stop)
        requests.append((start, stop))
    starts = [start for start, _ in requests]
    results = gather([functools.partial(file.read, *request) for request in requests], _AT_ONCE)
    parts = []
    for start, stop in ranges:
        position = bisect.bisect_right(starts, start) - 1
        while requests[position][1] < stop:  # overlapping ranges that were too large to merge
            position -= 1
        offset = starts[position]
        parts.append(memoryview(results[position])[start - offset : stop - offset])
    return parts
