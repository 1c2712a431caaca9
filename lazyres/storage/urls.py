"""Telling paths from URLs, and showing a URL safely."""

import os
import re

# On Windows the slash before a drive, as in file:///C:/data, is no part of the path.
_DRIVE = "(?:/(?=[A-Za-z]:))?" if os.name == "nt" else ""
_LOCAL_SCHEME = re.compile(rf"\A(?:file|local):(?://|(?=/)){_DRIVE}")


def is_local(path_or_url: str | os.PathLike[str]) -> bool:
    text = os.fspath(path_or_url)
    return "://" not in text or bool(_LOCAL_SCHEME.match(text))


def local_path(path_or_url: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(_LOCAL_SCHEME.sub("", os.fspath(path_or_url))))


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def without_secrets(url: str) -> str:
    """A URL fit for a message: no password, and no query, which may hold a signature."""
    url = re.sub(r"(?<=://)[^/]*@", "", url)
    return re.sub(r"(\bhttps?://[^?]*)\?.*", r"\1", url)
