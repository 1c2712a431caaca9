"""`Reader`: all that a read or a listing needs besides its requests, once for every backend."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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
    changed_error,
    out_of_memory,
    ranges_ignored,
)
from lazyres._storage.cache_folder import CacheSettings
from lazyres._storage.listing_limits import ListingLimits
from lazyres._storage.progress import Progress
from lazyres._storage.retry import RetryState, Transient

T = TypeVar("T")

# A round of a listing has up to this many pages for each that is fetched at once, so that its
# slowest page holds up little.
_PAGES_PER_CONNECTION = 4

#: True while a format reads again what it has found damaged. A cache then drops its own bytes.
is_rereading = ContextVar("lazyres_is_rereading", default=False)


class Reader:
    """Reads a backend's objects, with retries and checks. Thread-safe.

    A read is exactly one `waiting()` block, its retries included.
    """

    #: The cache that it reads with, if any.
    cache: CacheSettings | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        #: The root of its keys, as a `Backend` has them.
        self.name = backend.name
        self.identity = backend.identity

    def read(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes:
        """Read the object's bytes `[start:stop]`, all of one version: `version`, if given."""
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
            counts = traffic.get()
            counts.requests += 1
            started = time.monotonic()
            retries = RetryState(self.backend.policy, self.backend.server)
            part = retries.run(_Download(self.backend, key, start, stop, version, retries).attempt)
            seconds = time.monotonic() - started  # a call inside the `+=` would let threads race
            counts.reading += seconds
            return part

    def peek(
        self, key: str, start: int = 0, stop: int | None = None, version: Version | None = None
    ) -> bytes | None:
        """What `read` would give, if a cache has it. This is never a wait."""
        return None

    def stat(self, key: str) -> Version:
        traffic.get().requests += 1
        return self._request(functools.partial(self.backend.stat, key))

    def stat_uncached(self, key: str) -> Version:
        return Reader(self.backend).stat(key)

    def list(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        """List every key that starts with `prefix`, in any order. A failed page is an error."""
        listing = self._list_as_told(prefix)
        if self.backend.lists_readable_versions:
            return listing
        return ((key, None) for key, _ in listing)

    def _list_as_told(self, prefix: str) -> Iterator[tuple[str, Version | None]]:
        with contextlib.closing(Progress("Listing", self.name + prefix, "keys")) as progress:
            for objects in _list_each_key_once(self.backend, prefix):
                progress.add(len(objects))
                yield from objects.items()

    def is_empty(self) -> bool:
        """Whether it is certain that the source has no objects. It gets one attempt to say so."""
        traffic.get().requests += 1
        try:
            with waiting():
                return self.backend.is_empty(self.backend.policy.timeout)
        except (Transient, PermissionError):
            return False

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        """Whether two versions stand for the same content. Finding out may take requests."""
        if old == new:
            return True
        return self._request(lambda timeout: self.backend.is_same(key, old, new))

    def _request(self, attempt: Callable[[float | None], T]) -> T:
        with waiting():
            return RetryState(self.backend.policy, self.backend.server).run(attempt)


@dataclasses.dataclass
class _Download:
    """One read. A body that breaks off goes on where it stopped, if the object is unchanged."""

    backend: Backend
    key: str
    start: int
    stop: int | None
    #: The version that the caller insists on, if any.
    version: Version | None
    retries: RetryState
    #: What has arrived so far of a body that is large or has broken off.
    assembly: Assembly | None = None

    def attempt(self, timeout: float | None) -> Part:
        try:
            data, version, checksum = self._fetch_rest(timeout)
        except (ChangedError, NoSuchObject, RangesIgnored) as error:
            was_resuming = self.assembly is not None
            self._drop_assembly()
            if self.version and not isinstance(error, RangesIgnored):
                raise changed_error(self._name) from error.__cause__
            if was_resuming or isinstance(error, ChangedError):
                # The rest cannot be had, but any one whole version will do, so start over.
                raise Transient(error) from None
            raise
        except MemoryError:
            self._drop_assembly()
            raise out_of_memory(self._name, "this process has too little left") from None
        if len(data) != range_length(version, self.start, self.stop):
            raise ranges_ignored(self._name)
        if checksum and not checksum.matches(data):
            del data  # or the traceback would keep the bytes during the next attempt
            problem = f"does not match the {checksum.algorithm} checksum that its server states"
            raise Transient(OSError(f"{self._name} {problem}. It may be damaged: upload it again."))
        return Part(data, version)

    def _fetch_rest(self, timeout: float | None) -> Part:
        """Fetch whatever earlier attempts have not, and give the whole range."""
        if self.assembly is None:
            backend = self.backend
            if self.version is None:
                part = backend.get(self.key, self.start, self.stop, None, timeout)
            else:
                part = get_of_version(
                    backend, self.key, self.start, self.stop, self.version, timeout
                )
            if not backend.counts_bytes:
                traffic.get().bytes += len(part.data)
            if not isinstance(part, OpenPart):
                return part
            self.assembly = Assembly(backend, self.key, self.start, self.stop, part)

        try:
            part = self.assembly.complete(timeout)
        except Transient:
            self.retries.note_progress(self.assembly.received)
            if not self.assembly.version.tag:  # nothing would tell if the rest is of this version
                self._drop_assembly()
            raise
        self._drop_assembly()
        return part

    def _drop_assembly(self) -> None:
        if self.assembly is not None:
            self.assembly.close()
            self.assembly = None

    @property
    def _name(self) -> str:
        return self.backend.name + self.key


def _list_each_key_once(backend: Backend, prefix: str) -> Iterator[dict[str, Version | None]]:
    """Give the objects page by page. If split pages have skipped keys, list again unsplit."""
    # Hashes, since the keys themselves would take ten times the memory or more.
    listed = array.array("q")
    first_keys: set[str] = set()
    left_to_other_pages: set[str] = set()
    with contextlib.suppress(StartOver):
        for page in _pages(backend, prefix, ""):
            listed.extend(map(hash, page.objects))
            if page.objects:
                first_keys.add(min(page.objects))
            if page.left_over is not None:
                left_to_other_pages.add(page.left_over)
            yield page.objects
        if left_to_other_pages <= first_keys:
            return

    given = set(listed)
    for page in _pages(backend, prefix, UNSPLIT):
        yield {key: version for key, version in page.objects.items() if hash(key) not in given}


def _pages(backend: Backend, prefix: str, first_cursor: str) -> Iterator[Page]:
    """Fetch all pages, in rounds that each take the cursors that are known by then.

    So which requests are made does not depend on timing, and neither does the number of waits.
    """

    def fetch(cursor: str) -> Page:
        traffic.get().requests += 1
        retries = RetryState(backend.policy, backend.server)
        return retries.run(functools.partial(backend.list, prefix, cursor))

    limits = ListingLimits(backend, prefix)
    width = backend.pages_at_once
    cursors = [first_cursor]
    fetched = 0
    while cursors:
        # Rounds double from a single page, so a small listing needs no threads or connections. The
        # newest cursors go first, so that a tree without end soon becomes too deep, not too wide.
        count = max(min(fetched, _PAGES_PER_CONNECTION * width), 1)
        reads = [functools.partial(fetch, cursor) for cursor in cursors[-count:]]
        del cursors[-count:]
        fetched += len(reads)
        pages = gather(reads, width)

        # Splitting costs requests, so it only serves to keep `width` connections busy.
        idle = width - len(cursors) - sum(len(page.cursors) for page in pages)
        for page in pages:
            limits.check(page)
            if page.halves and idle > 0:
                cursors += page.halves
                idle -= 1
            else:
                cursors += page.cursors
            yield page
