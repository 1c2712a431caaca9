"""botocore's private names."""

import copy
import datetime
import functools
from collections.abc import Callable
from typing import Any


def call(client: Any, operation: str, parameters: dict[str, Any]) -> Any:
    """Make a call as botocore would, past `intercept_calls`."""
    return type(client)._make_api_call(client, operation, parameters)


def intercept_calls(client: Any, function: Callable[[str, dict[str, Any]], Any]) -> None:
    """Have every operation of this client, paginated ones too, call `function` instead."""
    client._make_api_call = function


def http_session(client: Any) -> Any:
    return client._endpoint.http_session


def set_http_session(client: Any, session: Any) -> None:
    client._endpoint.http_session = session


def proxy_for(session: Any, url: str) -> str | None:
    """What an HTTP session has made of the arguments and the environment."""
    proxy: str | None = session._proxy_config.proxy_url_for(url)
    return proxy


def ca_bundle(session: Any) -> str | None:
    """The certificates that an HTTP session trusts, or None if it verifies nothing."""
    from botocore.httpsession import get_cert_path

    return str(get_cert_path(session._verify)) if session._verify else None


def set_read_timeout(request: Any, seconds: float | None) -> None:
    """For one prepared request. Older versions of botocore ignore it."""
    getattr(request, "context", {})["read_timeout"] = seconds


def signing_credentials(client: Any) -> Any:
    return client._get_credentials()


def expiry(credentials: Any) -> datetime.datetime | None:
    """When temporary credentials that have been fetched run out. None for lasting ones."""
    return getattr(credentials, "_expiry_time", None)


def given_options(config: Any) -> dict[str, Any]:
    """The arguments of a `Config`, without its defaults."""
    return dict(config._user_provided_options)


def raw_stream(body: Any) -> Any:
    """What a `StreamingBody` reads from. None for whatever a mock has put in a body's place."""
    return getattr(body, "_raw_stream", None)


def set_raw_stream(body: Any, stream: Any) -> None:
    body._raw_stream = stream


def remove_retries(client: Any) -> None:
    client.meta.events.unregister("needs-retry.s3", unique_id="retry-config-s3")


def set_timestamp_parser(session: Any, parse: Callable[[Any], datetime.datetime]) -> None:
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=parse)


def new_session(profile: str | None) -> Any:
    """A session that shares what is the same in all, which is most of a client's build time.

    That is the parsed service models and the table of handlers. Both are safe to inherit by fork.
    """
    from botocore.handlers import BUILTIN_HANDLERS  # moto, for one, adds to it
    from botocore.session import Session

    events = copy.copy(_builtin_events(len(BUILTIN_HANDLERS)))
    session = Session(event_hooks=events, include_builtin_handlers=False, profile=profile)
    loader = _loader(session.get_config_variable("data_path"))
    # Each boto3 Session appends its own.
    loader.search_paths[:] = dict.fromkeys(loader.search_paths)
    session.register_component("data_loader", loader)
    return session


@functools.cache
def _builtin_events(count: int) -> Any:
    from botocore.hooks import HierarchicalEmitter
    from botocore.session import Session

    Session(event_hooks=(events := HierarchicalEmitter()))
    return events


@functools.cache
def _loader(search_path: str | None) -> Any:
    from botocore.loaders import create_loader

    return create_loader(search_path)
