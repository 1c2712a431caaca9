"""Sizes in bytes, as people write them."""

import math
import numbers
import re

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[KMGTP])(?P<binary>I)?)?B?")
# The empty files of one source already take more than this.
_SMALLEST_CACHE = 16_000


def parse_size(size: object, name: str) -> int:
    """Return the bytes that the argument `name` stands for. A GB is 10**9, and a GiB 2**30."""
    count = _bytes_in(size)
    if not 1 <= count < math.inf:
        raise ValueError(
            f"{name}={size!r} is not a size. Give a positive number of bytes, or text such as "
            '"20GB", "20 gb", "1.5T" or "512MiB".'
        )
    return round(count)


def _bytes_in(size: object) -> float:
    """Return 0 for anything that is no size."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        return float(size)
    match = _SIZE.fullmatch(size.strip().upper()) if isinstance(size, str) else None
    if match is None:
        return 0
    base = 1024.0 if match["binary"] else 1000.0
    power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
    return float(match["number"]) * base**power


def parse_cache_size(size: object) -> int:
    count = parse_size(size, "cache")
    if count < _SMALLEST_CACHE:
        raise ValueError(
            f'cache={size!r} is {count} bytes, too few to hold an entry. Add a unit, as in "20GB".'
        )
    return count


def format_size(count: float) -> str:
    """Return text such as "1.5 GB"."""
    digits = len(str(round(count)))
    power = min((digits - 1) // 3, len(_PREFIXES))
    if power == 0:
        return f"{count:.0f} B"
    return f"{count / 1000**power:.1f} {_PREFIXES[power - 1]}B"
