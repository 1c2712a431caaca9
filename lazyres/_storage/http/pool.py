"""Which connection a GET is sent on: a kept one, a new one, and a second one if it is late.

Sending a late GET again is called hedging. Only the time to the first byte counts, so a large body
is never late. The thread that sent the request waits on both connections.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import http.client
import math
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar
from urllib.parse import SplitResult

from lazyres._runtime.sample import traffic
from lazyres._runtime.scopes import current_process
from lazyres._storage.http.connection import (
    Connection,
    KeptConnections,
    NetworkError,
    Response,
    parse_response,
)
from lazyres._storage.http.libraries import limited_pool_classes
from lazyres._storage.retry import THROTTLING_STATUSES, TRANSIENT_STATUSES

# Redirects may lead to ever new hosts, and a pool's certificates take about a megabyte.
_MAX_POOLS = 256

# A request is late after 1.5 times the 90th percentile of the recent latencies. With S3's spread of
# latencies 1.4% of requests are, and a tenth may be very slow before the percentile moves.
_LATE_PERCENTILE = 0.9
_LATE_FACTOR = 1.5
_RECENT_ANSWERS = 128
# The percentile needs a sort, so it is computed once for this many answers.
_ANSWERS_PER_UPDATE = 16
# Seconds. A busy machine causes shorter delays by itself, and a second request cures none of them.
_SHORTEST_DELAY = 0.03
# The budget, which keeps hedges under 5% of the requests, and a burst of them small.
_HEDGES_PER_REQUEST = 0.045
_MOST_SAVED_HEDGES = 8


class Origin(NamedTuple):
    """A server, as the scheme, host and port of a URL name it."""

    secure: bool
    address: tuple[str, int]
    #: The `Host` header, as botocore signs it.
    host: str

    @classmethod
    def of(cls, url: SplitResult) -> Origin:
        secure = url.scheme == "https"
        usual_port = 443 if secure else 80
        address = url.hostname or "", url.port or usual_port
        host = url.netloc.rpartition("@")[2].lower().removesuffix(f":{usual_port}")
        if not host.isascii():
            host = host.encode("idna").decode()
        return cls(secure, address, host)

    @property
    def url(self) -> str:
        scheme = "https" if self.secure else "http"
        return f"{scheme}://{self.host}"

    def is_same_server(self, target: Origin) -> bool:
        """Whether `target` is this origin, or its host after the usual move from http to https."""
        host, port = self.address
        if port == 80 and not self.secure and target.secure:
            return target.address == (host, 443)
        return target == self


class ConnectionPool:
    """Sends GETs to one server, and keeps their connections for later ones. Thread-safe."""

    def __init__(
        self, origin: Origin, tls: ssl.SSLContext | None, connect_timeout: float | None
    ) -> None:
        self._address = origin.address
        self._tls = tls
        self._connect_timeout = connect_timeout
        self._kept = KeptConnections()
        self._hedging = Hedging(self._kept)

    def send(self, request: bytes, timeout: float | None, hedge: bool = False) -> Response:
        """Return the response to a GET as soon as its head has arrived, or raise `NetworkError`."""
        if hedge:
            self._hedging.requests += 1
        connection = self._kept.take()
        if connection is not None:
            try:
                return self._exchange(connection, request, timeout, hedge)
            except NetworkError as error:
                # A server may have closed the connection while it was idle. That is no failure of
                # this request, which goes on to a new connection.
                if error.timed_out or connection.last_count:
                    raise
        try:
            connection = self._connect(self._address, self._connect_timeout)
        except OSError as error:
            raise NetworkError(error, connecting=True) from error
        return self._exchange(connection, request, timeout, hedge)

    def clear(self) -> None:
        """Close the idle connections."""
        self._kept.clear()

    def _exchange(
        self, connection: Connection, request: bytes, timeout: float | None, hedge: bool
    ) -> Response:
        # The socket's timeout tells when the request is late, so a timely one costs no extra call.
        delay = self._hedging.delay
        may_be_late = hedge and (timeout is None or delay < timeout)
        first_wait = delay if may_be_late else timeout
        try:
            connection.send(request, timeout, first_wait)
            started = time.monotonic()
            if not connection.receive_first(first_wait):
                if not may_be_late:
                    raise TimeoutError("timed out")
                send_again = functools.partial(self._send_again, connection, request, timeout)
                connection = self._hedging.first_to_answer(connection, started, timeout, send_again)
            latency = time.monotonic() - started
            response = parse_response(connection)
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, TimeoutError):
                self._kept.clear()
            if isinstance(error, OSError | http.client.HTTPException):
                raise NetworkError(error) from error
            raise
        if hedge:
            self._hedging.record(latency, response.status)
        return response

    def _send_again(
        self, first: Connection, request: bytes, timeout: float | None, connect_timeout: float
    ) -> Connection:
        connection = self._kept.take()
        if connection is None:
            # Looking the host up has no timeout, and would keep the first answer waiting.
            address = first.socket.getpeername()[:2]
            connection = self._connect(address, connect_timeout)
        try:
            connection.send(request, timeout, connect_timeout)
        except BaseException:
            connection.socket.close()
            raise
        return connection

    def _connect(self, address: tuple[str, int], timeout: float | None) -> Connection:
        self._kept.of_process.update_bound()
        sock = socket.create_connection(address, timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is not None:
                sock = self._tls.wrap_socket(sock, server_hostname=self._address[0])
            return Connection(sock, self._kept)
        except BaseException:
            sock.close()
            raise


class Hedging:
    """Knows when a GET to one server is late, and whether it may be sent again. Thread-safe."""

    def __init__(self, kept: KeptConnections) -> None:
        self._kept = kept
        #: The seconds after which a request is late.
        self.delay = _SHORTEST_DELAY
        #: How many requests have added to the budget.
        self.requests = 0
        self._answers = 0
        self._latencies: collections.deque[float] = collections.deque(maxlen=_RECENT_ANSWERS)
        self._spent = 0.0
        self._lock = threading.Lock()

    def record(self, latency: float, status: int) -> None:
        if status in THROTTLING_STATUSES:
            self._spend()  # a server that asks for fewer requests gets fewer hedges
            return
        self._latencies.append(latency)
        self._answers += 1
        if self._answers % _ANSWERS_PER_UPDATE == 0:
            self._update_delay()

    def first_to_answer(
        self,
        first: Connection,
        started: float,
        timeout: float | None,
        send_again: Callable[[float], Connection],
    ) -> Connection:
        """Go on waiting for a late request, and hedge it. Return the connection that answered.

        `send_again` is given the seconds that it may take to connect.
        """
        connections = [first]
        wait = 0.0
        last_hedged = 0.0
        try:
            while True:
                winner = self._wait_for_answer(connections, wait)
                if winner is not None:
                    connections.remove(winner)
                    if connections and winner.has_small_response():  # as the loser will have
                        self._kept.add_unanswered(connections.pop())
                    return winner
                waited = time.monotonic() - started
                left = (timeout or math.inf) - waited
                if left <= 0:
                    raise TimeoutError("timed out")
                due = max(self.delay, 2 * last_hedged)  # a hedge that failed doubles the wait
                knows_latency = self._answers >= _ANSWERS_PER_UPDATE
                if waited < due:
                    wait = min(due - waited, left)
                elif knows_latency and len(connections) == 1 and self._spend():
                    last_hedged = waited
                    wait = 0.0
                    with contextlib.suppress(OSError):
                        connections.append(send_again(min(waited, left)))
                        counts = traffic.get()
                        counts.hedges += 1
                        counts.requests += 1
                else:
                    # A new worker sends its first batch before any latency is known. So a request
                    # that cannot be hedged yet looks again, after a quarter of its time so far.
                    wait = min(waited / 4, left)
        finally:
            for connection in connections:
                connection.socket.close()

    def _wait_for_answer(self, connections: list[Connection], seconds: float) -> Connection | None:
        """Return a connection that answers in time. If one of two fails, remove it."""
        if len(connections) == 1:
            (only,) = connections
            return only if only.receive_first(seconds) else None
        with selectors.DefaultSelector() as selector:
            for connection in connections:
                selector.register(connection.socket, selectors.EVENT_READ)
            selector.select(seconds)
        for connection in connections:
            with contextlib.suppress(OSError):
                # Even a readable socket may have no answer: TLS sends messages of its own.
                if not connection.receive_first(0):
                    continue
                status = _peek_status(connection)
                if status not in TRANSIENT_STATUSES:
                    return connection
                if status in THROTTLING_STATUSES:
                    traffic.get().throttles += 1
                    self._spend()
            connections.remove(connection)
            connection.socket.close()
            break
        return None

    def _update_delay(self) -> None:
        recent = sorted(self._latencies)
        percentile = recent[int(_LATE_PERCENTILE * len(recent))]
        delay = max(_LATE_FACTOR * percentile, _SHORTEST_DELAY)
        # A new delay costs system calls on every socket, so a small change is ignored.
        if not 0.8 < delay / self.delay < 1.2:
            self.delay = delay

    def _spend(self) -> bool:
        """Take one hedge from the budget. Return whether the budget had one."""
        with self._lock:
            earned = _HEDGES_PER_REQUEST * self.requests
            spent = max(self._spent, earned - _MOST_SAVED_HEDGES) + 1
            if spent > earned:
                return False
            self._spent = spent
            return True


def _peek_status(connection: Connection) -> int:
    """Return the status of the response that has begun, or 0 if too little of it has come."""
    received = connection.buffer[: connection.last_count]
    digits = bytes(received[9:12])  # after "HTTP/1.1 "
    return int(digits) if digits.isdigit() else 0


class _Clearable(Protocol):
    def clear(self) -> None: ...


PoolT = TypeVar("PoolT", bound=_Clearable | None)


class PoolsByOrigin(Generic[PoolT]):
    """Has a pool for each server, which `make` builds at its first use. Thread-safe.

    A forked child gets new pools, and calls `on_fork` first.
    """

    def __init__(
        self, make: Callable[[Origin], PoolT], on_fork: Callable[[], object] | None = None
    ) -> None:
        self._make = make
        self._on_fork = on_fork
        self._pools: dict[Origin, PoolT] = {}
        self._lock = threading.Lock()
        self._process = current_process()

    def get(self, origin: Origin) -> PoolT:
        # A store that was kept outside its field reaches a forked worker with open connections.
        # Two processes on one connection would get each other's responses.
        if self._process is not current_process():
            self._forget_parents_pools()
        try:
            return self._pools[origin]
        except KeyError:
            pass
        with self._lock:  # or each sample of the first batch would load the CA bundle
            if origin not in self._pools:
                self._add(origin)
            return self._pools[origin]

    def close(self) -> None:
        for pool in list(self._pools.values()):
            if pool is not None:
                pool.clear()

    def _add(self, origin: Origin) -> None:
        pool = self._make(origin)
        if pool is not None and hasattr(pool, "pool_classes_by_scheme"):  # one of urllib3's
            pool.pool_classes_by_scheme = limited_pool_classes(pool.pool_classes_by_scheme)
        if len(self._pools) >= _MAX_POOLS:
            oldest = self._pools.pop(next(iter(self._pools)))
            if oldest is not None:
                oldest.clear()
        self._pools[origin] = pool

    def _forget_parents_pools(self) -> None:
        process = current_process()
        with process.lock:
            if self._process is process:
                return
            if self._on_fork is not None:
                self._on_fork()
            self._pools = {}
            self._lock = threading.Lock()
            self._process = process
