"""When to try a failed request again, and what to raise in the end."""

from __future__ import annotations

import contextlib
import email.utils
import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from lazyres._os.files import shortage
from lazyres._runtime.errors import add_note
from lazyres._runtime.sample import traffic
from lazyres._runtime.scopes import logger
from lazyres._runtime.waits import backoff_delay, cancellable_sleep

if TYPE_CHECKING:
    from lazyres._storage.backend import Part

T = TypeVar("T")

#: Seconds of silence before an attempt is given up. S3 answers in well under one.
TIMEOUT = 5.0
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 509)
THROTTLING_STATUSES = (429, 503, 509)

# Nine delays from 50 ms, doubling up to 4 s, come to 14 s at most.
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 4.0
_LONGEST_TIMEOUT = 20.0
# In all, for one read. Rate limits are commonly counted over five minutes.
_LONGEST_RETRY_AFTER = 300.0
# This much progress earns new attempts: a huge object may break off more than ten times.
_PROGRESS = 1 << 22


class Transient(Exception):
    """A failed attempt that is worth repeating. If no attempt is left, `error` is raised."""

    def __init__(
        self,
        error: Exception,
        *,
        timed_out: bool = False,
        throttled: bool = False,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.error, self.timed_out, self.throttled = error, timed_out, throttled
        self.retry_after = _seconds_asked(headers or {})
        #: What had arrived of a body that broke off, if the next attempt may go on from there.
        self.received: Part | None = None


def _seconds_asked(headers: Mapping[str, str]) -> float:
    if found := re.search(r"\br=0; ?t=(\d+)", headers.get("ratelimit", "")):  # as the Hub asks
        return float(found[1])
    with contextlib.suppress(ValueError):
        return float(retry_after := headers.get("retry-after", ""))
    date = email.utils.parsedate_tz(retry_after)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0


class RetryPolicy(NamedTuple):
    """How hard to try. With the defaults a dead or silent endpoint is an error within a minute."""

    attempts: int = 10
    timeout: float | None = TIMEOUT
    #: Whether each timeout doubles the next, so that a slow server is still heard.
    grow_timeout: bool = True
    #: Seconds from the first failure to the end of the last attempt.
    deadline: float = 42.0


class RetryState:
    """What is left of a policy for one read. It counts the retries; its user, the first attempt."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy, self.timeout = policy, policy.timeout
        self._failures = self._renewed_at = 0
        self._ends = self._waited_on_request = 0.0

    def run(self, attempt: Callable[[float | None], T]) -> T:
        """Call `attempt(timeout)` until it raises no `Transient`."""
        while True:
            try:
                return attempt(self.timeout)
            except Transient as transient:
                failure = transient
            if not self.wait(failure):
                raise local_cause(failure.error) or failure.error

    def wait(self, failure: Transient) -> bool:
        """Count a failure, and sleep until the next attempt is due. False if there is none."""
        delay = self.next_delay(failure)
        if delay is not None:
            cancellable_sleep(delay)
        return delay is not None

    def next_delay(self, failure: Transient) -> float | None:
        """Count a failure. Returns the seconds until the next attempt, if there is one."""
        policy, now, counts = self._policy, time.monotonic(), traffic.get()
        counts.throttles += failure.throttled
        if not self._failures:
            self._ends = now + policy.deadline
        delay = backoff_delay(self._failures, _FIRST_DELAY, _LONGEST_DELAY)
        self._failures += 1
        if failure.retry_after > delay:
            # The server is alive and has named a time, so this wait does not use up the deadline.
            delay = failure.retry_after
            self._ends += delay
            self._waited_on_request += delay
            if self._waited_on_request > _LONGEST_RETRY_AFTER:
                add_note(failure.error, f"The server asks to try again in {delay:.0f} s.")
                return None
        left = self._ends - now - delay
        if self._failures >= policy.attempts or left < (policy.timeout or 0):
            return None
        if delay > _LONGEST_TIMEOUT:
            logger.warning("Waiting %.0f s, as the server asks: %s", delay, failure.error)
        if failure.timed_out and policy.grow_timeout and self.timeout:
            self.timeout = min(2 * self.timeout, _LONGEST_TIMEOUT)
        self.timeout = self.timeout and min(self.timeout, left)
        counts.retries += 1
        counts.requests += 1
        return delay

    def reach(self, position: int) -> None:
        """Note how far a body has come. One that starts over earns nothing for the same stretch."""
        if position >= self._renewed_at + _PROGRESS:
            self._renewed_at, self._failures, self.timeout = position, 0, self._policy.timeout


def local_cause(error: BaseException | None) -> OSError | None:
    """The limit of this process behind an error, which would pass for an unreachable server."""
    while error is not None:
        if isinstance(error, OSError) and (advice := shortage(error)):
            return OSError(error.errno, f"{error.strerror}. {advice}, or lower `concurrency`.")
        error = error.__cause__ or error.__context__
    return None
