"""botocore's private names. Its stubs do not know them, so their holders are typed `Any`."""

from __future__ import annotations

import copy
import datetime
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from botocore.credentials import Credentials
    from botocore.hooks import HierarchicalEmitter
    from botocore.httpsession import URLLib3Session
    from botocore.loaders import Loader
    from botocore.session import Session


def call(client: Any, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Call an operation as botocore would, without the function of `intercept_calls`."""
    result: dict[str, Any] = type(client)._make_api_call(client, operation, parameters)
    return result


def intercept_calls(client: Any, function: Callable[[str, dict[str, Any]], object]) -> None:
    """Have every operation of this client, paginated ones too, call `function` instead."""
    client._make_api_call = function


def remove_retries(client: Any) -> None:
    client.meta.events.unregister("needs-retry.s3", unique_id="retry-config-s3")


def http_session(client: Any) -> URLLib3Session:
    session: URLLib3Session = client._endpoint.http_session
    return session


def set_http_session(client: Any, session: object) -> None:
    client._endpoint.http_session = session


def proxy_for(http_session: Any, url: str) -> str | None:
    """Return the proxy that the session would use, by its arguments or by the environment."""
    proxy: str | None = http_session._proxy_config.proxy_url_for(url)
    return proxy


def pool_classes(http_session: Any) -> dict[str, Any]:
    """Return the classes of the session's pools by scheme. Its managers share this very dict."""
    classes: dict[str, Any] = http_session._pool_classes_by_scheme
    return classes


def ca_bundle(http_session: Any) -> str | None:
    """Return the path of the certificates that the session trusts, or None if it checks none."""
    from botocore.httpsession import get_cert_path

    return str(get_cert_path(http_session._verify)) if http_session._verify else None


def set_read_timeout(request: object, seconds: float | None) -> None:
    """Set the timeout of one prepared request. Older versions of botocore ignore it."""
    getattr(request, "context", {})["read_timeout"] = seconds


def signing_credentials(client: Any) -> Credentials:
    credentials: Credentials = client._get_credentials()
    return credentials


def expiry(credentials: Credentials) -> datetime.datetime | None:
    """Return when the keys that were last fetched run out, or None if they are lasting."""
    return getattr(credentials, "_expiry_time", None)


def given_options(config: Any) -> dict[str, Any]:
    """Return the arguments of a `Config`, without its defaults."""
    return dict(config._user_provided_options)


def raw_stream(body: object) -> object:
    """Return what a `StreamingBody` reads from, or None for a mock's substitute for one."""
    return getattr(body, "_raw_stream", None)


def set_raw_stream(body: Any, stream: object) -> None:
    body._raw_stream = stream


def set_timestamp_parser(session: Session, parse: Callable[[Any], datetime.datetime]) -> None:
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=parse)


def new_session(profile: str | None) -> Session:
    """Return a session that reuses the parsed service models and the table of built-in handlers.

    Making those is most of a client's build time. Both are safe to inherit by fork.
    """
    from botocore.handlers import BUILTIN_HANDLERS
    from botocore.session import Session

    events = copy.copy(_builtin_events(len(BUILTIN_HANDLERS)))
    session = Session(event_hooks=events, include_builtin_handlers=False, profile=profile)
    loader = _loader(session.get_config_variable("data_path"))
    # Each boto3 session appends the same path, and the shared list would grow without end.
    loader.search_paths[:] = dict.fromkeys(loader.search_paths)
    session.register_component("data_loader", loader)
    return session


def load_s3_models() -> None:
    """Parse the files that a client of a later `new_session` needs."""
    loader = new_session(None).get_component("data_loader")
    # The loader keeps each result by the call's arguments, so these are spelt as in botocore.
    loader.load_data_with_path("endpoints")
    loader.load_data("partitions")
    for kind in ("service-2", "endpoint-rule-set-1"):
        loader.load_service_model("s3", kind, api_version=None)


@functools.cache
def _builtin_events(handler_count: int) -> HierarchicalEmitter:
    """`handler_count` is only the cache's key: moto, for one, adds a built-in handler later."""
    from botocore.hooks import HierarchicalEmitter
    from botocore.session import Session

    events = HierarchicalEmitter()
    Session(event_hooks=events)  # which registers the built-in handlers
    return events


@functools.cache
def _loader(search_path: str | None) -> Loader:
    from botocore.loaders import create_loader

    return create_loader(search_path)
