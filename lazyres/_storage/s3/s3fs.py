"""s3fs, set up for concurrent samples and for the same retries as the other S3 fields."""

import functools
from typing import Any

from lazyres._os import require
from lazyres._runtime.sample import traffic
from lazyres._storage.http.connections import MAX_CONNECTIONS
from lazyres._storage.retry import RetryPolicy, RetryState

# s3fs's timeout cannot grow from one attempt to the next, so it starts out longer than ours.
_READ_TIMEOUT = 10.0


def make_s3fs(options: dict[str, Any]) -> Any:
    s3fs = require("s3fs", "s3fs")
    theirs = options.get("config_kwargs") or {}
    config = {"max_pool_connections": MAX_CONNECTIONS, "read_timeout": _READ_TIMEOUT, **theirs}
    # With a higher `max_concurrency` s3fs sends a HEAD before each GET.
    options = {
        "max_concurrency": 1,
        **options,
        "config_kwargs": config,
        "skip_instance_cache": True,
    }
    fs = s3fs.S3FileSystem(**options)
    if fs.session is None:
        from aiobotocore.session import AioSession

        from lazyres._storage.s3.retries import retry_policy

        fs.session = AioSession(**fs.kwargs)
        policy = retry_policy(fs.session, theirs)
        policy = policy._replace(timeout=config["read_timeout"], grow_timeout=False)
        fs.session.register("needs-retry.s3", functools.partial(_needs_retry, policy))
        fs.config_kwargs = {**config, "retries": {"mode": "standard", "total_max_attempts": 1}}
        fs.retries = policy.attempts  # s3fs's own loop is left with the bodies that break off
    return fs


def _needs_retry(policy: RetryPolicy, **event: Any) -> float | None:
    from s3fs.errors import translate_boto_error

    from lazyres._storage.s3.retries import transient_outcome

    counts = traffic.get()
    counts.requests += event["attempts"] == 1  # `RetryState` counts the others
    if (failure := transient_outcome(event)) is None:
        if event["operation"].name == "GetObject" and event["response"]:
            counts.bytes += event["response"][1].get("ContentLength", 0)
        return None
    retries = event["request_dict"]["context"].setdefault("lazyres", RetryState(policy))
    delay: float | None = retries.next_delay(failure)
    if delay is not None:
        return delay
    # Raised as classes that s3fs does not retry, or it would multiply the attempts.
    if error := event["caught_exception"]:
        raise ConnectionError(str(error)) from error
    raise translate_boto_error(failure.error)
