"""Which steps of a path may be archives. Only the source can tell whether one is a file."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from lazyres._storage.urls import is_local, is_web, local_path

_ENDINGS = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_CHECKPOINTS = (".pth.tar", ".pt.tar")
_ENDING = "|".join(map(re.escape, _ENDINGS))
# A user who names one of the other kinds is told that it cannot be read.
_NAMED_ARCHIVE = re.compile(rf"(?:{_ENDING}|\.7z|\.rar|\.tar\.zst)(?=/)", re.IGNORECASE)
_ENDS_STEP = re.compile(rf"(?:{_ENDING})(?=/)", re.IGNORECASE)
# fsspec reads a chain of URLs as it is told. An IPv6 address may hold "::" too.
_CHAIN = re.compile(r"::(?![\w:.]*\])")
_SCHEME_AND_SERVER = re.compile(r"[\w+]+://[^/]*")


def is_archive_name(key: str) -> bool:
    """Whether `archives=True` shows the file with this key as a folder."""
    name = key.rpartition("/")[2].lower()
    # macOS puts "._x.zip" beside "x.zip".
    return name.endswith(_ENDINGS) and not name.endswith(_CHECKPOINTS) and name[:2] != "._"


def cuts_of_key(key: str) -> Iterator[tuple[str, str]]:
    """Each start of the key that has an archive's name, with the rest. The shortest comes first."""
    if "/" not in key:
        return
    for found in _ENDS_STEP.finditer(key):
        start = key[: found.end()]
        if is_archive_name(start):
            yield start, key[found.end() + 1 :]


def cuts_of_path(path: str, first: int = 0) -> Iterator[tuple[str, str]]:
    """As `cuts_of_key`, for what a user has named. No start ends before the position `first`."""
    for found in _NAMED_ARCHIVE.finditer(path, first):
        yield path[: found.end()], path[found.end() + 1 :]


def cuts_of_url(url: str, is_folder: bool) -> Iterator[tuple[str, str]]:
    """Each URL of an archive that this one may lead into, with the path inside that."""
    if _CHAIN.search(url):
        return
    path = url
    query = ""
    if is_web(url):
        path = url.partition("?")[0]
        query = url.removeprefix(path)
    elif is_local(url):
        path = local_path(url)
    with_slashes = path.replace(os.sep, "/") if is_local(url) else path
    if is_folder:
        with_slashes += "/"
    server = _SCHEME_AND_SERVER.match(path)
    for start, rest in cuts_of_path(with_slashes, server.end() if server else 0):
        yield path[: len(start)] + query, unquote(rest) if is_web(url) else rest
