"""`S3Session`: a boto3 client whose calls are marked as waits, and whose errors say where.

AWS credentials that follow a renewed file, and that a worker may take over from its parent.

botocore reads a credentials file once for each session. And each worker's session would repeat the
parent's exchange with STS or SSO in every epoch, or ask for an MFA code that nobody can type there.
"""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import Credentials, create_credential_resolver
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.utils import parse_timestamp
from dateutil.tz import tzutc

from lazyres._fields.factory import shared
from lazyres._os.gevent import mend_ssl_imports
from lazyres._os.private import botocore as private
from lazyres._os.private.multiprocessing import passed_to_children
from lazyres._runtime.errors import add_note, raise_faithfully
from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import as_wait, waiting
from lazyres._storage.http.connections import MAX_CONNECTIONS
from lazyres._storage.retry import TIMEOUT, RetryState, local_cause
from lazyres._storage.s3.body import get_object
from lazyres._storage.s3.direct import DirectHttpSession
from lazyres._storage.s3.listing import parse_entries_quickly
from lazyres._storage.s3.retries import (
    current_retries,
    is_bad_header,
    retry_policy,
    status_and_code,
    take_over_retries,
)
from lazyres._storage.urls import CLIENT_OPTIONS, sharing_key

# The parent's keys serve until this many seconds before they expire.
_MARGIN = 120
_REFUSED_KEYS = ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "TokenRefreshRequired")


class RenewableCredentials(Credentials):
    """A session is given this as its chain of providers, and gets it back as its credentials.

    It forwards to the parent's keys while they last, and else to what the real chain finds.
    """

    def __init__(self, session: Any, profile: str | None, region: str | None) -> None:
        self._profile, self._region = profile, region
        names = ("credentials_file", "config_file")
        self._files = [os.path.expanduser(session.get_config_variable(name)) for name in names]
        self._lock = threading.Lock()
        self._source: Any = None
        #: A source whose keys never expire, and those keys.
        self._lasting: tuple[Any, Any] | None = None
        #: None unless botocore asks for credentials, which it does not if it was given keys.
        self._settings: Any = None
        #: Counts the renewals, so that reads which were refused together renew only once.
        self.generation = 0

    def load_credentials(self) -> RenewableCredentials | None:
        """What a botocore session calls on its chain of providers."""
        self._settings = self._read_settings()
        pid, keys, expiry = passed_to_children().get(self._settings, (0, None, 0))
        self._parents = keys if pid != os.getpid() else None
        self._parents_end = expiry - _MARGIN
        if not self._uses_parents():
            self._source = self._resolve()
        return self if self._source or self._parents else None

    def get_frozen_credentials(self) -> Any:
        if self._lasting and self._lasting[0] is self._source:
            return self._lasting[1]
        if self._uses_parents():
            return self._parents
        generation = self.generation
        try:
            return self._own_keys()
        except ClientError:  # from STS, which has refused the keys that assume a role
            if not self.renew(generation, ""):
                raise
        return self._own_keys()

    def renew(self, generation: int, code: str) -> bool:
        """After a refusal with this error code: whether there are newer keys to try."""
        with self._lock:
            if generation == self.generation and self._settings:
                settings = self._read_settings()
                # S3 also refuses keys that are fine, as for an object that they may not read.
                is_due = settings != self._settings or (self._parents and code in _REFUSED_KEYS)
                if is_due and (source := self._resolve()):
                    self._settings, self._source, self._parents = settings, source, None
                    self.generation += 1
            return generation != self.generation

    def __getattr__(self, name: str) -> Any:
        if name in ("access_key", "secret_key", "token", "account_id"):
            return getattr(self.get_frozen_credentials(), name)
        if name == "method":
            return self._source.method if self._source else "parent-process"
        raise AttributeError(name)

    def _uses_parents(self) -> bool:
        return self._parents is not None and time.time() < self._parents_end

    def _own_keys(self) -> Any:
        if self._source is None:
            with self._lock:
                self._source = self._source or self._resolve()
            if self._source is None:  # there is nothing but the parent's, however old
                return self._parents
        source = self._source
        keys = source.get_frozen_credentials()
        if expiry := private.expiry(source):
            passed_to_children()[self._settings] = os.getpid(), keys, expiry.timestamp()
        else:
            self._lasting = source, keys
        return keys

    def _resolve(self) -> Any:
        session = private.new_session(self._profile)  # an old one has cached the files
        return create_credential_resolver(session, region_name=self._region).load_credentials()

    def _read_settings(self) -> Any:
        """All that decides which credentials the chain finds."""
        files = [os.stat(path) for path in self._files if os.path.isfile(path)]
        changes = [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]
        return sharing_key({"profile": self._profile, "files": changes})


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
