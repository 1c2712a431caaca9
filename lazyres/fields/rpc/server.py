"""`serve`: an object's public methods, offered to those who have the key. A thread a connection."""

from __future__ import annotations

import contextlib
import operator
import os
import queue
import resource
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from lazyres.core.worker import end_thread, logger
from lazyres.fields.rpc import codec
from lazyres.fields.rpc.admission import Admission
from lazyres.fields.rpc.channel import FOREVER, Channel, format_address, parse_address
from lazyres.fields.rpc.client import MAX_MESSAGE_BYTES
from lazyres.fields.rpc.errors import ProtocolError, describe
from lazyres.fields.rpc.handshake import WrongKey, greet_client, resolve_key

# Four workers under `Concurrent`. More would wait for the disk or the GIL anyway.
DEFAULT_MAX_CALLS = 128
# Requests are mostly indices. This leaves room for a batch of images.
DEFAULT_MAX_REQUEST_BYTES = 2**28
# A handshake must be over in this time, and a request may fall this far behind `_SLOWEST_RATE`.
PATIENCE_SECONDS = 5.0
_SLOWEST_RATE = 4096  # bytes a second
# How long `close` waits for calls in progress. A thread that is stuck cannot be made to end.
_CLOSE_SECONDS = 2.0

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

    The key is `authkey` or `LAZYRES_AUTHKEY`. Port 0 picks a free one; see `Server.address`.
    `max_connections` defaults to half the limit on open files, and to 2,048 at most.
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


def _default_max_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2048 if files == resource.RLIM_INFINITY else min(2048, files // 2)


class Server:
    """A running server. Closing it, or leaving its `with` block, leaves the object open."""

    def __init__(
        self,
        obj: object,
        listener: socket.socket,
        key: bytes,
        max_calls: int = DEFAULT_MAX_CALLS,
        max_connections: int | None = None,
        max_request_bytes: int = DEFAULT_MAX_REQUEST_BYTES,
    ) -> None:
        #: "host:port", with the port that was picked.
        self.address = format_address(listener.getsockname())
        self._object, self._listener, self._key = obj, listener, key
        self._max_request_bytes = min(max_request_bytes, MAX_MESSAGE_BYTES)
        max_connections = max_connections or _default_max_connections()
        self._admission = Admission(max_connections)
        # A semaphore, at a tenth of the cost of threading's. No more can run than are connected.
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(min(max_calls, max_connections)):
            self._permits.put(None)
        self._closed = threading.Event()
        self._threads: set[threading.Thread] = set()
        self._pid = os.getpid()
        _running.add(self)
        self._start(self._accept)

    def serve_forever(self) -> None:
        """Block until the server is closed. Ctrl-C raises `KeyboardInterrupt` as usual."""
        if self._pid != os.getpid():
            raise RuntimeError("A server does not survive a fork. Call serve() in this process.")
        # In steps: a signal that lands on another thread does not wake this one.
        while not self._closed.wait(0.2):
            pass

    def close(self) -> None:
        """Stop listening and hang up. Clients try again, so a restart loses nothing."""
        if self._pid != os.getpid():
            return
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._admission.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads.copy() - {threading.current_thread()}:
            with contextlib.suppress(RuntimeError):  # about to start, and then to end at once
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
                self._start(self._attend, channel, format_address(peer))
            except (OSError, RuntimeError) as error:  # closed, or out of descriptors or threads
                if channel is not None:
                    self._admission.leave(channel)
                if not self._closed.wait(0.05):
                    logger.info("%s could not take a connection: %s", self.address, error)

    def _attend(self, channel: Channel, peer: str) -> None:
        try:
            channel.set_deadline(time.monotonic() + PATIENCE_SECONDS)
            greet_client(channel, self._key, self._max_request_bytes, self._admission.admit)
            while self._await_request(channel):
                self._answer(channel)
                self._admission.mark(channel, busy=False)
        except (OSError, ProtocolError, WrongKey) as error:
            logger.info("%s dropped %s: %s", self.address, peer, error)
        finally:
            self._admission.leave(channel)

    def _await_request(self, channel: Channel) -> bool:
        channel.set_deadline(time.monotonic() + FOREVER)
        return bool(channel.reader.peek(1)) and self._admission.mark(channel, busy=True)

    def _answer(self, channel: Channel) -> None:
        channel.set_pace(_SLOWEST_RATE, PATIENCE_SECONDS)
        try:
            name, args, kwargs, timeout = _parse_request(
                codec.decode(channel.reader, self._max_request_bytes)
            )
        except ProtocolError as error:
            # Told why, or the client would take it for a restart and send the same again.
            channel.send(*_refusal(ValueError(f"The server was sent {error}.")).parts)
            raise
        # Past the caller's own timeout, nobody wants the call to start or its answer to be sent.
        channel.set_deadline(time.monotonic() + timeout)
        try:
            self._permits.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError("its call was not among the max_calls in time") from None
        try:
            if self._closed.is_set():
                return
            result = _method(self._object, name)(*args, **kwargs)
            reply = codec.encode((True, result), MAX_MESSAGE_BYTES)
        except BaseException as error:  # SystemExit too, or the client would repeat the call
            reply = _refusal(error)
        finally:
            self._permits.put(None)
        channel.send(*reply.parts)

    def _disown(self) -> None:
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


def _refusal(error: BaseException) -> codec.Message:
    return codec.encode((False, describe(error)), MAX_MESSAGE_BYTES)


def _after_fork() -> None:
    for server in list(_running):
        server._disown()
    _running.clear()


os.register_at_fork(after_in_child=_after_fork)
