"""When to try a failed request again, and what to raise in the end."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from lazyres._os.files import shortage
from lazyres._runtime.errors import add_note, warn_once
from lazyres._runtime.sample import traffic
from lazyres._runtime.scopes import logger
from lazyres._runtime.waits import backoff_delay, cancellable_sleep
from lazyres._storage.urls import without_secrets

T = TypeVar("T")

#: Seconds of silence before an attempt is given up. S3 answers in well under one.
TIMEOUT = 5.0
#: 520 to 524 are Cloudflare's, for a server behind it that fails to answer.
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 509, 520, 521, 522, 523, 524)
#: The transient statuses by which a server asks for fewer requests.
THROTTLING_STATUSES = (429, 503, 509)

# Nine delays from 50 ms, doubling up to 4 s, come to 14 s at most.
_FIRST_DELAY = 0.05
_LONGEST_DELAY = 4.0
_LONGEST_TIMEOUT = 20.0
_LONGEST_THROTTLED_DELAY = 2.0
# The seconds that a server may make one read wait. Rate limits commonly span five minutes.
_LONGEST_WAIT = 900.0
# Throttling uses up no attempt until the server has served no read for this many seconds.
_PATIENCE = 300.0
# The same for a server that has never served this process. A proxy answers 503 for a mistyped host
# too, which should be an error within a minute.
_FIRST_PATIENCE = 45.0
# A huge object may break off more than ten times, so this many bytes of progress earn new attempts.
_PROGRESS_BYTES = 1 << 22
# A `RateLimit` header with no requests left, and the seconds until there are. The Hub sends these.
_RATE_LIMIT_USED_UP = re.compile(r"\br=0; ?t=(\d+)")
_HOST = re.compile(r"://([^/\s]*)")

# For each server, the time of `time.monotonic` at which it last served a read.
_last_served: dict[str, float] = {}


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
        self.error = error
        self.timed_out = timed_out
        self.throttled = throttled
        #: The seconds that the response's `headers` ask the client to wait.
        self.retry_after = _retry_after(headers or {})


class RetryPolicy(NamedTuple):
    """How hard to try. With the defaults a dead or silent endpoint is an error within a minute."""

    attempts: int = 10
    timeout: float | None = TIMEOUT
    #: Whether each timeout doubles the next, so that a slow server is still heard.
    grow_timeout: bool = True
    #: Seconds from the first failure to the end of the last attempt.
    deadline: float = 42.0
    #: If not, a throttled attempt counts like any other, as when the user has set their number.
    bears_throttling: bool = True

    def with_users_timeout(self, seconds: float | None) -> "RetryPolicy":
        """A timeout that the user has set stays as it is, and lifts the deadline."""
        return self._replace(timeout=seconds, grow_timeout=False, deadline=math.inf)


def server_of(url: str) -> str:
    """Return the host and port of the first URL in the text, with no login, or else ""."""
    host = _HOST.search(without_secrets(url))
    return host[1] if host else ""


class RetryState:
    """What is left of a policy for one read from `server`, which `server_of` gives.

    It adds each retry to the traffic's requests. The caller adds the first attempt.
    """

    def __init__(self, policy: RetryPolicy, server: str = "") -> None:
        self._policy = policy
        self._server = server
        #: For the next attempt.
        self.timeout = policy.timeout
        self._failures = 0
        self._throttles = 0
        #: Times of `time.monotonic`, which the first failure sets.
        self._deadline = 0.0
        self._waiting_since: float | None = None
        #: How many bytes had arrived when the attempts were last renewed.
        self._renewed_at = 0

    def run(self, attempt: Callable[[float | None], T]) -> T:
        """Call `attempt(timeout)` until it raises no `Transient`, or no attempt is left."""
        while True:
            try:
                result = attempt(self.timeout)
            except Transient as transient:
                failure = transient
            else:
                self.note_success()
                return result
            if not self.wait(failure):
                raise explain_shortage(failure.error)

    def wait(self, failure: Transient) -> bool:
        """Count a failure, and sleep until the next attempt. Return False if there is none."""
        delay = self.next_delay(failure)
        if delay is None:
            return False
        cancellable_sleep(delay)
        return True

    def next_delay(self, failure: Transient) -> float | None:
        """Count a failure. Return the seconds until the next attempt, or None if there is none."""
        policy = self._policy
        counts = traffic.get()
        now = time.monotonic()
        if failure.throttled:
            counts.throttles += 1
        if self._waiting_since is None:
            self._waiting_since = now
        waited = now - self._waiting_since

        if self._is_borne(failure, now, waited):
            delay = backoff_delay(self._throttles, _FIRST_DELAY, _LONGEST_THROTTLED_DELAY)
            self._throttles += 1
            self._failures = 0
            self._deadline = now + policy.deadline
            if waited > _LONGEST_TIMEOUT:
                server = self._server or "A server"
                warn_once(f"{server} keeps asking for fewer requests, so reads are slow.")
        else:
            if self._failures == 0:
                self._deadline = now + policy.deadline
            delay = backoff_delay(self._failures, _FIRST_DELAY, _LONGEST_DELAY)
            self._failures += 1
        if failure.retry_after > delay:
            # The server is alive and has named a time, so this wait does not use up the deadline.
            delay = failure.retry_after
            self._deadline += delay
            if waited + delay > _LONGEST_WAIT:
                add_note(failure.error, f"The server asks to try again in {delay:.0f} s.")
                return None

        seconds_left = self._deadline - now - delay
        if self._failures >= policy.attempts or seconds_left < (policy.timeout or 0):
            return None
        if delay > _LONGEST_TIMEOUT:
            logger.warning("Waiting %.0f s, as the server asks: %s", delay, failure.error)
        if self.timeout:
            if failure.timed_out and policy.grow_timeout:
                self.timeout = min(2 * self.timeout, _LONGEST_TIMEOUT)
            self.timeout = min(self.timeout, seconds_left)
        counts.retries += 1
        counts.requests += 1
        return delay

    def note_success(self) -> None:
        """Tell the server's throttled reads that it still serves some. `run` does so itself."""
        if self._server:  # or a local read would speak for every request that names no server
            _last_served[self._server] = time.monotonic()

    def note_progress(self, received: int) -> None:
        """Renew the attempts if the body has come much further than at the last renewal.

        A body that keeps starting over earns nothing for the same bytes, so its attempts do end.
        """
        if received >= self._renewed_at + _PROGRESS_BYTES:
            self._renewed_at = received
            self._failures = 0
            self._waiting_since = None
            self.timeout = self._policy.timeout

    def _is_borne(self, failure: Transient, now: float, waited: float) -> bool:
        """Whether the failure uses up no attempt, since the server is only busy."""
        # A backend may report a timeout as throttling, so that fewer reads are started.
        is_silence = isinstance(failure.error.__cause__, TimeoutError)
        if not failure.throttled or is_silence or not self._policy.bears_throttling:
            return False
        last_served = _last_served.get(self._server)
        if last_served is None:
            return waited < _FIRST_PATIENCE
        # A worker that reads one sample at a time has no other reads that could succeed meanwhile,
        # and may have paused before this one. So the time counts from this read's start at most.
        return min(now - last_served, waited) < _PATIENCE and waited < _LONGEST_WAIT


def explain_shortage(error: Exception) -> Exception:
    """Return the error to raise for a failed request, which is usually `error` itself.

    A process that has run out of descriptors or memory fails to connect. That would pass for an
    unreachable server, so such an error is replaced by one that names the real cause.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError):
            advice = shortage(cause)
            if advice:
                return OSError(cause.errno, f"{cause.strerror}. {advice}, or lower `concurrency`.")
        cause = cause.__cause__ or cause.__context__
    return error


def _retry_after(headers: Mapping[str, str]) -> float:
    rate_limit = _RATE_LIMIT_USED_UP.search(headers.get("ratelimit", ""))
    if rate_limit:
        return float(rate_limit[1])
    seconds_or_date = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(seconds_or_date)
    date = parse_date(seconds_or_date)
    return 0.0 if date is None else date - time.time()


def parse_date(header: str) -> float | None:
    """Return the Unix time in a header, or None if it is no date."""
    with contextlib.suppress(IndexError, OverflowError, ValueError):
        date = email.utils.parsedate_tz(header)
        if date is not None:
            return float(email.utils.mktime_tz(date))
    return None
