"""The tuned path: the first attempt of an ordinary GET, without boto3's cost for each call."""

from __future__ import annotations

import contextlib
import functools
import ssl
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from botocore.httpsession import get_cert_path

from lazyres.fields.s3.connections import Answer, Connections, UnusualAnswer
from lazyres.fields.s3.route import Route

# A server that boto3 understands and this path does not would get every request twice.
_MISUNDERSTANDINGS = 3

_seen: ContextVar[tuple[list[Any], bool] | None] = ContextVar("lazyres_s3_seen", default=None)


class _Rehearsed(Exception):
    """Stops a request that was made only to be looked at."""


def _observe(request: Any, **_: Any) -> None:
    if seen := _seen.get():
        requests, rehearsal = seen
        requests.append(request)
        if rehearsal:
            raise _Rehearsed


class TunedPath:
    """Sends GETs for one bucket along the route that boto3 last took."""

    def __init__(self, client: Any, parameters: dict[str, str]) -> None:
        client.meta.events.register_last("before-send.s3.GetObject", _observe, "lazyres-observe")
        self._client, self._parameters = client, parameters
        self._lock = threading.RLock()
        self._way: tuple[Route, Connections] | None = None
        self._rehearsed = False
        self._misunderstandings = 0

    def find_route(self) -> Route | None:
        """The route in use. The first is that of a request which boto3 prepares and never sends."""
        if not self._rehearsed:
            with self._lock:
                if not self._rehearsed:
                    with self.following("key", rehearsal=True), contextlib.suppress(_Rehearsed):
                        self._client.get_object(Key="key", **self._parameters)
                    self._rehearsed = True
        return self.route

    def get(self, key: str, span: str | None, etag: str | None) -> Answer | None:
        """One attempt. None means that boto3 must do it; an `OSError` is the network's."""
        if (way := self._way) is None or self._misunderstandings >= _MISUNDERSTANDINGS:
            return None
        route, connections = way
        credentials = None
        if route.region is not None:  # botocore refreshes them before they expire
            credentials = self._client._get_credentials().get_frozen_credentials()
        try:
            request = route.request(key, span, etag, credentials, _timestamp(int(time.time())))
            answer = connections.exchange(request)
        except (UnusualAnswer, ValueError):
            return Answer(0, None, None, b"")
        if 200 <= answer.status < 300:
            self._misunderstandings = 0
        return answer

    def misunderstood(self, route: Route | None) -> None:
        """boto3 has succeeded where this path was refused. On the same route, that counts."""
        if route == self.route:
            self._misunderstandings += 1

    @property
    def route(self) -> Route | None:
        way = self._way
        return way and way[0]

    @contextlib.contextmanager
    def following(self, key: str, rehearsal: bool = False) -> Iterator[None]:
        """Take the route of the last request that boto3 sends in the block: after a redirect."""
        requests: list[Any] = []
        token = _seen.set((requests, rehearsal))
        try:
            yield
        finally:
            _seen.reset(token)
            if requests:
                self._take(Route.of(requests[-1], key), requests[-1].url)

    def close(self) -> None:
        if self._way is not None:
            self._way[1].close()

    def _take(self, route: Route | None, url: str) -> None:
        with self._lock:
            if route != self.route:
                self.close()
                connections = route and self._connect(route, url)
                self._way = (route, connections) if route and connections else None

    def _connect(self, route: Route, url: str) -> Connections | None:
        config = self._client.meta.config
        try:  # what botocore has resolved from arguments, environment and profile
            http = self._client._endpoint.http_session
            proxy, verify = http._proxy_config.proxy_url_for(url), http._verify
        except AttributeError:
            return None
        if proxy or config.client_cert:
            return None
        try:
            tls = _tls_context(verify) if route.secure else None
        except OSError:  # a CA bundle that cannot be read: boto3 will say so
            return None
        return Connections(route.address, tls, config.connect_timeout, config.read_timeout)


def _tls_context(verify: Any) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_verify_locations(get_cert_path(verify))
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@functools.lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
