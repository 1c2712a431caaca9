"""s3fs, set up for concurrent samples and for the same retries as the other S3 fields."""

from __future__ import annotations

from typing import Any

from lazyres.fields.builtin import require
from lazyres.fields.retry import MAX_CONNECTIONS, Attempts, Policy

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

        from lazyres.fields.s3.retries import retry_policy

        fs.session = AioSession(**fs.kwargs)
        policy = retry_policy(fs.session, theirs)._replace(timeout=config["read_timeout"])
        fs.session.register("needs-retry.s3", _Retries(policy).needs_retry)
        fs.config_kwargs = {**config, "retries": {"mode": "standard", "total_max_attempts": 1}}
        fs.retries = policy.attempts  # s3fs's own loop is left with the bodies that break off
    return fs


class _Retries:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def needs_retry(self, **event: Any) -> float | None:
        from botocore.exceptions import ClientError
        from s3fs.errors import translate_boto_error

        from lazyres.fields.s3.retries import is_transient

        if not is_transient(event):
            return None
        attempts = event["request_dict"]["context"].setdefault("lazyres", Attempts(self.policy))
        delay: float | None = attempts.next_delay()
        if delay is not None:
            return delay
        # Raised as classes that s3fs does not retry, or it would multiply the attempts.
        if error := event["caught_exception"]:
            raise ConnectionError(str(error)) from error
        raise translate_boto_error(ClientError(event["response"][1], event["operation"].name))
