"""The server's side of TLS for benchmarks, whose readers share the cores with it.

An event loop's own TLS keeps large buffers for each connection, so with hundreds of them every
answer is written to cold memory. Here all connections encrypt into one buffer.
"""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, cast

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[Any, Any, None]]

# Each use empties it before it returns to the loop.
_outgoing = ssl.MemoryBIO()


class TlsStream(asyncio.Protocol):
    """Runs `handle` for one connection, as `asyncio.start_server` would, and is its writer."""

    def __init__(self, context: ssl.SSLContext, handle: Handler) -> None:
        self._incoming = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, _outgoing, server_side=True)
        self._reader = asyncio.StreamReader()
        self._handle = handle
        self._may_write = asyncio.Event()
        self._may_write.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        writer = cast(asyncio.StreamWriter, self)
        self._task = asyncio.create_task(self._handle(self._reader, writer))

    def data_received(self, data: bytes) -> None:
        self._incoming.write(data)
        try:
            while self._incoming.pending:
                self._reader.feed_data(self._tls.read(1 << 14))  # which also shakes hands
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self._transport.close()
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._reader.feed_eof()
        self._may_write.set()

    def pause_writing(self) -> None:
        self._may_write.clear()

    def resume_writing(self) -> None:
        self._may_write.set()

    def write(self, data: bytes) -> None:
        self.writelines([data])

    def writelines(self, pieces: Iterable[bytes]) -> None:
        try:
            for piece in filter(None, pieces):
                self._tls.write(piece)
        finally:
            self._flush()

    async def drain(self) -> None:
        await self._may_write.wait()
        if self._transport.is_closing():
            raise ConnectionResetError

    def close(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # it would wait for the client's farewell
            self._tls.unwrap()
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data = _outgoing.read()
        if data and not self._transport.is_closing():
            self._transport.write(data)
