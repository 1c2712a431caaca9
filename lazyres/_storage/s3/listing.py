"""Parsing a listing's entries in a tenth of the time that botocore takes for them.

Cutting a bucket's listing into ranges of keys, for which nothing is known but the last page.

S3 lists in order, from any name on. So any name will do as a cut, and a bad one only costs a page.
"""

from __future__ import annotations

import json
import math
import os
import re
from typing import Any, NamedTuple

from lazyres._storage.backend import UNSPLIT
from lazyres._storage.s3.retries import OneAttempt, current_retries

# Where a sample of keys has one byte of a class, other keys are expected to have the rest: digits,
# capitals, small letters, and the later and first bytes of a character in UTF-8.
_CLASSES = [
    frozenset(range(first, last + 1))
    for first, last in (b"09", b"AZ", b"az", b"\x80\xbf", b"\xc2\xf4")
]
# Each cut wastes part of a page, so a shorter range is left whole.
_FEWEST_PAGES = 6
_GROWTH = 4


class KeyRange(NamedTuple):
    """The keys above `after`, up to and including `last`. As text, it is a listing's cursor."""

    after: str = ""
    #: Empty for the end of the bucket.
    last: str = ""
    #: The server's own name for the place of `after`, once it has given one.
    token: str = ""
    #: How many pages on the next cut should be. 0 if the server's order cannot be relied on.
    stride: int = _GROWTH
    #: Whether `after` is a cut, and so most likely no key.
    is_guess: bool = False

    @classmethod
    def parse(cls, cursor: str) -> KeyRange:
        return cls(stride=0) if cursor == UNSPLIT else cls(*json.loads(cursor or "[]"))

    @property
    def cursor(self) -> str:
        return json.dumps(self)

    def halves(self, page: list[str], prefix: str) -> tuple[str, ...]:
        """Two cursors for this range, which follows the sorted `page`. Empty if it seems short."""
        # A server may refuse to start at a name without the prefix.
        *sample, limit = (key[len(prefix) :] for key in (*page[::32], page[-1], self.last))
        cut = prefix + _name_ahead(sample, limit, self.stride)
        if cut <= self.after or (self.last and cut >= self.last):
            return ()
        stride = self.stride * _GROWTH
        lower = self._replace(last=cut, stride=stride)
        return lower.cursor, KeyRange(cut, self.last, "", stride, is_guess=True).cursor


def _name_ahead(sample: list[str], limit: str, pages: int) -> str:
    """A guess at the key that is so many pages on, or halfway to `limit` if that is nearer.

    `sample` has keys of a page, from its first to its last. They are read as numbers, in which each
    place has the digits that it seems to use. A page from "img/0999" to "img/1999" spans 1,000, so
    four pages on is "img/5999".
    """
    names = [name.encode() for name in (*sample, limit or sample[-1])]
    length = len(os.path.commonprefix([names[0], names[-2]])) + 3  # noqa: RUF071
    names = [name[:length].ljust(length) for name in names]
    places = [
        sorted(seen.union(*(kind for kind in _CLASSES if seen & kind)))
        for seen in map(set, zip(*names, strict=True))
    ]

    def number(name: bytes) -> int:
        value = 0
        for digits, byte in zip(places, name, strict=True):
            value = value * len(digits) + digits.index(byte)
        return value

    here = number(names[-2])
    step = here - number(names[0])
    room = (number(names[-1]) if limit else math.prod(map(len, places))) - here
    if limit and room < _FEWEST_PAGES * step:
        return ""
    value, name = here + min(step * pages, room // 2), bytearray()
    for digits in reversed(places):
        value, digit = divmod(value, len(digits))
        name.append(digits[digit])
    return name[::-1].decode(errors="ignore").rstrip()


# Keys come percent-encoded, so XML has nothing to escape in them.
_KEY, _ETAG = (re.compile(rf"<{tag}>([^<&\r]+)</{tag}>") for tag in ("Key", "ETag"))
_SIZE = re.compile(r"<Size>(\d+)</Size>")


def parse_entries_quickly(client: Any) -> None:
    """For the backend's own listings. A user's call gets all that botocore makes of an entry."""
    # With this wildcard it runs before botocore's check of a page, which parses all of it too.
    client.meta.events.register("before-parse.*.ListObjectsV2", _take_entries)


def _take_entries(
    response_dict: dict[str, Any],
    customized_response_dict: dict[str, Any],
    **_: Any,
) -> None:
    """botocore still parses the rest of the page, and all of one that is out of the ordinary."""
    if response_dict["status_code"] != 200 or not isinstance(current_retries.get(), OneAttempt):
        return
    body: bytes = response_dict["body"]
    start, stop = body.find(b"<Contents>"), body.rfind(b"</Contents>") + len(b"</Contents>")
    text = body[start:stop].decode("latin-1").replace("&quot;", '"').replace("&#34;", '"')
    keys, sizes, tags = _KEY.findall(text), _SIZE.findall(text), _ETAG.findall(text)
    count = text.count("</Contents><Contents>") + 1
    is_plain = text.isascii() and "<!" not in text and text.count("<Contents") == count
    if is_plain and len(keys) == len(sizes) == len(tags) == count:
        response_dict["body"] = body[:start] + body[stop:]
        customized_response_dict["Contents"] = [
            {"Key": key, "Size": int(size), "ETag": tag}
            for key, size, tag in zip(keys, sizes, tags, strict=True)
        ]
