"""lazyres's retries in the place of botocore's, for boto3 and for s3fs.

botocore's own backoff draws from the global `random`, takes up to two minutes over ten attempts,
ignores 429 and Retry-After, and cannot share its count with a resumed body.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from botocore import exceptions

from lazyres._os.private.botocore import remove_retries
from lazyres._runtime.sample import traffic
from lazyres._storage.http.idle import MAX_CONNECTIONS
from lazyres._storage.retry import (
    THROTTLING_STATUSES,
    TRANSIENT_STATUSES,
    RetryPolicy,
    RetryState,
    Transient,
    server_of,
)

if TYPE_CHECKING:
    from botocore.awsrequest import AWSPreparedRequest
    from botocore.client import BaseClient
    from botocore.session import Session

# These come with the status 400, or from gateways with any status.
_THROTTLING_CODES = ("SlowDown", "Throttling", "ThrottlingException")
_TRANSIENT_CODES = ("RequestTimeout", *_THROTTLING_CODES)
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError)
# s3fs's timeout cannot grow from one attempt to the next, so it starts out longer than the usual.
_S3FS_TIMEOUT = 10.0


@dataclasses.dataclass
class ClientCall:
    """One call of a boto3 client, as the hooks that botocore runs during the call see it."""

    retries: RetryState
    #: A call of the backend gets one attempt, since the reader repeats it. A call through the
    #: user's `s3_client` is retried here.
    is_from_backend: bool = False
    #: Whether to stop once the request is prepared, and send nothing.
    is_dry_run: bool = False
    #: The latest request to leave botocore. One that a mock answers never does.
    last_request: AWSPreparedRequest | None = None
    #: Whether a GET's response has been handed to botocore to parse.
    has_response: bool = False


#: Set by `S3Session.call`. It cannot be an argument, because botocore passes nothing from a call's
#: caller to the HTTP session or to the parser's hook. It cannot be an attribute of the client,
#: because many threads call one client at once, and botocore nests calls to follow a redirect.
current_call: ContextVar[ClientCall] = ContextVar("lazyres_s3_call")


def retry_policy(session: Session, config: Mapping[str, Any]) -> RetryPolicy:
    """Return the default policy, changed by a `Config`'s options or by AWS's own settings."""
    policy = RetryPolicy()
    retries = config.get("retries") or {}
    attempts = retries.get("total_max_attempts")
    if attempts is None and "max_attempts" in retries:
        attempts = retries["max_attempts"] + 1  # in a `Config` it counts the retries only
    attempts = attempts or session.get_config_variable("max_attempts")
    if attempts:
        policy = policy._replace(attempts=int(attempts), deadline=math.inf, bears_throttling=False)
    if "read_timeout" in config:
        policy = policy.with_users_timeout(config["read_timeout"])
    return policy


def status_and_code(error: Exception) -> tuple[int, str]:
    """Return what the server answered, or (0, "") for an error that is no answer."""
    if not isinstance(error, exceptions.ClientError):
        return 0, ""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, error.response.get("Error", {}).get("Code", "")


def response_headers(error: exceptions.ClientError) -> Mapping[str, str]:
    return error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})


def is_bad_header(error: Exception) -> bool:
    return isinstance(error, exceptions.HTTPClientError) and "Invalid header value" in str(error)


def as_transient(error: Exception) -> Transient | None:
    """Return one of botocore's errors as a `Transient`, if it is worth another attempt."""
    if isinstance(error, exceptions.ClientError):
        status, code = status_and_code(error)
        if status not in TRANSIENT_STATUSES and code not in _TRANSIENT_CODES:
            return None
        throttled = status in THROTTLING_STATUSES or code in _THROTTLING_CODES
        return Transient(error, throttled=throttled, headers=response_headers(error))
    is_lasting = "CERTIFICATE_VERIFY_FAILED" in str(error) or is_bad_header(error)
    if isinstance(error, _NETWORK_ERRORS) and not is_lasting:
        return Transient(error, timed_out=isinstance(error, exceptions.ReadTimeoutError))
    return None


def backend_error(error: Exception, name: str) -> Exception:
    """Return what the backend raises for one of botocore's errors, with `name` in its message."""
    error.args = (f"{name}: {error}",)
    return as_transient(error) or error


def take_over_retries(client: BaseClient) -> None:
    remove_retries(client)
    client.meta.events.register("needs-retry.s3", _boto3_needs_retry)  # type: ignore[arg-type]


def _boto3_needs_retry(**event: Any) -> float | None:
    """Return the seconds for botocore to sleep before another attempt, or None to end the call."""
    call = current_call.get()
    failure = None if call.is_from_backend else _transient_failure(event)
    # `wait` sleeps in botocore's place, because a cancelled sample can cut that sleep short.
    return 0 if failure is not None and call.retries.wait(failure) else None


def _transient_failure(event: Mapping[str, Any]) -> Transient | None:
    """Return the failure in a `needs-retry` event, if it is worth another attempt."""
    if event["caught_exception"] is not None:
        return as_transient(event["caught_exception"])
    response, parsed = event["response"]
    if response.status_code < 300:
        return None
    parsed.setdefault("ResponseMetadata", {})["HTTPStatusCode"] = response.status_code
    return as_transient(exceptions.ClientError(parsed, event["operation"].name))


def make_s3fs(options: Mapping[str, Any]) -> Any:
    """Return a new s3fs filesystem that is set up for concurrent samples, with these retries."""
    from aiobotocore.session import AioSession
    from s3fs import S3FileSystem

    given = options.get("config_kwargs") or {}
    config = {"max_pool_connections": MAX_CONNECTIONS, "read_timeout": _S3FS_TIMEOUT, **given}
    defaults = {"max_concurrency": 1}  # with any more, s3fs sends a HEAD before each GET
    required = {"config_kwargs": config, "skip_instance_cache": True}
    fs = S3FileSystem(**{**defaults, **options, **required})
    if fs.session is not None:
        return fs  # the user's own session keeps its own retries
    fs.session = AioSession(**fs.kwargs)
    policy = retry_policy(fs.session, given)
    policy = policy._replace(timeout=config["read_timeout"], grow_timeout=False)
    fs.session.register("needs-retry.s3", functools.partial(_s3fs_needs_retry, policy))
    fs.config_kwargs = {**config, "retries": {"mode": "standard", "total_max_attempts": 1}}
    fs.retries = policy.attempts  # s3fs's own loop only repeats reads whose body broke off
    return fs


def _s3fs_needs_retry(policy: RetryPolicy, **event: Any) -> float | None:
    """Like `_boto3_needs_retry`, but it runs on an event loop, and so never sleeps itself."""
    from s3fs.errors import translate_boto_error

    counts = traffic.get()
    if event["attempts"] == 1:  # `RetryState` counts the others
        counts.requests += 1
    context = event["request_dict"]["context"]
    if "lazyres" not in context:
        context["lazyres"] = RetryState(policy, server_of(event["endpoint"].host))
    retries: RetryState = context["lazyres"]
    failure = _transient_failure(event)
    if failure is None:
        if event["response"]:
            retries.note_success()
        if event["operation"].name == "GetObject" and event["response"]:
            _, parsed = event["response"]
            counts.bytes += parsed.get("ContentLength", 0)
        return None
    delay = retries.next_delay(failure)
    if delay is not None:
        return delay
    # s3fs would retry botocore's own classes, and so multiply the attempts.
    if event["caught_exception"] is not None:
        raise ConnectionError(str(failure.error)) from failure.error
    raise translate_boto_error(failure.error)
