"""botocore decides what is worth retrying; `Attempts` decides when, and how often.

botocore's own backoff draws from the global `random`, takes up to two minutes over ten attempts,
and cannot share its count with the tuned path or a resumed body.
"""

from __future__ import annotations

import math
import sys
from contextvars import ContextVar
from typing import Any

from botocore.exceptions import HTTPClientError, ReadTimeoutError, SSLError
from botocore.retries import standard

from lazyres.fields.retry import Attempts, Policy

#: The attempts left to the read in progress.
budget: ContextVar[Attempts | None] = ContextVar("lazyres_s3_budget", default=None)

_events: Any = standard.RetryEventAdapter()
_conditions: Any = standard.StandardRetryConditions(max_attempts=sys.maxsize)


def retry_policy(session: Any, config: dict[str, Any]) -> Policy:
    """The default policy, less whatever `config` or AWS's settings decide."""
    policy, retries = Policy(), config.get("retries") or {}
    attempts = retries.get("total_max_attempts")
    if attempts is None and "max_attempts" in retries:
        attempts = retries["max_attempts"] + 1  # in a Config it counts the retries only
    if attempts := attempts or session.get_config_variable("max_attempts"):
        policy = policy._replace(attempts=int(attempts), deadline=math.inf)
    if "read_timeout" in config:
        policy = policy._replace(timeout=config["read_timeout"], patient=False, deadline=math.inf)
    return policy


def take_over_retries(client: Any) -> None:
    client.meta.events.unregister("needs-retry.s3", unique_id="retry-config-s3")
    client.meta.events.register("needs-retry.s3", _needs_retry)


def is_bad_header(error: object) -> bool:
    return isinstance(error, HTTPClientError) and "Invalid header value" in str(error)


def is_transient(event: dict[str, Any]) -> bool:
    """Whether the standard retry mode would retry the outcome in a `needs-retry` event."""
    error = event["caught_exception"]
    untrusted = isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error)
    if untrusted or is_bad_header(error):
        return False
    return bool(_conditions.is_retryable(_events.create_retry_context(**event)))


def _needs_retry(**event: Any) -> float | None:
    attempts = budget.get()
    succeeded = event["response"] and event["response"][0].status_code < 300
    if attempts is None or succeeded or not is_transient(event):
        return None
    if not attempts.again(timed_out=isinstance(event["caught_exception"], ReadTimeoutError)):
        return None
    event["request_dict"]["context"]["read_timeout"] = attempts.timeout
    return 0  # `again` has slept already, in a way that a cancelled sample can cut short
