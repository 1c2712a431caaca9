"""What every source offers: exact ranges, and a seekable file over them."""

from __future__ import annotations

import abc
import io
from typing import Any


class Source(abc.ABC):
    #: For messages: free of secrets.
    name: str
    #: Where the file is, for cache keys. It may hold a secret: hash it, never show it.
    identity: str
    size: int
    #: Changes with the file's size, modification time or ETag.
    version: str

    @abc.abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    def read(self, start: int, stop: int) -> bytes:
        """Exactly this range, of the version that was opened. Thread-safe."""
        if stop <= start:
            return b""
        data = self._read(start, stop) if stop <= self.size else b""
        if len(data) != stop - start:
            raise self._cut_off(start, stop)
        return data

    def readinto(self, buffer: Any, start: int) -> None:
        """Fill a contiguous NumPy array or a memoryview with the bytes from `start` on."""
        if buffer.nbytes:
            # Not every NumPy type has a buffer format, but every array can be seen as bytes.
            view = buffer if isinstance(buffer, memoryview) else buffer.reshape(-1).view("u1").data
            view.cast("B")[:] = self.read(start, start + buffer.nbytes)

    def _cut_off(self, start: int, stop: int) -> OSError:
        return OSError(f"{self.name} is cut off: it has no bytes from {start} to {stop}.")

    def stream(self, *, whole: bool = False) -> io.RawIOBase:
        """A seekable binary file. With `whole`, a server that ignores ranges will do as well."""
        return _Stream(self)


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to {position} in {self._source.name}.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        end = self._source.size
        stop = end if size is None or size < 0 else min(self._position + size, end)
        data = self._source.read(self._position, stop)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
