"""`S3Session`: a boto3 client that is set up for many reads at once, and its credentials."""

from __future__ import annotations

import contextlib
import datetime
import email.utils
import functools
import os
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials, create_credential_resolver
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.utils import parse_timestamp
from dateutil.tz import tzutc

from lazyres._fields.factory import shared
from lazyres._os.gevent import mend_ssl_imports
from lazyres._os.private import botocore as private
from lazyres._os.private.multiprocessing import PassedToChildren
from lazyres._runtime.errors import add_note, raise_faithfully
from lazyres._runtime.sample import traffic
from lazyres._runtime.waits import as_wait, waiting
from lazyres._storage.http.idle import MAX_CONNECTIONS
from lazyres._storage.preload import note_s3_opened
from lazyres._storage.retry import TIMEOUT, RetryState, explain_shortage, server_of
from lazyres._storage.s3.listing import parse_entries_quickly
from lazyres._storage.s3.retries import (
    ClientCall,
    current_call,
    is_bad_header,
    retry_policy,
    status_and_code,
    take_over_retries,
)
from lazyres._storage.s3.transport import BotoDict, GetObjectCall, PooledHttpSession
from lazyres._storage.urls import CLIENT_OPTIONS, sharing_key

if TYPE_CHECKING:
    from botocore.session import Session
    from mypy_boto3_s3 import S3Client

# In these entries a refusal repeats the request's session token, which no error may carry around.
_ENTRIES_WITH_TOKEN = ("Token-0", "CanonicalRequest", "CanonicalRequestBytes")
_NO_CREDENTIALS_ADVICE = (
    "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or pass anonymous=True for a public bucket."
)
# A worker stops using its parent's keys this many seconds early, so that none expire in a read.
_EXPIRY_MARGIN = 120
_BAD_KEY_CODES = ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "TokenRefreshRequired")


@contextlib.contextmanager
def open_session(options: Mapping[str, Any]) -> Iterator[S3Session]:
    """Yield the session that this worker's fields share for these options of `s3_client`."""
    options = {"profile": None, "anonymous": False, **options}
    with shared((S3Session, sharing_key(options)), lambda: S3Session(**options)) as session:
        yield session


class S3Session:
    """Holds a boto3 client whose calls are waits, with lazyres's connections and retries."""

    def __init__(self, *, profile: str | None, anonymous: bool, **options: Any) -> None:
        _check_options(options)
        note_s3_opened()
        mend_ssl_imports()
        core = private.new_session(profile)
        private.set_timestamp_parser(core, _parse_timestamp)
        self._credentials = RenewableCredentials(core, profile, options.get("region_name"))
        core.register_component("credential_provider", self._credentials)

        given = options.pop("config", None) or Config()
        self.policy = retry_policy(core, private.given_options(given))
        config = _complete_config(core, given, self.policy.attempts, anonymous)
        client = boto3.Session(botocore_session=core).client("s3", config=config, **options)
        self.client: S3Client = client
        self._server = server_of(client.meta.endpoint_url)

        take_over_retries(client)
        parse_entries_quickly(client)
        self.http = PooledHttpSession(private.http_session(client), client.meta.config)
        private.set_http_session(client, self.http)
        private.intercept_calls(client, self._call_for_user)
        # This method makes its calls on other threads, which have no turn to give up.
        vars(client)["download_fileobj"] = as_wait(client.download_fileobj)

    def call(self, operation: str, parameters: BotoDict, call: ClientCall) -> BotoDict:
        """Call one of boto3's operations. If the keys are refused, try any newer ones."""
        generation = self._credentials.generation
        token = current_call.set(call)
        try:
            # A copy, because botocore's handlers rewrite parameters in place.
            return private.call(self.client, operation, dict(parameters))
        except (BotoCoreError, ClientError) as error:
            if is_bad_header(error):  # botocore's message would show the header's value
                raise ValueError("A credential or header holds a line break. Strip it.") from None
            if isinstance(error, NoCredentialsError):
                add_note(error, _NO_CREDENTIALS_ADVICE)
            if isinstance(error, ClientError):
                for name in _ENTRIES_WITH_TOKEN:
                    error.response.get("Error", {}).pop(name, None)  # type: ignore[misc]
            status, code = status_and_code(error)
            has_new_keys = status in (400, 401, 403) and self._credentials.renew(generation, code)
            if not has_new_keys or "Body" in parameters:  # an upload's stream has been used up
                raise
        finally:
            current_call.reset(token)
        return self.call(operation, parameters, call)

    def close(self) -> None:
        self.client.close()

    def _call_for_user(self, operation: str, parameters: BotoDict) -> BotoDict:
        key = parameters.get("Key") or parameters.get("Prefix", "")
        url = f"s3://{parameters.get('Bucket', '')}/{key}"
        retries = RetryState(self.policy, self._server)
        send = functools.partial(self.call, operation, call=ClientCall(retries))
        with waiting():
            traffic.get().requests += 1
            try:
                if operation == "GetObject":
                    return retries.run(GetObjectCall(url, parameters, send, retries).attempt)
                return retries.run(lambda timeout: send(parameters))
            except (BotoCoreError, ClientError) as error:
                add_note(error, f"in {operation} of {url}")
                # In a plain Dataset, a `NoSuchKey` raised as it is would hang the loader.
                raise_faithfully(explain_shortage(error))


def _check_options(options: Mapping[str, Any]) -> None:
    unknown = sorted(options.keys() - CLIENT_OPTIONS)
    if unknown:
        known = ", ".join(sorted(CLIENT_OPTIONS))
        raise TypeError(f"{unknown[0]!r} is not an S3 option. They are: {known}.")
    if "@" in (options.get("endpoint_url") or ""):
        raise ValueError("endpoint_url must not hold a login. Give the keys as options instead.")


def _complete_config(core: Session, given: Any, attempts: int, anonymous: bool) -> Config:
    """Return the user's `Config`, with lazyres's defaults below it and its requirements above."""
    # botocore would spend a tenth of each call on composing its own user agent.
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
    required: dict[str, Any] = {"retries": retries}
    if anonymous:
        required["signature_version"] = UNSIGNED
    return defaults.merge(given).merge(Config(**required))


def _parse_timestamp(text: Any) -> datetime.datetime:
    """Parse S3's two formats directly. dateutil's parser would take most of a listing's time."""
    with contextlib.suppress(AttributeError, ValueError):
        if text.endswith("Z"):
            return datetime.datetime.fromisoformat(text[:-1]).replace(tzinfo=tzutc())
        if text.endswith(" GMT"):
            return email.utils.parsedate_to_datetime(text).replace(tzinfo=tzutc())
    return parse_timestamp(text)


class _PassedKeys(TypedDict):
    """Temporary keys, which the process `pid` has fetched and hands on to its workers."""

    pid: int
    keys: ReadOnlyCredentials
    expiry: float


class RenewableCredentials(Credentials):
    """Credentials that follow a renewed file, and that a worker takes over from its parent.

    botocore reads a credentials file once for each session. And each worker would repeat the
    parent's exchange with STS or SSO in every epoch, or ask for an MFA code that nobody can type.

    A session is given this object as its chain of providers, and gets it back as its credentials.
    It forwards to the parent's keys while they last, and then to what the real chain finds.
    """

    def __init__(self, session: Session, profile: str | None, region: str | None) -> None:
        self._profile = profile
        self._region = region
        names = ("credentials_file", "config_file")
        self._files = [os.path.expanduser(session.get_config_variable(name)) for name in names]
        self._lock = threading.Lock()
        #: From `_read_settings`. It stays None if the user gave keys, as botocore then never asks.
        self._settings: Hashable | None = None
        #: What the real chain has found.
        self._source: Credentials | None = None
        #: A source whose keys never expire, and those keys.
        self._lasting: tuple[Credentials, ReadOnlyCredentials] | None = None
        self._parents_keys: ReadOnlyCredentials | None = None
        self._parents_keys_end = 0.0
        #: Counts the renewals, so that reads which were refused together renew only once.
        self.generation = 0

    def load_credentials(self) -> RenewableCredentials | None:
        """A botocore session calls this on its chain of providers."""
        self._settings = self._read_settings()
        passed = PassedToChildren[_PassedKeys](self._settings).get()
        if passed is not None and passed["pid"] != os.getpid():
            self._parents_keys = passed["keys"]
            self._parents_keys_end = passed["expiry"] - _EXPIRY_MARGIN
        if self._parents_keys is None or time.time() >= self._parents_keys_end:
            self._source = self._find_source()
        return self if self._source or self._parents_keys else None

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        if self._lasting is not None:
            source, keys = self._lasting
            if source is self._source:
                return keys
        if self._parents_keys is not None and time.time() < self._parents_keys_end:
            return self._parents_keys
        generation = self.generation
        try:
            return self._own_keys()
        except ClientError:  # STS has refused the keys that assume a role
            if not self.renew(generation, ""):
                raise
        return self._own_keys()

    def renew(self, generation: int, code: str) -> bool:
        """Return whether there are newer keys than those of `generation`, which got this error."""
        with self._lock:
            if generation != self.generation:
                return True
            if self._settings is None:
                return False
            # S3 also refuses good keys, as for an object that they may not read. So look for new
            # keys only if the settings have changed, or the parent's keys themselves are bad.
            settings = self._read_settings()
            are_parents_bad = self._parents_keys is not None and code in _BAD_KEY_CODES
            if settings == self._settings and not are_parents_bad:
                return False
            source = self._find_source()
            if source is None:
                return False
            self._settings = settings
            self._source = source
            self._parents_keys = None
            self.generation += 1
            return True

    def __getattr__(self, name: str) -> object:
        if name in ("access_key", "secret_key", "token", "account_id"):
            return getattr(self.get_frozen_credentials(), name)
        if name == "method":
            return self._source.method if self._source else "parent-process"
        raise AttributeError(name)

    def _own_keys(self) -> ReadOnlyCredentials:
        if self._source is None:
            with self._lock:
                self._source = self._source or self._find_source()
        source = self._source
        if source is None:  # the parent's keys are all that there is, however old
            assert self._parents_keys is not None
            return self._parents_keys
        keys = source.get_frozen_credentials()
        expiry = private.expiry(source)
        if expiry is None:
            self._lasting = source, keys
        else:
            # A plain dict, since a class of this module would make each worker import boto3.
            passed = _PassedKeys(pid=os.getpid(), keys=keys, expiry=expiry.timestamp())
            PassedToChildren[_PassedKeys](self._settings).set(passed)
        return keys

    def _find_source(self) -> Credentials | None:
        session = private.new_session(self._profile)  # an older session has cached the files
        return create_credential_resolver(session, region_name=self._region).load_credentials()

    def _read_settings(self) -> Hashable:
        """Return all that decides which credentials the chain finds."""
        stats = [os.stat(path) for path in self._files if os.path.isfile(path)]
        files = [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
        return sharing_key({"profile": self._profile, "files": files})
