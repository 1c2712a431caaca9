"""Which of botocore's errors are worth another attempt, with lazyres's timing in botocore's place.

botocore's own backoff draws from the global `random`, takes up to two minutes over ten attempts,
passes over 429 and Retry-After, and cannot share its count with a resumed body.
"""

import math
from contextvars import ContextVar
from typing import Any

from botocore import exceptions

from lazyres._os.private.botocore import remove_retries
from lazyres._storage.retry import (
    THROTTLING_STATUSES,
    TRANSIENT_STATUSES,
    RetryPolicy,
    RetryState,
    Transient,
)

#: The retries left to the call in progress, for the hooks that botocore runs during that call.
current_retries: ContextVar[RetryState] = ContextVar("lazyres_s3_retries")

# These come with the status 400, or from gateways with any status.
_THROTTLING_CODES = ("SlowDown", "Throttling", "ThrottlingException")
_TRANSIENT_CODES = ("RequestTimeout", *_THROTTLING_CODES)
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError)


class OneAttempt(RetryState):
    """For a call of boto3 within an attempt of the reader, which counts and repeats a failure."""

    def next_delay(self, failure: Transient) -> None:
        return None


def retry_policy(session: Any, config: dict[str, Any]) -> RetryPolicy:
    """The default policy, less whatever `config` or AWS's settings decide."""
    policy, retries = RetryPolicy(), config.get("retries") or {}
    attempts = retries.get("total_max_attempts")
    if attempts is None and "max_attempts" in retries:
        attempts = retries["max_attempts"] + 1  # in a Config it counts the retries only
    if attempts := attempts or session.get_config_variable("max_attempts"):
        policy = policy._replace(attempts=int(attempts), deadline=math.inf)
    if "read_timeout" in config:
        timeout = config["read_timeout"]
        policy = policy._replace(timeout=timeout, grow_timeout=False, deadline=math.inf)
    return policy


def take_over_retries(client: Any) -> None:
    remove_retries(client)
    client.meta.events.register("needs-retry.s3", _needs_retry)


def status_and_code(error: Exception) -> tuple[int, str]:
    """What the server answered, or (0, "") for an error that is no answer."""
    response: Any = error.response if isinstance(error, exceptions.ClientError) else {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, response.get("Error", {}).get("Code", "")


def is_bad_header(error: Exception) -> bool:
    return isinstance(error, exceptions.HTTPClientError) and "Invalid header value" in str(error)


def as_transient(error: Exception) -> Transient | None:
    status, code = status_and_code(error)
    if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return Transient(
            error,
            throttled=status in THROTTLING_STATUSES or code in _THROTTLING_CODES,
            headers=vars(error)["response"]["ResponseMetadata"].get("HTTPHeaders"),
        )
    is_lasting = "CERTIFICATE_VERIFY_FAILED" in str(error) or is_bad_header(error)
    if isinstance(error, _NETWORK_ERRORS) and not is_lasting:
        return Transient(error, timed_out=isinstance(error, exceptions.ReadTimeoutError))
    return None


def transient_outcome(event: dict[str, Any]) -> Transient | None:
    """The failure in a `needs-retry` event, if it is worth another attempt."""
    if error := event["caught_exception"]:
        return as_transient(error)
    response, parsed = event["response"]
    if response.status_code < 300:
        return None
    parsed.setdefault("ResponseMetadata", {})["HTTPStatusCode"] = response.status_code
    return as_transient(exceptions.ClientError(parsed, event["operation"].name))


def _needs_retry(**event: Any) -> float | None:
    failure = transient_outcome(event)
    # The sleep is `wait`'s and not botocore's, so that a cancelled sample can cut it short.
    return 0 if failure and current_retries.get().wait(failure) else None
