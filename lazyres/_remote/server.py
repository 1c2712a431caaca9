"""`serve`: an object's public methods, offered to those who have the key.

One thread accepts connections, and each connection has a thread that runs its calls.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from lazyres._os.files import descriptor_limit, shortage
from lazyres._remote.codec import decode, encode
from lazyres._remote.connections import Admission, CallLog, KeptReplies
from lazyres._remote.protocol import (
    CALL_ID,
    MAX_MESSAGE_BYTES,
    Channel,
    ProtocolError,
    RemoteFailure,
    WrongKey,
    greet_client,
    resolve_key,
)
from lazyres._remote.sockets import (
    FOREVER,
    Buffer,
    DeadlineSocket,
    format_address,
    new_server_identity,
    parse_address,
    read_exactly,
)
from lazyres._runtime.errors import warn_once
from lazyres._runtime.scopes import end_thread, logger
from lazyres._stored import public

#: The `max_calls` of an object that is known to be thread-safe. It is enough for four workers under
#: `Concurrent`, and more would wait for the disk or the GIL anyway.
PARALLEL_CALLS = 128
#: Requests are mostly indices. This leaves room for a batch of images.
DEFAULT_MAX_REQUEST_BYTES = 2**28
#: A peer that trickles must not hold a thread. So a handshake must be over in this time, and a
#: request may fall only this far behind `_MIN_BYTES_PER_SECOND`.
MAX_LAG_SECONDS = 5.0
_MIN_BYTES_PER_SECOND = 4096
# How long `close` waits for calls in progress. A thread that is stuck cannot be made to end.
_CLOSE_SECONDS = 2.0
# A wait that `close` or Ctrl-C cannot interrupt is made in steps of this length.
_POLL_SECONDS = 0.2

# The only private names that are served. They only read, so they may run again if a reply is lost.
_OPERATORS: dict[str, Callable[..., object]] = {
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__len__": len,
}

_running_servers: weakref.WeakSet[Server] = weakref.WeakSet()


class ReadOnlyObject:
    """A base for what lazyres itself serves. Its calls may run side by side, and twice."""


class _Request(NamedTuple):
    #: The connection on which the call was first sent, and its number there.
    connection_id: bytes
    number: int
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    #: Past the caller's own timeout, nobody wants the call to start or its reply to be sent.
    deadline: float

    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)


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
    _check_limit("max_request_bytes", max_request_bytes)
    if max_calls is not None:
        _check_limit("max_calls", max_calls)
    if max_connections is not None:
        _check_limit("max_connections", max_connections)

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(error.errno, f"Cannot listen on {address}: {error.strerror}") from None
    return Server(obj, listener, key, max_calls, max_connections, max_request_bytes)


def _check_limit(name: str, limit: object) -> None:
    if not isinstance(limit, int) or limit < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {limit!r}.")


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
        self._object = obj
        self._is_read_only = isinstance(obj, ReadOnlyObject)
        self._listener = listener
        self._key = key
        self._identity = new_server_identity()
        self._replies = KeptReplies()
        self._closed = threading.Event()
        self._threads: set[threading.Thread] = set()
        self._pid = os.getpid()

        if max_calls is None:
            max_calls = PARALLEL_CALLS if self._is_read_only else 1
        if max_connections is None:
            max_connections = min(2048, descriptor_limit() // 2)
        self._max_request_bytes = min(max_request_bytes, MAX_MESSAGE_BYTES)
        self._admission = Admission(max_connections)
        # A semaphore, at a tenth of the cost of threading's. It holds a token for each call that
        # may start, and no more calls can run than there are connections.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(min(max_calls, max_connections)):
            self._permits.put(None)

        listener.settimeout(_POLL_SECONDS)  # only on Linux can `close` wake `accept`
        _running_servers.add(self)
        self._start_thread(self._accept_connections)

    def serve_forever(self) -> None:
        """Block until the server is closed. Ctrl-C raises `KeyboardInterrupt` as usual."""
        if self._pid != os.getpid():
            raise RuntimeError("A server does not survive a fork. Call serve() in this process.")
        # A signal that lands on another thread does not wake this one, so it waits in steps.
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
            # A thread that has not started yet cannot be joined. It will see `_closed`.
            with contextlib.suppress(RuntimeError):
                thread.join(max(deadline - time.monotonic(), 0))
        self._listener.close()
        self._replies.clear()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<lazyres server of a {type(self._object).__name__} at {self.address}>"

    def _start_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                end_thread()  # releases the served object's per="thread" values
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="lazyres-server", daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._threads.discard(thread)
            raise

    def _accept_connections(self) -> None:
        # Under gevent this runs in a greenlet, which a fork carries into the child.
        while not self._closed.is_set() and self._pid == os.getpid():
            sock = None
            try:
                accepted, peer = self._listener.accept()
                sock = DeadlineSocket(accepted)
                self._admission.add_unauthenticated(sock)
                self._start_thread(functools.partial(self._serve, sock, format_address(peer)))
            except TimeoutError:
                pass
            except (OSError, MemoryError, RuntimeError) as error:
                if sock is not None:
                    self._admission.remove(sock)
                # The pause keeps a lasting shortage from making this a busy loop.
                if not self._closed.wait(0.05):
                    self._log_failure("could not take a connection", error)

    def _serve(self, sock: DeadlineSocket, peer: str) -> None:
        """Greet one client, and answer its requests until the connection ends."""

        def admit(channel: Channel) -> bool:
            if not self._admission.admit(sock):
                return False
            # Once the client hears that it is admitted, it may send a call and then repeat it on
            # another connection. So this connection's log must be there before that.
            self._replies.connection_opened(channel.id)
            on_exit.callback(self._replies.connection_closed, channel.id)
            return True

        with contextlib.ExitStack() as on_exit:
            on_exit.callback(self._admission.remove, sock)
            try:
                sock.set_deadline(time.monotonic() + MAX_LAG_SECONDS)
                limit = self._max_request_bytes
                channel = greet_client(sock, self._key, self._identity, limit, admit)
                while self._await_request(channel):
                    # With no variable for either, an idle connection holds no request or reply.
                    channel.send(self._reply_to(self._read_request(channel), sock))
                    self._admission.set_busy(sock, False)
            except (OSError, MemoryError, ProtocolError, WrongKey) as error:
                self._log_failure(f"dropped {peer}", error)

    def _log_failure(self, what: str, error: Exception) -> None:
        """Log a peer's failure as routine, but warn of a shortage here, which clients can't see."""
        logger.info("%s %s: %s", self.address, what, error)
        advice = shortage(error)
        if isinstance(error, RuntimeError):  # from `Thread.start`
            advice = "Threads, or memory for them, have run out: raise `ulimit -u` or free some"
        if advice is not None:
            warn_once(f"The server at {self.address} is turning clients away. {advice}.")

    def _await_request(self, channel: Channel) -> bool:
        """Wait for a request's first byte. Returns False if the client left or was evicted."""
        channel.socket.set_deadline(time.monotonic() + FOREVER)
        if not channel.reader.peek(1):
            return False
        return self._admission.set_busy(channel.socket, True)

    def _read_request(self, channel: Channel) -> _Request:
        channel.socket.set_min_rate(_MIN_BYTES_PER_SECOND, MAX_LAG_SECONDS)
        call_id = read_exactly(channel.reader, CALL_ID.size)
        try:
            message = decode(channel.reader, self._max_request_bytes)
            request = _parse_request(call_id, message)
        except ProtocolError as error:
            self._refuse(channel, ValueError(f"The server was sent {error}."))
            raise
        except MemoryError as error:
            self._refuse(channel, error)
            raise
        channel.socket.set_deadline(request.deadline)
        return request

    def _refuse(self, channel: Channel, reason: Exception) -> None:
        """Say why the connection ends. After a bare hang-up, the client would send it all again."""
        channel.send([_failure_reply(reason)])
        channel.socket.drain(self._max_request_bytes)

    def _reply_to(self, request: _Request, sock: DeadlineSocket) -> list[Buffer]:
        """Run the call, unless it repeats one that has run. Returns the parts of the reply."""
        if self._is_read_only:
            return self._run(request, sock)

        log = self._replies.log_of(request.connection_id)
        if log is not None:
            if not log.lock.acquire(timeout=request.time_left()):
                raise TimeoutError("the call that it repeats did not end in time")
            try:
                if request.number > log.last_started:
                    return self._run(request, sock, log)
                kept = self._replies.reply_to(log, request.number)
                if kept is not None:
                    return [kept]
            finally:
                log.lock.release()

        # The call may have run, here or before a restart, and its reply is gone.
        if request.name in _OPERATORS:
            return self._run(request, sock)
        # None tells the client that the call was not repeated.
        return encode(None, MAX_MESSAGE_BYTES).parts

    def _run(
        self, request: _Request, sock: DeadlineSocket, log: CallLog | None = None
    ) -> list[Buffer]:
        """Run the call when fewer than `max_calls` are running. With a `log`, its reply is kept."""
        must_queue = self._permits.empty()
        try:
            self._permits.get(timeout=request.time_left())
        except queue.Empty:
            raise TimeoutError("its call timed out while max_calls others were running") from None
        try:
            # The caller may have given up while the call was queued: its timeout began before
            # ours, and Ctrl-C may have ended it even sooner.
            if self._closed.is_set() or (must_queue and sock.has_peer_left()):
                raise ConnectionError("the connection was closed before its call could start")
            if log is not None:
                self._replies.call_started(log, request.number)
            parts = self._call_object(request)
        finally:
            self._permits.put(None)
        if log is not None:
            self._replies.keep(log, parts[0])
        return parts

    def _call_object(self, request: _Request) -> list[Buffer]:
        """The parts of the reply. Unless the object is read-only, there is only one part."""
        try:
            method = _served_method(self._object, request.name)
            result = method(*request.args, **request.kwargs)
            parts = encode((True, result), MAX_MESSAGE_BYTES).parts
            if self._is_read_only:
                return parts
            # The next call may refill an array that this one returned, so the reply is a copy.
            return [b"".join(parts)]
        except BaseException as error:  # SystemExit too, or the client would get no reply
            return [_failure_reply(error)]


def _parse_request(call_id: bytes, message: object) -> _Request:
    connection_id, number = CALL_ID.unpack(call_id)
    match message:
        case (str(name), tuple(args), dict(kwargs), float(timeout)) if 0 < timeout <= FOREVER:
            return _Request(connection_id, number, name, args, kwargs, time.monotonic() + timeout)
    raise ProtocolError("a message that is not a request")


def _served_method(obj: object, name: str) -> Callable[..., object]:
    if name in _OPERATORS:
        return lambda *args: _OPERATORS[name](obj, *args)
    if name.startswith("_"):
        raise AttributeError(f"{name!r} is private, so it cannot be called on a remote object.")
    method: Callable[..., object] = getattr(obj, name)
    if not callable(method):
        raise TypeError(
            f"{type(obj).__name__}.{name} is not a method, and only methods are served. "
            "Add one that returns it."
        )
    return method


def _failure_reply(error: BaseException) -> bytes:
    failure = tuple(RemoteFailure.from_error(error))
    return b"".join(encode((False, failure), MAX_MESSAGE_BYTES).parts)


def _after_fork_in_child() -> None:
    """Close the child's copies, which would keep the port and the connections of a dead server."""
    for server in list(_running_servers):
        server._listener.close()
        for sock in server._admission.sockets():
            sock.close()
    _running_servers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
