"""A response whose body is yet to be read, whichever library receives it."""

import abc
import http.client
import io
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A body that comes more slowly for a whole timeout is given up. 256 reads that share a line of
# 10 Mbit/s still get five times as much.
_SLOWEST_BYTES_A_SECOND = 1000
_PIECE_BYTES = 1 << 20


class NetworkError(Exception):
    """A request failed on the way. `__cause__` is the socket's error, or a library's."""

    def __init__(self, cause: BaseException, *, connecting: bool = False) -> None:
        # urllib3 wraps the socket's error, in one whose text may hold the URL's query.
        while not isinstance(cause, OSError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        super().__init__(str(cause) or type(cause).__name__)
        self.__cause__, self.connecting = cause, connecting
        self.timed_out = isinstance(cause, TimeoutError)
        self.is_untrusted = isinstance(cause, ssl.SSLCertVerificationError)


class Pace:
    """Ends a response that only drips, which a timeout on each receive never would."""

    def __init__(self, timeout: float | None) -> None:
        #: Waiting uses up the seconds that are left, and bytes earn them back.
        self._timeout = self._seconds_left = timeout or float("inf")

    def receive(self, receive: Callable[[Any], Any], argument: Any) -> Any:
        """`receive(argument)`, which gives bytes or their number."""
        if self._seconds_left < 0:
            raise TimeoutError(f"it sends less than {_SLOWEST_BYTES_A_SECOND} bytes a second")
        started = time.monotonic()
        result = receive(argument)
        earned = (result if type(result) is int else len(result)) / _SLOWEST_BYTES_A_SECOND
        left = self._seconds_left + earned - (time.monotonic() - started)
        self._seconds_left = min(left, self._timeout)
        return result


class Response(abc.ABC):
    """Its connection is used again if the body is read to its end, and is closed otherwise."""

    status: int
    #: By their names in lower case.
    headers: dict[str, str]
    #: The names and values as they came.
    fields: Iterable[tuple[str, str]]
    #: What `read` had received when it failed.
    received = b""

    @abc.abstractmethod
    def read1(self, most: int) -> bytes:
        """Up to `most` bytes as soon as there are any, b"" at the end, or a `NetworkError`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def pieces(self) -> Iterator[bytes]:
        return iter(lambda: self.read1(_PIECE_BYTES), b"")

    def read(self) -> bytes:
        body = io.BytesIO()  # it grows in place, where a join would need twice the memory
        try:
            body.writelines(self.pieces())
        except NetworkError:
            self.received = body.getvalue()
            raise
        return body.getvalue()

    def read_into(self, target: memoryview) -> int:
        """As `read1`, into the start of `target`."""
        data = self.read1(min(len(target), _PIECE_BYTES))
        target[: len(data)] = data
        return len(data)


def joined(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Headers by name. The values of a name that is repeated are joined, as HTTP defines it."""
    headers: dict[str, str] = {}
    for name, value in fields:
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


class LibraryResponse(Response):
    """A body that `http.client` or urllib3 reads, or a mock's. `release(is_complete)` ends it."""

    def __init__(
        self,
        status: int,
        fields: Iterable[tuple[str, str]],
        body: Any,
        timeout: float | None,
        release: Callable[[bool], object] = bool,
    ) -> None:
        self.status, self.fields = status, list(fields)
        self.headers = joined((name.lower(), value) for name, value in self.fields)
        self._body, self._release, self._pace = body, release, Pace(timeout)
        self._is_open, self._is_complete = True, False

    def read1(self, most: int) -> bytes:
        if self._is_complete:
            return b""
        try:
            data: bytes = self._pace.receive(getattr(self._body, "read1", self._body.read), most)
            if not data and getattr(self._body, "length", None):  # `http.client` lets this pass
                raise http.client.IncompleteRead(b"")
        except MemoryError:
            raise
        except Exception as error:  # each library has classes of its own
            self.close()
            raise NetworkError(error) from error
        if not data:
            self._is_complete = True
            self.close()
        return data

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._body.close()
            self._release(self._is_complete)
