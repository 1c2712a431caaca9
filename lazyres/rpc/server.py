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
from typing import Any

from lazyres.core.log import warn_once
from lazyres.core.worker import end_thread, logger
from lazyres.rpc import codec
from lazyres.rpc.admission import Admission
from lazyres.rpc.channel import FOREVER, Channel, format_address, parse_address
from lazyres.rpc.client import MAX_MESSAGE_BYTES
from lazyres.rpc.errors import ProtocolError, describe
from lazyres.rpc.handshake import WrongKey, greet_client, resolve_key
from lazyres.system.limits import descriptor_limit, shortage

# Enough for four workers under `Concurrent`. More would wait for the disk or the GIL anyway.
DEFAULT_MAX_CALLS = 128
# Requests are mostly indices. This leaves room for a batch of images.
DEFAULT_MAX_REQUEST_BYTES = 2**28
# A handshake must be over in this time, and a request may fall this far behind `_SLOWEST_RATE`.
MAX_LAG_SECONDS = 5.0
_SLOWEST_RATE = 4096  # bytes a second
# How long `close` waits for calls in progress. A thread that is stuck cannot be made to end.
_CLOSE_SECONDS = 2.0
_POLL_SECONDS = 0.2
_NO_THREADS = "Threads, or memory for them, have run out: raise `ulimit -u` or free some"

_OPERATORS: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__len__": len,
}

_running: weakref.WeakSet[Server] = weakref.WeakSet()


def serve(
    obj: object,
    address: str = "127.0.0.1:0",
    *,
    authkey: str | bytes | None = None,
    max_calls: int = DEFAULT_MAX_CALLS,
    max_connections: int | None = None,
    max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
) -> Server:
    """Start to serve `obj` to `rpc_ref` fields, in the background. `obj` must be thread-safe.

        lazyres.serve(table, "0.0.0.0:7000").serve_forever()

    The key is `authkey` or `LAZYRES_AUTHKEY`. Port 0 picks a free one; see `Server.address`.
    `max_connections` defaults to half the limit on open files, and to 2,048 at most. At most
    `max_calls` calls run at once, and a request over `max_request_bytes` is refused.
    """
    key, (host, port) = resolve_key(authkey), parse_address(address)
    limits = {"max_calls": max_calls, "max_request_bytes": max_request_bytes}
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
        max_calls: int = DEFAULT_MAX_CALLS,
        max_connections: int | None = None,
        max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
    ) -> None:
        self.address = format_address(listener.getsockname())
        self._object, self._listener, self._key = obj, listener, key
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
        """Stop listening and hang up. Clients try again, so a restart loses nothing."""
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
            channel = None
            try:
                sock, peer = self._listener.accept()
                channel = Channel(sock)
                self._admission.arrive(channel)
                self._start(self._serve_connection, channel, format_address(peer))
            except TimeoutError:
                pass
            except (OSError, MemoryError, RuntimeError) as error:  # the last: no more threads
                if channel is not None:
                    self._admission.leave(channel)
                if not self._closed.wait(0.05):
                    self._log_failure("could not take a connection", error)

    def _serve_connection(self, channel: Channel, peer: str) -> None:
        try:
            channel.set_deadline(time.monotonic() + MAX_LAG_SECONDS)
            greet_client(channel, self._key, self._max_request_bytes, self._admission.admit)
            while self._await_request(channel):
                self._answer(channel)
                self._admission.mark(channel, busy=False)
        except (OSError, MemoryError, ProtocolError, WrongKey) as error:
            self._log_failure(f"dropped {peer}", error)
        finally:
            self._admission.leave(channel)

    def _log_failure(self, what: str, error: Exception) -> None:
        """A peer's failure is routine. A shortage here is a warning, as clients may not be told."""
        logger.info("%s %s: %s", self.address, what, error)
        if advice := _NO_THREADS if isinstance(error, RuntimeError) else shortage(error):
            warn_once(f"The server at {self.address} is turning clients away. {advice}.")

    def _await_request(self, channel: Channel) -> bool:
        channel.set_deadline(time.monotonic() + FOREVER)
        return bool(channel.reader.peek(1)) and self._admission.mark(channel, busy=True)

    def _answer(self, channel: Channel) -> None:
        channel.set_pace(_SLOWEST_RATE, MAX_LAG_SECONDS)
        try:
            name, args, kwargs, timeout = _parse_request(
                codec.decode(channel.reader, self._max_request_bytes)
            )
        except (ProtocolError, MemoryError) as error:
            # After a bare hang-up the client would assume a restart, and send the same again.
            reason: Exception = error
            if isinstance(error, ProtocolError):
                reason = ValueError(f"The server was sent {error}.")
            channel.send(*_failure_reply(reason).parts)
            channel.drain(self._max_request_bytes)
            raise
        # Past the caller's own timeout, nobody wants the call to start or its answer to be sent.
        channel.set_deadline(time.monotonic() + timeout)
        must_queue = self._permits.empty()
        try:
            self._permits.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("its call was not among the max_calls in time") from None
        try:
            # The caller's timeout began before ours, and Ctrl-C may have ended it even sooner.
            if self._closed.is_set() or (must_queue and channel.has_peer_left()):
                return
            result = _method(self._object, name)(*args, **kwargs)
            reply = codec.encode((True, result), MAX_MESSAGE_BYTES)
        except BaseException as error:  # SystemExit too, or the client would repeat the call
            reply = _failure_reply(error)
        finally:
            self._permits.put(None)
        channel.send(*reply.parts)

    def _close_in_child(self) -> None:
        """In a forked child: its copies would keep the port and connections of a dead server."""
        self._listener.close()
        for channel in self._admission.channels():
            channel.close()


def _parse_request(request: Any) -> tuple[str, tuple[Any, ...], dict[str, Any], float]:
    match request:
        case (str(name), tuple(args), dict(kwargs), float(timeout)) if 0 < timeout <= FOREVER:
            return name, args, kwargs, timeout
    raise ProtocolError("a message that is not a request")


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


def _failure_reply(error: BaseException) -> codec.Message:
    return codec.encode((False, describe(error)), MAX_MESSAGE_BYTES)


def _after_fork() -> None:
    for server in list(_running):
        server._close_in_child()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
