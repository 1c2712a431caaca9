"""`serve`: an object's public methods, offered to those who have the key. A thread a connection."""

from __future__ import annotations

import contextlib
import operator
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from lazyres._os.files import descriptor_limit, shortage
from lazyres._remote import codec
from lazyres._remote.client import MAX_MESSAGE_BYTES
from lazyres._remote.connections import CALL_ID, Admission, CallLog, KeptReplies
from lazyres._remote.errors import ProtocolError, describe
from lazyres._remote.handshake import (
    Channel,
    WrongKey,
    greet_client,
    new_server_identity,
    resolve_key,
)
from lazyres._remote.sockets import FOREVER, DeadlineSocket, format_address, parse_address
from lazyres._runtime.errors import warn_once
from lazyres._runtime.scopes import end_thread, logger
from lazyres._stored import public

# For an object that is known to be thread-safe. Enough for four workers under `Concurrent`: more
# would wait for the disk or the GIL anyway.
PARALLEL_CALLS = 128
# Requests are mostly indices. This leaves room for a batch of images.
DEFAULT_MAX_REQUEST_BYTES = 2**28
# A handshake must be over in this time, and a request may fall this far behind `_SLOWEST_RATE`.
MAX_LAG_SECONDS = 5.0
_SLOWEST_RATE = 4096  # bytes a second
# How long `close` waits for calls in progress. A thread that is stuck cannot be made to end.
_CLOSE_SECONDS = 2.0
_POLL_SECONDS = 0.2
_NO_THREADS = "Threads, or memory for them, have run out: raise `ulimit -u` or free some"

# These only read, so they may run again where the first reply cannot be had.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__len__": len,
}

_running: weakref.WeakSet[Server] = weakref.WeakSet()


class ReadOnlyObject:
    """A base for what lazyres itself serves. Its calls may run side by side, and twice."""


class _Request(NamedTuple):
    #: Where the call was first sent, and its number there.
    connection: bytes
    number: int
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Past the caller's own timeout, nobody wants the call to start or its reply to be sent.
    deadline: float


def serve(
    obj: object,
    address: str = "127.0.0.1:0",
    *,
    authkey: str | bytes | None = None,
    max_calls: int | None = None,
    max_connections: int | None = None,
    max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
) -> Server:
    """Start to serve `obj` to `rpc_ref` fields, in the background. Traffic is encrypted.

        lazyres.serve(table, "0.0.0.0:7000").serve_forever()

    The key is `authkey` or `LAZYRES_AUTHKEY`. Port 0 picks a free one; see `Server.address`.
    `obj` gets one call at a time. If it is thread-safe, `max_calls` lets more run at once.
    `max_connections` defaults to half the limit on open files, and to 2,048 at most. A request
    over `max_request_bytes` is refused.
    """
    key = resolve_key(authkey)
    host, port = parse_address(address)
    limits = {"max_request_bytes": max_request_bytes}
    if max_calls is not None:
        limits["max_calls"] = max_calls
    if max_connections is not None:
        limits["max_connections"] = max_connections
    for name, limit in limits.items():
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {limit!r}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(error.errno, f"Cannot listen on {address}: {error.strerror}") from None
    return Server(obj, listener, key, **limits)


@public
class Server:
    """A running server, as `serve` returns it. `address` is the "host:port" that it listens on.

        with lazyres.serve(store, authkey=key) as server:
            print(server.address)
            server.serve_forever()

    Closing it, or leaving its `with` block, leaves the served object open.
    """

    def __init__(
        self,
        obj: object,
        listener: socket.socket,
        key: bytes,
        max_calls: int | None = None,
        max_connections: int | None = None,
        max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
    ) -> None:
        self.address = format_address(listener.getsockname())
        self._object, self._listener, self._key = obj, listener, key
        self._identity = new_server_identity()
        self._replies = KeptReplies()
        self._is_read_only = isinstance(obj, ReadOnlyObject)
        if max_calls is None:
            max_calls = PARALLEL_CALLS if self._is_read_only else 1
        self._max_request_bytes = min(max_request_bytes, MAX_MESSAGE_BYTES)
        max_connections = max_connections or min(2048, descriptor_limit() // 2)
        self._admission = Admission(max_connections)
        # A semaphore, at a tenth of the cost of threading's. No more can run than are connected.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(min(max_calls, max_connections)):
            self._permits.put(None)
        self._closed = threading.Event()
        self._threads: set[threading.Thread] = set()
        self._pid = os.getpid()
        listener.settimeout(_POLL_SECONDS)  # only on Linux can `close` wake `accept`
        _running.add(self)
        self._start(self._accept)

    def serve_forever(self) -> None:
        """Block until the server is closed. Ctrl-C raises `KeyboardInterrupt` as usual."""
        if self._pid != os.getpid():
            raise RuntimeError("A server does not survive a fork. Call serve() in this process.")
        # In steps: a signal that lands on another thread does not wake this one.
        while not self._closed.wait(_POLL_SECONDS):
            pass

    def close(self) -> None:
        """Stop listening and hang up. Clients reconnect to a server that takes its place."""
        if self._pid != os.getpid():
            return
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._admission.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads.copy() - {threading.current_thread()}:
            with contextlib.suppress(RuntimeError):  # not started yet; it will see `_closed`
                thread.join(max(deadline - time.monotonic(), 0))
        self._listener.close()
        self._replies.clear()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<lazyres server of a {type(self._object).__name__} at {self.address}>"

    def _start(self, work: Callable[..., None], *args: Any) -> None:
        def run() -> None:
            try:
                work(*args)
            finally:
                end_thread()  # releases the object's per="thread" values
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="lazyres-server", daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._threads.discard(thread)
            raise

    def _accept(self) -> None:
        # Under gevent this is a greenlet, which a fork carries into the child.
        while not self._closed.is_set() and self._pid == os.getpid():
            sock = None
            try:
                accepted, peer = self._listener.accept()
                sock = DeadlineSocket(accepted)
                self._admission.arrive(sock)
                self._start(self._serve_connection, sock, format_address(peer))
            except TimeoutError:
                pass
            except (OSError, MemoryError, RuntimeError) as error:  # the last: no more threads
                if sock is not None:
                    self._admission.leave(sock)
                if not self._closed.wait(0.05):
                    self._log_failure("could not take a connection", error)

    def _serve_connection(self, sock: DeadlineSocket, peer: str) -> None:
        def admit(channel: Channel) -> bool:
            if not self._admission.admit(sock):
                return False
            # Before the client hears that it is admitted: from then on it may repeat a call.
            self._replies.connection_opened(channel.id)
            on_exit.callback(self._replies.connection_closed, channel.id)
            return True

        with contextlib.ExitStack() as on_exit:
            on_exit.callback(self._admission.leave, sock)
            try:
                sock.set_deadline(time.monotonic() + MAX_LAG_SECONDS)
                limit = self._max_request_bytes
                channel = greet_client(sock, self._key, self._identity, limit, admit)
                while self._await_request(channel):
                    channel.send(self._reply(self._read_request(channel), sock))
                    self._admission.mark(sock, busy=False)
            except (OSError, MemoryError, ProtocolError, WrongKey) as error:
                self._log_failure(f"dropped {peer}", error)

    def _log_failure(self, what: str, error: Exception) -> None:
        """A peer's failure is routine. A shortage here is a warning, as clients may not be told."""
        logger.info("%s %s: %s", self.address, what, error)
        if advice := _NO_THREADS if isinstance(error, RuntimeError) else shortage(error):
            warn_once(f"The server at {self.address} is turning clients away. {advice}.")

    def _await_request(self, channel: Channel) -> bool:
        channel.socket.set_deadline(time.monotonic() + FOREVER)
        return bool(channel.reader.peek(1)) and self._admission.mark(channel.socket, busy=True)

    def _read_request(self, channel: Channel) -> _Request:
        channel.socket.set_pace(_SLOWEST_RATE, MAX_LAG_SECONDS)
        call_id = codec.read_exactly(channel.reader, CALL_ID.size)
        try:
            request = _parse_request(call_id, codec.decode(channel.reader, self._max_request_bytes))
        except (ProtocolError, MemoryError) as error:
            # After a bare hang-up the client would assume a restart, and send the same again.
            reason: Exception = error
            if isinstance(error, ProtocolError):
                reason = ValueError(f"The server was sent {error}.")
            channel.send([_failure_reply(reason)])
            channel.socket.drain(self._max_request_bytes)
            raise
        channel.socket.set_deadline(request.deadline)
        return request

    def _reply(self, request: _Request, sock: DeadlineSocket) -> list[Any]:
        """Runs the call, unless it is the repeat of one that has run."""
        if self._is_read_only:
            return self._run(request, sock)

        log = self._replies.log_of(request.connection)
        if log is not None:
            if not log.lock.acquire(timeout=_time_left(request)):
                raise TimeoutError("the call that it repeats did not end in time")
            try:
                if request.number > log.last_started:
                    parts = self._run(request, sock, log)
                    self._replies.keep(log, parts[0])
                    return parts
                kept = self._replies.reply_to(log, request.number)
                if kept is not None:
                    return [kept]
            finally:
                log.lock.release()

        # The call may have run, here or before a restart, and its reply is gone.
        if request.name in _OPERATORS:
            return self._run(request, sock)
        return codec.encode(None, MAX_MESSAGE_BYTES).parts

    def _run(
        self, request: _Request, sock: DeadlineSocket, log: CallLog | None = None
    ) -> list[Any]:
        """Waits until the call is among the `max_calls`. Raises if it should no longer start."""
        must_queue = self._permits.empty()
        try:
            self._permits.get(timeout=_time_left(request))
        except queue.Empty:
            raise TimeoutError("its call was not among the max_calls in time") from None
        try:
            # The caller's timeout began before ours, and Ctrl-C may have ended it even sooner.
            if self._closed.is_set() or (must_queue and sock.has_peer_left()):
                raise ConnectionError("the connection was closed before its call could start")
            if log is not None:
                self._replies.call_started(log, request.number)
            return self._call_object(request)
        finally:
            self._permits.put(None)

    def _call_object(self, request: _Request) -> list[Any]:
        """The buffers of the reply. For an object of the user's there is only one."""
        try:
            result = _method(self._object, request.name)(*request.args, **request.kwargs)
            parts = codec.encode((True, result), MAX_MESSAGE_BYTES).parts
            if self._is_read_only:
                return parts
            # The next call may refill an array that this one returned, so the reply is a copy.
            return [b"".join(parts)]
        except BaseException as error:  # SystemExit too, or the client would get no reply
            return [_failure_reply(error)]

    def _close_in_child(self) -> None:
        """In a forked child: its copies would keep the port and connections of a dead server."""
        self._listener.close()
        for sock in self._admission.sockets():
            sock.close()


def _parse_request(call_id: bytes, message: object) -> _Request:
    connection, number = CALL_ID.unpack(call_id)
    match message:
        case (str(name), tuple(args), dict(kwargs), float(timeout)) if 0 < timeout <= FOREVER:
            return _Request(connection, number, name, args, kwargs, time.monotonic() + timeout)
    raise ProtocolError("a message that is not a request")


def _time_left(request: _Request) -> float:
    return max(request.deadline - time.monotonic(), 0.0)


def _method(obj: object, name: str) -> Callable[..., Any]:
    if name in _OPERATORS:
        return lambda *args: _OPERATORS[name](obj, *args)
    if name.startswith("_"):
        raise AttributeError(f"{name!r} is private, so it cannot be called on a remote object.")
    method: Callable[..., Any] = getattr(obj, name)
    if not callable(method):
        raise TypeError(
            f"{type(obj).__name__}.{name} is not a method, and only methods are served. "
            "Add one that returns it."
        )
    return method


def _failure_reply(error: BaseException) -> bytes:
    return b"".join(codec.encode((False, describe(error)), MAX_MESSAGE_BYTES).parts)


def _after_fork() -> None:
    for server in list(_running):
        server._close_in_child()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
