"""The limits of lazyres's own client, for `http.client` and for urllib3's pools."""

from __future__ import annotations

import functools
import http.client
import io
import queue
import socket
from typing import Any

from lazyres._storage.http.idle import Closable, idle_connections

# The most lines in a row that are no part of a body: interim responses, the head, chunk sizes and
# trailers. `http.client` allows one head 100 lines of 64 KB, but any number of the others.
_MAX_LINES = 400


class LimitedResponse(http.client.HTTPResponse):
    """Skips interim responses, such as a 103. Fails for a head that is cut off or has no end."""

    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self._file = _LineChecker(self.fp.detach())
        self.fp = self._file

    def begin(self) -> None:
        super().begin()
        while self.status < 200:
            vars(self)["headers"] = None  # or `begin` would read no further head
            super().begin()
        # `http.client` would take the lines so far for the head, and the object for an empty one.
        if self._file.has_ended:
            raise http.client.HTTPException("its headers are cut off")


class _LineChecker(io.BufferedReader):
    """`http.client` reads a body's bytes with `read` or `read1`, and all else with `readline`."""

    _lines = 0
    has_ended = False

    def readline(self, size: int | None = -1, /) -> bytes:
        self._lines += 1
        if self._lines > _MAX_LINES:
            raise http.client.HTTPException(f"it sends over {_MAX_LINES} lines of headers")
        line = super().readline(size)
        if not line:
            self.has_ended = True
        elif not line.endswith(b"\n"):  # the chunk size "00400" would pass for a final "00"
            raise http.client.HTTPException("a line of its response is cut off or too long")
        return line

    def read(self, size: int | None = -1, /) -> bytes:
        self._lines = 0
        return super().read(size)

    def read1(self, size: int = -1, /) -> bytes:
        self._lines = 0
        return super().read1(size)


def limited_pool_classes(classes: dict[str, Any]) -> dict[str, Any]:
    """Return what replaces the `pool_classes_by_scheme` of one of urllib3's managers."""
    return {scheme: _limited_pool_class(base) for scheme, base in classes.items()}


@functools.cache
def _limited_pool_class(base: Any) -> type:
    class Connection(base.ConnectionCls):  # type: ignore[misc]
        response_class = LimitedResponse

    class Pool(base):  # type: ignore[misc]
        ConnectionCls = Connection
        QueueCls = _IdleQueue

    return Pool


class _IdleQueue(queue.LifoQueue[Closable | None]):
    """The idle connections of a pool of urllib3's. For a None, the pool makes a new one."""

    def __init__(self, maxsize: int) -> None:
        super().__init__(maxsize)
        self._idle = idle_connections()

    def put(self, item: Closable | None, block: bool = True, timeout: float | None = None) -> None:
        if item is not None:
            self._idle.add(item)
        super().put(item, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Closable | None:
        item = super().get(block, timeout)
        if item is None or not self._idle.take(item):
            return None
        return item
