"""Cutting a bucket's listing into ranges of keys, which can be fetched side by side.

A bucket lists in order, from any name on. So any name will do as a cut between two ranges, and a
bad guess only costs a page. Nothing is known of the keys ahead, so the last page is the guide.
"""

from __future__ import annotations

import json
import math
import os
from typing import NamedTuple

from lazyres._storage.backend import UNSPLIT

# The first cut is this many pages ahead, and each later one is this many times further.
_STRIDE_GROWTH = 4
# Each cut wastes part of a page, so a range with fewer pages is left whole.
_FEWEST_PAGES_TO_CUT = 6
# Where a sample of keys has one byte of a class, other keys are expected to have the rest: digits,
# capitals, small letters, and the later and first bytes of a character in UTF-8.
_BYTE_CLASSES = [
    frozenset(range(first, last + 1))
    for first, last in (b"09", b"AZ", b"az", b"\x80\xbf", b"\xc2\xf4")
]


class KeyRange(NamedTuple):
    """The keys above `after`, up to and including `last`. As text, it is a listing's cursor."""

    after: str = ""
    #: Empty for the end of the bucket.
    last: str = ""
    #: The server's own name for the place of `after`, once it has given one.
    token: str = ""
    #: How many pages ahead the next cut should be. 0 if the server's order cannot be relied on.
    stride: int = _STRIDE_GROWTH
    #: Whether `after` is a cut, and so most likely no key.
    is_guess: bool = False

    @classmethod
    def parse(cls, cursor: str) -> KeyRange:
        if cursor == UNSPLIT:
            return cls(stride=0)
        return cls(*json.loads(cursor)) if cursor else cls()

    @property
    def cursor(self) -> str:
        return json.dumps(self)

    def halves(self, previous_keys: list[str], prefix: str) -> tuple[str, ...]:
        """Cut this range, which follows those keys, into two cursors. Empty if it seems short."""
        # A server may refuse to start at a name without the prefix, so only the rest is guessed.
        sample = [key[len(prefix) :] for key in (*previous_keys[::32], previous_keys[-1])]
        limit = self.last[len(prefix) :]
        cut = prefix + _guess_key_ahead(sample, limit, self.stride)
        if cut <= self.after or (self.last and cut >= self.last):
            return ()
        stride = self.stride * _STRIDE_GROWTH
        lower = self._replace(last=cut, stride=stride)
        upper = KeyRange(cut, self.last, "", stride, is_guess=True)
        return lower.cursor, upper.cursor


def _guess_key_ahead(sample: list[str], limit: str, pages: int) -> str:
    """Guess the key that is so many pages ahead, or halfway to `limit` if that is nearer.

    `sample` has keys of one page, from its first to its last. They are read as numbers, in which
    each place has the digits that it seems to use. A page from "img/0999" to "img/1999" spans
    1,000, so four pages ahead is "img/5999". The result is "" if `limit` is too near for a cut.
    """
    first = sample[0].encode()
    last = sample[-1].encode()
    # Three places after the common beginning are precise enough for a guess.
    width = len(os.path.commonprefix([first, last])) + 3  # noqa: RUF071

    def padded(key: str) -> bytes:
        return key.encode()[:width].ljust(width)

    known = [*sample, limit] if limit else sample
    places = [_digits_like(set(column)) for column in zip(*map(padded, known), strict=True)]
    position = _to_number(padded(sample[-1]), places)
    page_span = position - _to_number(padded(sample[0]), places)
    end = _to_number(padded(limit), places) if limit else math.prod(map(len, places))
    room = end - position
    if limit and room < _FEWEST_PAGES_TO_CUT * page_span:
        return ""
    guess = _from_number(position + min(pages * page_span, room // 2), places)
    return guess.decode(errors="ignore").rstrip()


def _digits_like(seen: set[int]) -> list[int]:
    """Return in order the bytes that one place of a key may have, given those seen there."""
    classes = [members for members in _BYTE_CLASSES if seen & members]
    return sorted(seen.union(*classes))


def _to_number(name: bytes, places: list[list[int]]) -> int:
    number = 0
    for digits, byte in zip(places, name, strict=True):
        number = number * len(digits) + digits.index(byte)
    return number


def _from_number(number: int, places: list[list[int]]) -> bytes:
    backwards = []
    for digits in reversed(places):
        number, index = divmod(number, len(digits))
        backwards.append(digits[index])
    return bytes(reversed(backwards))
