"""How long to wait before a retry."""

import random

# Not the global generator: a fault would then change the draws of another sample.
_jitter = random.SystemRandom()


def backoff_delay(failures: int, first: float, longest: float) -> float:
    """Seconds that double with each earlier failure, less a random share of up to a half."""
    return min(first * 2.0 ** min(failures, 32), longest) * _jitter.uniform(0.5, 1)
