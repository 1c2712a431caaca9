"""What all remote reads share: safe names for URLs, byte ranges, and a file that has changed."""

from __future__ import annotations

import re
import sys


class ChangedError(OSError):
    """A file was replaced between two reads that must see the same version."""

    @classmethod
    def of(cls, name: str) -> ChangedError:
        return cls(
            f"{name} changed while it was being read. Leave it alone during a run, or call "
            "lazyres.close(dataset) to open the new version."
        )


def without_secrets(url: str) -> str:
    """A URL fit for a message: no password, and no query, which may hold a signature."""
    url = re.sub(r"(?<=://)[^/]*@", "", url)
    return re.sub(r"(\bhttps?://[^?]*)\?.*", r"\1", url)


def follow_gevents_ssl() -> None:
    """Mend libraries that were imported before gevent patched `ssl`, as with gunicorn's --preload.

    The class that they hold on to recurses for ever when one of its options is set.
    """
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and monkey.is_module_patched("ssl"):
        for name in ("botocore.httpsession", "urllib3.util.ssl_"):
            if name in sys.modules:
                vars(sys.modules[name])["SSLContext"] = sys.modules["ssl"].SSLContext


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def parse_content_range(header: str | None) -> tuple[int, int, int] | None:
    """The start, the stop and the whole size in a `Content-Range` header."""
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", header or "")
    return (int(found[1]), int(found[2]) + 1, int(found[3])) if found else None


def checked_size(
    name: str, start: int, stop: int | None, content_range: str | None, length: int
) -> int:
    """The whole file's size, after checking that an answer holds the range that was asked for."""
    first, last, size = parse_content_range(content_range) or (0, length, length)
    if (first, last, length) != (start, size if stop is None else min(stop, size), last - first):
        raise OSError(
            f"The server of {name} ignores range requests: it sent bytes {first} to {last} for "
            f"{range_header(start, stop)}. Use a server that supports them, or a local copy."
        )
    return size
