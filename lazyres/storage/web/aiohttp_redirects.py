"""Keeping the user's headers from other servers where fsspec, and so aiohttp, reads a web server.

aiohttp follows redirects by itself. It sends the target every header that it does not know to be
a secret, and a session's `auth` and `cookies` too.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from lazyres.storage.urls import is_web
from lazyres.storage.web.connections import Origin
from lazyres.system.extras import require

_PRIVATE_OPTIONS = {"headers", "auth", "cookies"}


def guard_redirects(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for fsspec, wherever among them it looks for those of the web server."""
    guarded = dict(options)
    address = url.rpartition("::")[2]
    if is_web(address):
        protocol = urlsplit(address).scheme
        own = guarded.pop(protocol, {})
        if address == url:
            return _guard(address, {**own, **guarded})
        guarded[protocol] = _guard(address, own)
    archive = guarded.get("fo")
    if isinstance(archive, str) and guarded.get("target_options"):
        guarded["target_options"] = guard_redirects(archive, guarded["target_options"])
    return guarded


def _guard(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    session_options = options.get("client_kwargs") or {}
    if _PRIVATE_OPTIONS.isdisjoint([*options, *session_options]):
        return dict(options)
    named = Origin.of(urlsplit(url))
    header_names: set[str] = set()
    cookie_names: set[str] = set()
    for given in (options, session_options):
        header_names.update(dict(given.get("headers") or {}))
        cookie_names.update(dict(given.get("cookies") or {}))
    logins = [options.get("auth"), session_options.get("auth")]
    base: Any = session_options.get("request_class", require("aiohttp", "http").ClientRequest)

    def make_request(method: str, target: Any, **arguments: Any) -> Any:
        if not named.is_same_server(Origin.of(urlsplit(str(target)))):
            headers = arguments["headers"].copy()  # a later redirect may lead back
            for name in header_names:
                headers.popall(name, None)
            arguments["headers"] = headers
            cookies = arguments["cookies"].items()
            arguments["cookies"] = {name: c for name, c in cookies if name not in cookie_names}
            if arguments.get("auth") in logins:
                arguments["auth"] = None
        return base(method, target, **arguments)

    return {**options, "client_kwargs": {**session_options, "request_class": make_request}}
