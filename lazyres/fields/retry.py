"""One budget of attempts for a read, however many layers take part in it."""

from __future__ import annotations

import random
import time
from typing import NamedTuple

from lazyres.core.turns import pause

#: Seconds of silence before an attempt is given up. S3 answers in well under one.
TIMEOUT = 5.0
#: A pool's upper bound, not an allocation. The usual 10 would drop connections in every batch.
MAX_CONNECTIONS = 1024
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

# Jitter must not come from the global generator, or a fault would change another sample's draws.
_jitter = random.SystemRandom()

# Nine delays from 50 ms, doubling up to 4 s, come to 14 s at most.
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 4.0
_LONGEST_TIMEOUT = 20.0


class Policy(NamedTuple):
    """How hard to try. With the defaults a dead or silent endpoint is an error within a minute."""

    attempts: int = 10
    timeout: float | None = TIMEOUT
    #: Whether each timeout doubles the next, so that a slow server is still heard.
    patient: bool = True
    #: Seconds from the first failure to the end of the last attempt.
    deadline: float = 42.0


class Attempts:
    """What is left of a policy for one read."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.renew()

    def renew(self) -> None:
        self.timeout = self.policy.timeout
        self._failures = 0
        self._ends = 0.0

    @property
    def is_first_of_several(self) -> bool:
        """Whether a shortcut may be tried: a failure leaves an attempt for the proper error."""
        return not self._failures and self.policy.attempts > 1

    def next_delay(self, timed_out: bool = False) -> float | None:
        """Count a failure. Returns the seconds to wait before the next attempt, if there is one."""
        policy, now = self.policy, time.monotonic()
        if not self._failures:
            self._ends = now + policy.deadline
        delay = min(_FIRST_DELAY * 2.0 ** min(self._failures, 16), _LONGEST_DELAY)
        delay *= _jitter.uniform(0.5, 1)
        self._failures += 1
        left = self._ends - now - delay
        if self._failures >= policy.attempts or left < (policy.timeout or 0):
            return None
        if timed_out and policy.patient and self.timeout:
            self.timeout = min(2 * self.timeout, _LONGEST_TIMEOUT)
        self.timeout = self.timeout and min(self.timeout, left)
        return delay

    def again(self, timed_out: bool = False) -> bool:
        """Count a failure and back off. False means that the budget is spent."""
        delay = self.next_delay(timed_out)
        if delay is not None:
            pause(delay)
        return delay is not None
