"""Stands between a boto3 client and urllib3, and sends the first attempt of a `get_object` itself.

That saves a quarter of the call. Retries go through urllib3, so errors keep botocore's classes.
"""

from __future__ import annotations

import contextlib
import ssl
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse
from botocore.exceptions import ConnectionClosedError, ReadTimeoutError
from botocore.httpsession import get_cert_path

from lazyres.fields.s3.connections import Answer, Connections, UnusualAnswer, encode_get
from lazyres.fields.s3.retries import budget
from lazyres.fields.s3.route import Origin

_watcher: ContextVar[tuple[list[Any], bool] | None] = ContextVar("lazyres_s3_watcher", default=None)


class Rehearsed(Exception):
    """Stops a request that was made only to be looked at."""


@contextlib.contextmanager
def watching(rehearsal: bool = False) -> Iterator[list[Any]]:
    """Collect the GETs of objects that leave boto3 in the block. A mock's never get this far."""
    requests: list[Any] = []
    token = _watcher.set((requests, rehearsal))
    try:
        yield requests
    finally:
        _watcher.reset(token)


class Sender:
    def __init__(self, session: Any, config: Any) -> None:
        self._session, self._config = session, config
        self._pools: dict[Origin, Connections | None] = {}
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def connections(self, origin: Origin) -> Connections | None:
        """None where only urllib3 will do."""
        if origin not in self._pools:
            with self._lock:  # or each sample of the first batch would load the CA bundle
                if origin not in self._pools:
                    self._pools[origin] = self._connect(origin)
        return self._pools[origin]

    def send(self, request: Any) -> Any:
        if request.method == "GET" and request.stream_output:
            if watcher := _watcher.get():
                watcher[0].append(request)
                if watcher[1]:
                    raise Rehearsed
            attempts = budget.get()
            if attempts and attempts.is_first_of_several and (response := self._get(request)):
                return response
        return self._session.send(request)

    def close(self) -> None:
        for pool in filter(None, list(self._pools.values())):
            pool.close()
        self._session.close()

    def _get(self, request: Any) -> AWSResponse | None:
        url = urlsplit(request.url)
        origin = Origin.of(url)
        if (pool := self.connections(origin)) is None or "host" in request.headers:
            return None
        headers = {"Host": origin.host, "Accept-Encoding": "identity"}
        try:
            for name, value in request.headers.items():
                headers[name] = value.decode() if isinstance(value, bytes) else value
            message = encode_get(f"{url.path}?{url.query}" if url.query else url.path, headers)
        except ValueError:
            return None
        try:
            answer = pool.send(message)
            raw = answer if answer.status < 300 else _ErrorBody(answer.read())
        except TimeoutError as error:
            raise ReadTimeoutError(endpoint_url=request.url, error=error) from error
        except (OSError, UnusualAnswer) as error:
            if isinstance(error, UnusualAnswer):
                self._pools[origin] = None
                pool.close()
            raise ConnectionClosedError(endpoint_url=request.url, error=error) from error
        return AWSResponse(request.url, answer.status, _headers(answer), raw)

    def _connect(self, origin: Origin) -> Connections | None:
        # The proxy and the CA bundle are what botocore made of arguments, environment and profile.
        try:
            proxy = self._session._proxy_config.proxy_url_for(origin.url)
            tls = _tls_context(self._session._verify) if origin.secure else None
        except (AttributeError, OSError):  # if the bundle cannot be read, urllib3 will say so
            return None
        if proxy or self._config.client_cert:
            return None
        timeouts = self._config.connect_timeout, self._config.read_timeout
        return Connections(origin.address, tls, *timeouts)


class _ErrorBody:
    def __init__(self, data: bytes) -> None:
        self.stream = lambda: [data]


def _headers(answer: Answer) -> Any:
    headers: dict[str, str] = {}
    for name, _, value in answer.fields:
        headers[name] = f"{headers[name]}, {value.strip()}" if name in headers else value.strip()
    return headers


def _tls_context(verify: Any) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_verify_locations(get_cert_path(verify))
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
