"""A listing, with its pages fetched side by side.

It goes in rounds, each of which fetches the pages that are known by then. So which requests are
made does not depend on timing, and neither does the number of waits.
"""

import contextlib
import functools
import multiprocessing
import sys
import time
from collections.abc import Iterator

from lazyres.scheduling.counts import traffic
from lazyres.scheduling.parallel import gather
from lazyres.storage.backend import UNSPLIT, Backend, Page, StartOver, Version
from lazyres.storage.retry import RetryState

_QUIET_SECONDS, _REDRAW_SECONDS = 0.5, 0.1


def list_objects(backend: Backend, prefix: str) -> Iterator[tuple[str, Version | None]]:
    keys: list[str] = []
    expected: set[str | None] = set()
    with contextlib.closing(_Progress(backend.name + prefix)) as progress:
        with contextlib.suppress(StartOver):
            for page in _pages(backend, prefix, ""):
                keys += page.objects
                expected.add(page.left_over)
                progress.reach(len(keys))
                yield from page.objects.items()
            if not expected.difference([None], keys):
                return
        given = set(keys)
        for page in _pages(backend, prefix, UNSPLIT):
            new = [item for item in page.objects.items() if item[0] not in given]
            progress.reach(progress.count + len(new))
            yield from new


def _pages(backend: Backend, prefix: str, first: str) -> Iterator[Page]:
    def fetch(cursor: str) -> Page:
        traffic.get().requests += 1
        return RetryState(backend.policy).run(functools.partial(backend.list, prefix, cursor))

    cursors, width, fetched = [first], backend.pages_at_once, 0
    while cursors:
        # Rounds double from a single page, so a small listing needs no threads or connections. The
        # newest go first, so that a tree without end soon becomes too deep, and not too wide.
        count = min(fetched, 4 * width) or 1
        reads = [functools.partial(fetch, cursor) for cursor in cursors[-count:]]
        del cursors[-count:]
        fetched += len(reads)
        pages = gather(reads, width)
        spare = width - len(cursors) - sum(len(page.cursors) for page in pages)
        for page in pages:
            is_split = bool(page.halves) and spare > 0
            cursors += page.halves if is_split else page.cursors
            spare -= is_split
            yield page


class _Progress:
    """One line on standard error, if that is a terminal and the listing takes a while."""

    def __init__(self, name: str) -> None:
        self._name = name if len(name) <= 50 else f"...{name[-47:]}"  # a wrapped line stays
        self._due, self._is_drawn, self.count = time.monotonic() + _QUIET_SECONDS, False, 0

    def reach(self, count: int) -> None:
        self.count = count
        # A loader's workers are daemons, and would draw over each other.
        if time.monotonic() >= self._due and not multiprocessing.current_process().daemon:
            self._due, self._is_drawn = time.monotonic() + _REDRAW_SECONDS, True
            self._draw("")

    def close(self) -> None:
        if self._is_drawn:
            self._draw("\n")

    def _draw(self, end: str) -> None:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be gone or closed
            if sys.stderr.isatty():
                sys.stderr.write(f"\rListing {self._name}: {self.count:,} keys{end}")
                sys.stderr.flush()
