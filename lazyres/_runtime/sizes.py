"""Sizes in bytes, as people type them."""

import math
import numbers
import re

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i)?)?b?")
_SMALLEST_CACHE = 16_000  # a source's empty files take more


def parse_size(size: object, name: str) -> int:
    """The bytes that the argument `name` stands for. A GB is 10**9 of them, and a GiB 2**30."""
    count = 0.0
    if isinstance(size, str):
        if found := _SIZE.fullmatch(size.strip().lower()):
            digits, prefix, is_binary = found.groups()
            power = "kmgtp".index(prefix) + 1 if prefix else 0
            count = float(digits) * (1024 if is_binary else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise ValueError(
            f"{name}={size!r} is not a size. Give a positive number of bytes, or text such as "
            '"20GB", "20 gb", "1.5T" or "512MiB".'
        )
    return round(count)


def parse_cache_size(size: object) -> int:
    if (count := parse_size(size, "cache")) < _SMALLEST_CACHE:
        raise ValueError(
            f'cache={size!r} is {count} bytes, too few to hold an entry. Add a unit, as in "20GB".'
        )
    return count


def format_size(count: float) -> str:
    """Such as "1.5 GB"."""
    power = min(max(len(str(round(count))) - 1, 0) // 3, 5)
    return f"{count / 1000**power:.1f} {'KMGTP'[power - 1]}B" if power else f"{count:.0f} B"
