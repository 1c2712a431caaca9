"""`Reader`: all that a read needs besides the request itself, once for every backend.

A listing, with its pages fetched side by side.

It goes in rounds, each of which fetches the pages that are known by then. So which requests are
made does not depend on timing, and neither does the number of waits.
"""

import contextlib
import functools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import gather, waiting
from lazyres._storage.assembly import Assembly, get_of_version, range_length
from lazyres._storage.backend import (
    UNSPLIT,
    Backend,
    ChangedError,
    NoSuchObject,
    OpenPart,
    Page,
    Part,
    RangesIgnored,
    StartOver,
    Version,
    changed,
    ranges_ignored,
)
from lazyres._storage.retry import RetryState, Transient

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


T = TypeVar("T")


class Reader:
    """Reads a backend's objects, with retries and checks. Thread-safe.

    A read is exactly one `waiting()` block, its retries included.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes:
        """The object's bytes `[start:stop]`, all of one version: `version`, if that is given."""
        return self.read_part(key, start, stop, version).data

    def read_part(self, key: str, start: int, stop: int | None, version: Version | None) -> Part:
        """As `read`, with the version that the bytes are of."""
        with waiting():
            if start < 0 or (stop is not None and stop <= start):
                # Negative bounds need the size, and an empty range still needs the key to exist.
                version = version or self.stat(key)
                start, stop, _ = slice(start, stop).indices(version.size)
                if stop <= start:
                    return Part(b"", version)
            counts, started = traffic.get(), time.monotonic()
            counts.requests += 1
            download = _Download(self.backend, key, start, stop, version)
            part = download.retries.run(download.attempt)
            seconds = time.monotonic() - started
            counts.reading += seconds
            return part

    def peek(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes | None:
        """What `read` would give, if a cache has it. It is never a wait."""
        return None

    def stat(self, key: str) -> Version:
        traffic.get().requests += 1
        return self._request(functools.partial(self.backend.stat, key))

    def list(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        """Every key that starts with `prefix`, in any order. A page that fails is an error."""
        return list_objects(self.backend, prefix)

    def is_empty(self) -> bool:
        """Whether it is certain that the source has no objects. It gets one attempt to say so."""
        traffic.get().requests += 1
        try:
            with waiting():
                return self.backend.is_empty(self.backend.policy.timeout)
        except (Transient, PermissionError):
            return False

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        return old == new or self._request(lambda _: self.backend.is_same(key, old, new))

    def _request(self, attempt: Callable[[float | None], T]) -> T:
        with waiting():
            return RetryState(self.backend.policy).run(attempt)


class _Download:
    """One read. A body that breaks off goes on where it stopped, if the object is unchanged."""

    def __init__(
        self, backend: Backend, key: str, start: int, stop: int | None, version: Version | None
    ) -> None:
        self._backend, self._key, self._start, self._stop = backend, key, start, stop
        self._version = version
        self.retries = RetryState(backend.policy)
        self._assembly: Assembly | None = None

    def attempt(self, timeout: float | None) -> Part:
        try:
            data, version, checksum = self._fetch_rest(timeout)
        except (ChangedError, NoSuchObject, RangesIgnored) as error:
            had_begun = self._assembly is not None
            self._start_over()  # the rest cannot be had, but any one whole version will do
            if self._version and not isinstance(error, RangesIgnored):
                raise changed(self._name) from error.__cause__
            if not had_begun and not isinstance(error, ChangedError):
                raise
            raise Transient(error) from None
        if len(data) != range_length(version, self._start, self._stop):
            raise ranges_ignored(self._name)
        if checksum and not checksum.matches(data):
            del data  # or the traceback would keep it during the next attempt
            problem = f"does not match the {checksum.algorithm} checksum that its server states"
            raise Transient(OSError(f"{self._name} {problem}. It may be damaged: upload it again."))
        return Part(data, version)

    def _fetch_rest(self, timeout: float | None) -> Part:
        if self._assembly is None:
            backend, key, start, stop = self._backend, self._key, self._start, self._stop
            if self._version is None:
                part = backend.get(key, start, stop, None, timeout)
            else:
                part = get_of_version(backend, key, start, stop, self._version, timeout)
            if not backend.counts_bytes:
                traffic.get().bytes += len(part.data)
            if not isinstance(part, OpenPart):
                return part
            self._assembly = Assembly(backend, key, start, stop, part)
        try:
            part = self._assembly.complete(timeout)
        except Transient:
            self.retries.note_progress(self._assembly.received)
            if not self._assembly.version.tag:  # nothing would tell whether the rest belongs to it
                self._start_over()
            raise
        self._start_over()
        return part

    def _start_over(self) -> None:
        if self._assembly is not None:
            self._assembly.close()
            self._assembly = None

    @property
    def _name(self) -> str:
        return self._backend.name + self._key
