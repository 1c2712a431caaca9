"""GETs of any URL: redirects, logins, proxies and trusted certificates."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from lazyres._fields.factory import shared
from lazyres._os import require
from lazyres._os.gevent import mend_ssl_imports
from lazyres._storage.http.connections import (
    MAX_CONNECTIONS,
    ConnectionPool,
    Origin,
    Pools,
    encode_get,
)
from lazyres._storage.http.response import LibraryResponse, NetworkError, Response
from lazyres._storage.retry import TRANSIENT_STATUSES
from lazyres._storage.urls import is_web, without_secrets

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_CONNECT_SECONDS = 10
_TARGETS_KEPT = 4096
# How long a redirect holds, if the server does not say.
_TARGET_SECONDS = 300
_RAW = {"retries": False, "redirect": False, "preload_content": False, "decode_content": False}
_DEFAULT_HEADERS = {"user-agent": "lazyres", "accept": "*/*", "accept-encoding": "identity"}
_UNQUOTED = "%/?:@!$&'()*+,;=[]"


@contextlib.contextmanager
def open_client(headers: Any) -> Iterator[WebClient]:
    """A client that sends these headers, on the connections that all clients of a worker share."""
    proxies = urllib.request.getproxies()
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or None  # OpenSSL reads SSL_CERT_FILE by itself
    make = functools.partial(_make_pool, bool(proxies.keys() - {"no"}), bundle)
    with shared((WebClient, frozenset(proxies.items()), bundle), lambda: Pools(make)) as pools:
        yield WebClient(pools, dict(headers))


class WebClient:
    """Thread-safe. It keeps where each URL redirects to, since such requests are often rationed."""

    def __init__(self, pools: Pools, headers: Mapping[str, str]) -> None:
        self._pools = pools
        self._headers = {name.lower(): value for name, value in headers.items()}
        #: For each URL: its target, and until when that holds.
        self._targets: dict[str, tuple[str, float]] = {}
        #: What each server has set with a redirect. A login often goes that way.
        self._cookies: dict[Origin, dict[str, str]] = {}

    def get(
        self,
        url: str,
        headers: Mapping[str, str],
        timeout: float | None,
        is_checked: bool,
        hedge: bool,
    ) -> Response:
        """The final response. With `is_checked`, the caller compares its version with a known one.

        An old target can then do no harm, and serves until it fails, as a signed URL does at its
        expiry.
        """
        target, expiry = self._targets.get(url, ("", 0.0))
        if target and (is_checked or time.monotonic() < expiry):
            with contextlib.suppress(NetworkError):
                response = self._send(target, url, headers, timeout, hedge)
                if response.status < 300 or response.status == 304:
                    return response
                if response.status in TRANSIENT_STATUSES:  # the next attempt asks for another
                    self._targets.pop(url, None)
                    return response
                response.close()
        self._targets.pop(url, None)
        return self._follow(url, headers, timeout, hedge)

    def _follow(
        self, url: str, headers: Mapping[str, str], timeout: float | None, hedge: bool
    ) -> Response:
        target, seconds = url, float("inf")
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._send(target, url, headers, timeout, hedge)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                if target != url:
                    if len(self._targets) >= _TARGETS_KEPT:
                        self._targets.clear()
                    self._targets[url] = target, time.monotonic() + seconds
                return response
            response.read()
            seconds = min(seconds, _lifetime(response))
            for name, value in response.fields:
                if name.lower() == "set-cookie":
                    cookies = self._cookies.setdefault(_parse(target)[1], {})
                    cookies[value.partition("=")[0]] = value.partition(";")[0]
            # Quote the header's own bytes, which were read as Latin-1.
            location = quote(response.headers["location"], f"{_UNQUOTED}#", "latin-1")
            if not is_web(target := urljoin(target, location)):
                break
        raise OSError(f"{without_secrets(url)} redirects in a circle, or away from the web.")

    def _send(
        self, target: str, url: str, headers: Mapping[str, str], timeout: float | None, hedge: bool
    ) -> Response:
        (parts, origin), (named, named_origin) = _parse(target), _parse(url)
        merged = {"host": origin.host, **_DEFAULT_HEADERS}
        is_named = named_origin.is_same_server(origin)
        login = named if is_named else parts
        if login.username:
            secret = unquote(f"{login.username}:{login.password or ''}").encode()
            merged["authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        if is_named:  # any header may hold a token, so no other server gets one
            merged.update(self._headers)
        if cookies := self._cookies.get(origin):
            merged["cookie"] = "; ".join(filter(None, [merged.get("cookie"), *cookies.values()]))
        merged.update(headers)
        path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), _UNQUOTED)
        request = encode_get(path, merged)  # for a proxy too: urllib3's error would show a secret
        if isinstance(pool := self._pools.get(origin), ConnectionPool):
            return pool.send(request, timeout, hedge)
        try:
            body = pool.request("GET", origin.url + path, headers=merged, timeout=timeout, **_RAW)
        except require("urllib3", "http").exceptions.HTTPError as error:
            raise NetworkError(error) from None
        fields = body.headers.items()
        return LibraryResponse(body.status, fields, body, timeout, lambda _: body.release_conn())


@functools.lru_cache(maxsize=128)
def _parse(url: str) -> tuple[SplitResult, Origin]:
    parts = urlsplit(url)
    return parts, Origin.of(parts)


def _lifetime(redirect: Response) -> float:
    """Seconds. A bare 302 to a page without a signature may be a notice of maintenance."""
    if found := re.search(
        r"no-store|no-cache|max-age=(\d+)", redirect.headers.get("cache-control", "")
    ):
        return int(found[1] or 0)
    is_lasting = redirect.status in (301, 308) or "?" in redirect.headers["location"]
    return _TARGET_SECONDS if is_lasting else 0


def _make_pool(has_proxies: bool, bundle: str | None, origin: Origin) -> Any:
    """A `ConnectionPool`, or urllib3's manager for the proxy that requests would choose."""
    folder, file = (bundle, None) if bundle and os.path.isdir(bundle) else (None, bundle)
    if has_proxies:
        requests = require("requests", "http")
        utils, url = requests.utils, origin.url
        if proxy := utils.select_proxy(url, utils.get_environ_proxies(url)):
            mend_ssl_imports()
            adapter = requests.adapters.HTTPAdapter(pool_maxsize=MAX_CONNECTIONS)
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            return adapter.proxy_manager_for(proxy, ca_certs=file, ca_cert_dir=folder)
    tls = ssl.create_default_context(cafile=file, capath=folder) if origin.secure else None
    return ConnectionPool(origin, tls, _CONNECT_SECONDS)
