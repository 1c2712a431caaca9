"""`S3Session`: a boto3 client whose calls are marked as waits, and whose errors say where."""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import os
from collections.abc import Iterator, Mapping
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.utils import parse_timestamp
from dateutil.tz import tzutc

from lazyres.core.errors import add_note
from lazyres.core.shared import shared
from lazyres.core.worker_errors import raise_faithfully
from lazyres.scheduling.counts import traffic
from lazyres.scheduling.waits import as_wait, waiting
from lazyres.storage.aws.body import get_object
from lazyres.storage.aws.credentials import RenewableCredentials
from lazyres.storage.aws.direct import DirectHttpSession
from lazyres.storage.aws.listing import parse_entries_quickly
from lazyres.storage.aws.options import CLIENT_OPTIONS, sharing_key
from lazyres.storage.aws.retries import (
    current_retries,
    is_bad_header,
    retry_policy,
    status_and_code,
    take_over_retries,
)
from lazyres.storage.retry import TIMEOUT, RetryState, local_cause
from lazyres.storage.web.connections import MAX_CONNECTIONS
from lazyres.system.gevent import mend_ssl_imports
from lazyres.system.private import botocore as private


@contextlib.contextmanager
def open_session(options: Mapping[str, Any]) -> Iterator[S3Session]:
    """This worker's session for the options of `s3_client`."""
    options = {"profile": None, "anonymous": False, **options}
    with shared((S3Session, sharing_key(options)), lambda: S3Session(**options)) as session:
        yield session


class S3Session:
    def __init__(self, *, profile: str | None, anonymous: bool, **kwargs: Any) -> None:
        if unknown := sorted(set(kwargs) - CLIENT_OPTIONS):
            known = ", ".join(sorted(CLIENT_OPTIONS))
            raise TypeError(f"{unknown[0]!r} is not an S3 option. They are: {known}.")
        if "@" in (kwargs.get("endpoint_url") or ""):
            raise ValueError(
                "endpoint_url must not hold a login. Give the keys as options instead."
            )
        mend_ssl_imports()
        core = private.new_session(profile)
        private.set_timestamp_parser(core, _parse_timestamp)
        self._credentials = RenewableCredentials(core, profile, kwargs.get("region_name"))
        core.register_component("credential_provider", self._credentials)
        given = kwargs.pop("config", None) or Config()
        self.policy = retry_policy(core, private.given_options(given))
        config = _config(core, given, self.policy.attempts, anonymous)
        self.client: Any = boto3.Session(botocore_session=core).client(
            "s3", config=config, **kwargs
        )
        take_over_retries(self.client)
        parse_entries_quickly(self.client)
        self.http = DirectHttpSession(private.http_session(self.client), self.client.meta.config)
        private.set_http_session(self.client, self.http)
        private.intercept_calls(self.client, self._call_for_user)
        # Its requests are on other threads, which have no turn to give up.
        vars(self.client)["download_fileobj"] = as_wait(self.client.download_fileobj)

    def call(self, operation: str, parameters: dict[str, Any], retries: RetryState) -> Any:
        """One of boto3's calls. If its keys are refused, it tries any newer ones."""
        generation, token = self._credentials.generation, current_retries.set(retries)
        try:
            # A copy, because botocore's handlers rewrite parameters in place.
            return private.call(self.client, operation, dict(parameters))
        except (BotoCoreError, ClientError) as error:
            if is_bad_header(error):  # botocore's message would show the value
                raise ValueError("A credential or header holds a line break. Strip it.") from None
            if isinstance(error, ClientError):
                for name in _ECHOES:
                    error.response.get("Error", {}).pop(name, None)  # type: ignore[misc]
            status, code = status_and_code(error)
            is_renewed = status in (400, 401, 403) and self._credentials.renew(generation, code)
            if not is_renewed or "Body" in parameters:  # an upload's stream has been used up
                if isinstance(error, NoCredentialsError):
                    add_note(error, _NO_CREDENTIALS)
                raise
        finally:
            current_retries.reset(token)
        return self.call(operation, parameters, retries)

    def close(self) -> None:
        self.client.close()

    def _call_for_user(self, operation: str, parameters: dict[str, Any]) -> Any:
        retries = RetryState(self.policy)
        key = parameters.get("Key") or parameters.get("Prefix", "")
        url = f"s3://{parameters.get('Bucket', '')}/{key}"

        def request(**changes: Any) -> Any:
            merged = {**parameters, **changes}
            if "Range" in changes:
                merged.pop("PartNumber", None)
            return self.call(operation, merged, retries)

        with waiting():
            traffic.get().requests += 1
            try:
                if operation == "GetObject":
                    return retries.run(lambda _: get_object(request, retries, url))
                return request()
            except (BotoCoreError, ClientError) as error:
                add_note(error, f"in {operation} of {url}")
                # Here too, so that a plain Dataset does not hang its loader on a `NoSuchKey`.
                raise_faithfully(local_cause(error) or error)


# In these, a refusal repeats the request's session token, which an error must not carry around.
_ECHOES = ("Token-0", "CanonicalRequest", "CanonicalRequestBytes")
_NO_CREDENTIALS = (
    "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or pass anonymous=True for a public bucket."
)


def _config(core: Any, given: Any, attempts: int, anonymous: bool) -> Config:
    """lazyres's defaults, then the user's settings, then what must be so."""
    # A fixed user agent: botocore would spend a tenth of each call on composing its own, twice.
    has_app_id = given.user_agent_appid or core.get_config_variable("user_agent_appid")
    defaults = Config(
        user_agent=None if has_app_id else f"Boto3/{boto3.__version__} lazyres",
        connect_timeout=TIMEOUT,
        read_timeout=TIMEOUT,
        max_pool_connections=MAX_CONNECTIONS,
    )
    mode = os.environ.get("AWS_RETRY_MODE") or core.get_scoped_config().get("retry_mode")
    retries = {"mode": mode or "standard", **(given.retries or {}), "total_max_attempts": attempts}
    retries.pop("max_attempts", None)
    final: dict[str, Any] = {"retries": retries}
    if anonymous:
        final["signature_version"] = UNSIGNED
    return defaults.merge(given).merge(Config(**final))


def _parse_timestamp(text: Any) -> datetime.datetime:
    """S3's two formats, without dateutil's general parser, which takes most of a listing's time."""
    with contextlib.suppress(AttributeError, ValueError):
        if text.endswith("Z"):
            return datetime.datetime.fromisoformat(text[:-1]).replace(tzinfo=tzutc())
        if text.endswith(" GMT"):
            return email.utils.parsedate_to_datetime(text).replace(tzinfo=tzutc())
    return parse_timestamp(text)
