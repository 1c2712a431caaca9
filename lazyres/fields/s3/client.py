"""A boto3 client of its own session, whose calls are marked as waits and whose errors say where."""

from __future__ import annotations

import datetime
import email.utils
import functools
import os
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.loaders import Loader, create_loader
from botocore.utils import parse_timestamp
from dateutil.tz import tzutc

from lazyres.core.errors import add_note
from lazyres.core.faithful import raise_faithfully
from lazyres.core.turns import marked, waiting
from lazyres.fields.remote import follow_gevents_ssl
from lazyres.fields.retry import MAX_CONNECTIONS, TIMEOUT, Attempts, Policy
from lazyres.fields.s3.body import make_resumable
from lazyres.fields.s3.options import CLIENT_OPTIONS
from lazyres.fields.s3.retries import budget, is_bad_header, retry_policy, take_over_retries
from lazyres.fields.s3.sender import Sender


def make_client(*, profile: str | None, anonymous: bool, **kwargs: Any) -> Any:
    if unknown := sorted(set(kwargs) - CLIENT_OPTIONS):
        raise TypeError(
            f"{unknown[0]!r} is not an S3 option. They are: {', '.join(sorted(CLIENT_OPTIONS))}."
        )
    if "@" in (kwargs.get("endpoint_url") or ""):
        raise ValueError("endpoint_url must not hold a login. Give the keys as options instead.")
    follow_gevents_ssl()
    core: Any = botocore.session.Session(profile=profile)
    loader = _loader(core.get_config_variable("data_path"))
    core.register_component("data_loader", loader)
    core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_timestamp)
    core.register("creating-client-class.s3", _add_calls)
    session = boto3.Session(botocore_session=core)
    loader.search_paths[:] = dict.fromkeys(loader.search_paths)  # each Session appends boto3's

    theirs: Any = kwargs.pop("config", None) or Config()
    policy = retry_policy(core, theirs._user_provided_options)
    mode = os.environ.get("AWS_RETRY_MODE") or core.get_scoped_config().get("retry_mode")
    retries = {"mode": mode or "standard", **(theirs.retries or {})}
    retries.pop("max_attempts", None)
    # A fixed user agent: botocore would spend a tenth of each call on composing its own, twice.
    has_app_id = theirs.user_agent_appid or core.get_config_variable("user_agent_appid")
    ours = Config(
        user_agent=None if has_app_id else f"Boto3/{boto3.__version__} lazyres",
        connect_timeout=TIMEOUT,
        read_timeout=TIMEOUT,
        max_pool_connections=MAX_CONNECTIONS,
    )
    final: dict[str, Any] = {"retries": {**retries, "total_max_attempts": policy.attempts}}
    if anonymous:
        final["signature_version"] = UNSIGNED
    client: Any = session.client("s3", config=ours.merge(theirs).merge(Config(**final)), **kwargs)
    client.retry_policy = policy
    take_over_retries(client)
    client.sender = Sender(client._endpoint.http_session, client.meta.config)
    client._endpoint.http_session = client.sender
    client.download_fileobj = marked(client.download_fileobj)  # its requests are on other threads
    return client


@functools.cache
def _loader(search_path: str | None) -> Loader:
    """The parsed service models: plain data, safe to inherit, and most of a client's build time."""
    return create_loader(search_path)


def _timestamp(text: Any) -> datetime.datetime:
    """S3's two formats, without dateutil's general parser, which takes most of a listing's time."""
    try:
        if text.endswith("Z"):
            return datetime.datetime.fromisoformat(text[:-1]).replace(tzinfo=tzutc())
        if text.endswith(" GMT"):
            return email.utils.parsedate_to_datetime(text).replace(tzinfo=tzutc())
    except (AttributeError, ValueError):
        pass
    return parse_timestamp(text)


def _add_calls(base_classes: list[type], **_: Any) -> None:
    base_classes.insert(0, _Calls)


class _Calls:
    """A base of the client's class. Every operation, paginated ones too, passes through here."""

    retry_policy: Policy

    def _make_api_call(self, operation: str, parameters: dict[str, Any]) -> Any:
        call = super()._make_api_call  # type: ignore[misc]
        attempts = budget.get() or Attempts(self.retry_policy)

        def request(**changes: Any) -> Any:
            # A copy each time: botocore's handlers rewrite parameters in place.
            merged = {**parameters, **changes}
            if "Range" in changes:
                merged.pop("PartNumber", None)
            token = budget.set(attempts)
            try:
                return call(operation, merged)
            finally:
                budget.reset(token)

        key = parameters.get("Key") or parameters.get("Prefix", "")
        url = f"s3://{parameters.get('Bucket', '')}/{key}"
        with waiting():
            try:
                response = request()
                if operation == "GetObject":
                    make_resumable(response, request, attempts, url)
            except (BotoCoreError, ClientError) as error:
                if is_bad_header(error):  # botocore's message would show the value
                    raise ValueError(
                        f"A credential or header for {url} holds a line break. Strip it."
                    ) from None
                add_note(error, f"in {operation} of {url}{_advice(error)}")
                # Here too, so that a plain Dataset does not hang its loader on a `NoSuchKey`.
                raise_faithfully(error)
        return response


def _advice(error: Exception) -> str:
    if isinstance(error, NoCredentialsError):
        return ". Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or pass anonymous=True for a public bucket"
    return ""
