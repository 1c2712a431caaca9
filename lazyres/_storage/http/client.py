"""GETs of any URL, with its redirects, logins, proxies and trusted certificates."""

from __future__ import annotations

import base64
import contextlib
import functools
import math
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from lazyres._fields.factory import shared
from lazyres._os import require
from lazyres._os.gevent import mend_ssl_imports
from lazyres._storage.http.connection import (
    ERROR_BODY_BYTES,
    LibraryResponse,
    NetworkError,
    Response,
    encode_get,
)
from lazyres._storage.http.idle import MAX_CONNECTIONS
from lazyres._storage.http.pool import ConnectionPool, Origin, PoolsByOrigin
from lazyres._storage.retry import TRANSIENT_STATUSES
from lazyres._storage.urls import is_web, without_secrets

if TYPE_CHECKING:
    from urllib3 import PoolManager

_DEFAULT_HEADERS = {"user-agent": "lazyres", "accept": "*/*", "accept-encoding": "identity"}
# What keeps its meaning in a path or a query, and so is not percent-encoded.
_UNQUOTED = "%/?:@!$&'()*+,;=[]"
_SERVER_AND_PATH = re.compile(r"([^/]*//[^/?#]*)/?([^#]*)")
_CONNECT_SECONDS = 10
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
# How long a redirect holds, if the server does not say.
_REDIRECT_SECONDS = 300
# A store may have millions of keys, each with a redirect of its own.
_MAX_KEPT_REDIRECTS = 4096
# For each server, as many as RFC 6265 asks a browser to keep. The oldest is dropped first.
_MAX_COOKIES = 50


@contextlib.contextmanager
def open_client(headers: Mapping[str, str]) -> Iterator[WebClient]:
    """Yield a client that sends these headers, on connections that a worker's clients share."""
    proxies = urllib.request.getproxies()
    has_proxies = any(scheme != "no" for scheme in proxies)  # "no" stands for NO_PROXY
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or None  # OpenSSL reads SSL_CERT_FILE by itself
    make_tls = functools.cache(ssl.create_default_context)  # one context serves all servers
    make_pool = functools.partial(_make_pool, has_proxies, bundle, make_tls)
    key = (WebClient, frozenset(proxies.items()), bundle)
    with shared(key, lambda: PoolsByOrigin(make_pool)) as pools:
        yield WebClient(pools, dict(headers))


class _Redirect(NamedTuple):
    target: str
    #: A time of `time.monotonic`.
    expiry: float


class WebClient:
    """Sends GETs. It keeps where URLs redirect to, since servers ration redirects. Thread-safe."""

    def __init__(
        self, pools: PoolsByOrigin[ConnectionPool | PoolManager], headers: Mapping[str, str]
    ) -> None:
        self._pools = pools
        self._user_headers = {name.lower(): value for name, value in headers.items()}
        self._redirects: dict[str, _Redirect] = {}
        #: By name, the cookies that each server has set with a redirect, as a login often does.
        self._cookies: dict[Origin, dict[str, str]] = {}
        #: Whether a redirect may be signed for the one range that was asked for, as the Hub's are.
        self.signs_ranges = False

    def get(
        self,
        url: str,
        headers: Mapping[str, str],
        timeout: float | None,
        checks_version: bool,
        hedge: bool,
    ) -> Response:
        """Return the response at the end of any redirects.

        If the caller `checks_version`, an outdated redirect cannot give it wrong bytes. So an
        expired one is then used until it fails, as a signed URL does in the end.
        """
        kept = self._redirects.get(url)
        if kept is not None and (checks_version or time.monotonic() < kept.expiry):
            response = self.get_at_target(url, kept.target, headers, timeout, hedge)
            if response is not None:
                return response
        return self.follow_redirects(url, headers, timeout, hedge)

    def get_at_target(
        self, url: str, target: str, headers: Mapping[str, str], timeout: float | None, hedge: bool
    ) -> Response | None:
        """Go straight to where `url` has redirected before. Return None if that is refused."""
        with contextlib.suppress(NetworkError):
            response = self.send(url, target, headers, timeout, hedge)
            if response.status < 300 or response.status in (304, 416):
                return response
            if response.status in TRANSIENT_STATUSES:
                self._redirects.pop(url, None)  # the next attempt asks for a new target
                return response
            if response.status == 403 and "Range" in headers:
                self.signs_ranges = True
            response.close()
        self._redirects.pop(url, None)
        return None

    def follow_redirects(
        self, url: str, headers: Mapping[str, str], timeout: float | None, hedge: bool
    ) -> Response:
        """Ask for `url` itself, and keep where it redirects to."""
        self._redirects.pop(url, None)
        target = url
        lifetime = math.inf
        for _ in range(_MAX_REDIRECTS + 1):
            may_redirect = target == url or "?" not in target  # a signed URL has a query
            if self.signs_ranges and may_redirect and "Range" in headers:
                response = self._send_hiding_range(url, target, headers, timeout)
            else:
                response = self.send(url, target, headers, timeout, hedge)
            if response.status not in _REDIRECT_STATUSES or "location" not in response.headers:
                if target != url:
                    self._keep_redirect(url, target, lifetime)
                return response
            response.read_start(ERROR_BODY_BYTES)
            lifetime = min(lifetime, _lifetime(response))
            self._keep_cookies(_parse(target).origin, response)
            target = _next_target(target, response)
            if not is_web(target):
                break
        raise OSError(f"{without_secrets(url)} redirects in a circle, or away from the web.")

    def kept_target(self, url: str) -> str:
        """Return where `url` has last redirected to, or ""."""
        kept = self._redirects.get(url)
        return kept.target if kept else ""

    def _keep_redirect(self, url: str, target: str, lifetime: float) -> None:
        if len(self._redirects) >= _MAX_KEPT_REDIRECTS:
            self._redirects.clear()
        self._redirects[url] = _Redirect(target, time.monotonic() + lifetime)

    def _send_hiding_range(
        self, url: str, target: str, headers: Mapping[str, str], timeout: float | None
    ) -> Response:
        """Ask for a redirect that is good for every range. If none comes, ask for the range."""
        others = {name: value for name, value in headers.items() if name != "Range"}
        response = self.send(url, target, others, timeout, hedge=False)
        if response.status != 200:
            return response
        response.close()
        self.signs_ranges = False
        return self.send(url, target, headers, timeout, hedge=False)

    def _keep_cookies(self, origin: Origin, response: Response) -> None:
        for name, value in response.fields:
            if name.lower() == "set-cookie":
                cookies = self._cookies.setdefault(origin, {})
                cookies[value.partition("=")[0]] = value.partition(";")[0]
                if len(cookies) > _MAX_COOKIES:
                    cookies.pop(next(iter(cookies)), None)

    def send(
        self, url: str, target: str, headers: Mapping[str, str], timeout: float | None, hedge: bool
    ) -> Response:
        """Send one GET to `target`, which is the user's `url` or where that has redirected to."""
        origin, path, login = _parse(target)
        # Any of the user's headers may hold a token, so only the server that they named gets them.
        is_named_server = True
        if target != url:
            named = _parse(url)
            is_named_server = named.origin.is_same_server(origin)
            if is_named_server:
                login = named.login
        sent = {"host": origin.host, **_DEFAULT_HEADERS}
        if login:
            sent["authorization"] = login
        if is_named_server:
            sent.update(self._user_headers)
        if origin in self._cookies:
            cookies = [sent.get("cookie", ""), *self._cookies[origin].values()]
            sent["cookie"] = "; ".join(filter(None, cookies))
        sent.update(headers)
        # This refuses a bad header also for a proxy, where urllib3's error would show the value.
        request = encode_get(path, sent)
        pool = self._pools.get(origin)
        if isinstance(pool, ConnectionPool):
            return pool.send(request, timeout, hedge)
        return _send_by_proxy(pool, origin.url + path, sent, timeout)


class _ParsedUrl(NamedTuple):
    origin: Origin
    #: With the query, and quoted for the request line.
    path: str
    #: The `Authorization` header for a user and password in the URL, or "".
    login: str


def _parse(url: str) -> _ParsedUrl:
    """Every request has another path, and `urlsplit` is slow. So it only gets the server's part."""
    if not url.isprintable():  # as with the line break of a URL that was read from a file
        url = urlsplit(url).geturl()
    parts = _SERVER_AND_PATH.match(url)
    if parts is None:
        raise ValueError(f"{without_secrets(url)} names no server.")
    origin, login = _parse_server(parts[1])
    return _ParsedUrl(origin, quote(f"/{parts[2]}", _UNQUOTED), login)


@functools.lru_cache(maxsize=128)
def _parse_server(url: str) -> tuple[Origin, str]:
    parts = urlsplit(url)
    login = ""
    if parts.username:
        secret = unquote(f"{parts.username}:{parts.password or ''}").encode()
        login = f"Basic {base64.b64encode(secret).decode()}"
    return Origin.of(parts), login


def _next_target(target: str, redirect: Response) -> str:
    """Return the URL that a redirect leads to, or "" if it is malformed."""
    # The header was decoded as Latin-1, so this quotes the bytes that the server sent.
    location = quote(redirect.headers["location"], f"{_UNQUOTED}#", "latin-1")
    try:
        following = urljoin(target, location)
        _parse(following)
    except ValueError:
        return ""
    return following


def _lifetime(redirect: Response) -> float:
    """Return the seconds for which a redirect may be used again."""
    cache_control = redirect.headers.get("cache-control", "")
    stated = re.search(r"no-store|no-cache|max-age=(\d{1,18})", cache_control)
    if stated:
        return int(stated[1] or 0)
    # A temporary redirect to a URL without a signature may lead to a notice of maintenance.
    is_lasting = redirect.status in (301, 308) or "?" in redirect.headers["location"]
    return _REDIRECT_SECONDS if is_lasting else 0


def _make_pool(
    has_proxies: bool, bundle: str | None, make_tls: Callable[..., ssl.SSLContext], origin: Origin
) -> ConnectionPool | PoolManager:
    """Return a `ConnectionPool`, or urllib3's manager for the proxy that requests would choose."""
    ca_folder = bundle if bundle and os.path.isdir(bundle) else None
    ca_file = None if ca_folder else bundle
    if has_proxies:
        requests = require("requests", "http")
        proxies = requests.utils.get_environ_proxies(origin.url)
        proxy = requests.utils.select_proxy(origin.url, proxies)
        if proxy:
            if "://" not in proxy:
                proxy = f"http://{proxy}"
            mend_ssl_imports()
            adapter = requests.adapters.HTTPAdapter(pool_maxsize=MAX_CONNECTIONS)
            manager: PoolManager = adapter.proxy_manager_for(
                proxy, ca_certs=ca_file, ca_cert_dir=ca_folder
            )
            return manager
    tls = make_tls(cafile=ca_file, capath=ca_folder) if origin.secure else None
    return ConnectionPool(origin, tls, _CONNECT_SECONDS)


def _send_by_proxy(
    manager: PoolManager, url: str, headers: Mapping[str, str], timeout: float | None
) -> Response:
    try:
        body = manager.request(
            "GET",
            url,
            headers=headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
    except require("urllib3", "http").exceptions.HTTPError as error:
        raise NetworkError(error) from None
    fields = body.headers.items()
    return LibraryResponse(body.status, fields, body, timeout, lambda _: body.release_conn())
