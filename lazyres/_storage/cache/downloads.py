"""The downloads in progress in this process. Threads that want the same bytes share one."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from lazyres._os.private.data_libraries import holds_global_lock
from lazyres._runtime.sample import traffic
from lazyres._runtime.scopes import process_local

T = TypeVar("T")


class Download(Generic[T]):
    def __init__(self) -> None:
        #: None until the download has succeeded.
        self.result: T | None = None
        #: Held until the download has ended. An `Event` would cost each miss ten times as much.
        self.running = threading.Lock()
        self.running.acquire()
        self._thread = threading.get_ident()

    def wait(self) -> T | None:
        # Greenlets may share a thread, where one that waits would stop the download for good.
        if self._thread == threading.get_ident():
            return self.result
        with self.running:
            return self.result


@process_local
def downloads_in_progress() -> dict[Hashable, Download[Any]]:
    """Each download under its request. A forked child has none, since it lacks their threads."""
    return {}


def fetch_once(request: Hashable, fetch: Callable[[], T], seen: Download[T] | None = None) -> T:
    """Return `fetch()`, or the result of another thread's equal request.

    Call it inside `waiting()`: a sample that keeps its turn may be waiting for the result, which
    therefore must not need the turn. `seen` is a download of this request that may have ended.
    """
    downloads = downloads_in_progress()
    own: Download[T] = Download()
    try:
        first = seen or downloads.setdefault(request, own)
        if first is own:
            own.result = fetch()
            return own.result
    finally:
        if downloads.get(request) is own:
            del downloads[request]
        own.running.release()

    # The other thread may need h5py's lock, to collect garbage. So its holder does not wait.
    result = None if holds_global_lock() else first.wait()
    if result is None:
        # The other's error may be its own cancellation, so it is not passed on. All that have
        # waited now fetch side by side: one after another, they would multiply an outage's retries.
        return fetch()
    traffic.get().cache_hits += 1
    return result
