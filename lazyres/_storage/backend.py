"""The interface of a backend, and the values and errors that it answers with."""

from __future__ import annotations

import abc
import binascii
import errno
import functools
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from lazyres._os.memory import memory_limit
from lazyres._runtime.errors import warn_once
from lazyres._storage.retry import RetryPolicy, server_of
from lazyres._stored import public

# Some web servers answer every path with the same page, whose links then lead ever deeper.
_MAX_FOLDER_DEPTH = 200
_MAX_UNSIZED_BYTES = 8 << 30
# Any process can hold this much, so a smaller object needs no look at the limits.
_SMALL_OBJECT_BYTES = 16 << 20

# What servers put around an ETag, or leave out. Some escape the quotes twice in a listing.
_ETAG_WRAPPING = re.compile(r'^W/|"|&quot;|&#34;')
# An MD5, and for a multipart upload the number of its parts.
_HEX_ETAG = re.compile(r"[0-9A-Fa-f]{32}(-\d+)?")

_ALGORITHMS = ("crc64nvme", "crc32", "crc32c", "sha256", "sha1", "md5", "sha512")
# The headers that hold one checksum, each with its algorithm.
_SINGLE_HEADERS = {f"x-amz-checksum-{name}": name for name in _ALGORITHMS} | {"content-md5": "md5"}
# The headers that hold a list, such as "crc32c=n03x6A==, md5=..." or "sha-256=:...:".
_LIST_HEADERS = ("x-goog-hash", "repr-digest", "content-digest", "digest")
_LIST_ITEM = re.compile(r"([\w-]+)=:?([\w+/]+=+)")
_CHECKSUM_HEADERS = {*_SINGLE_HEADERS, *_LIST_HEADERS}
# For each CRC, anycrc's name for it and its size in bytes.
_CRCS = {"crc32": ("CRC32", 4), "crc32c": ("CRC32C", 4), "crc64nvme": ("CRC64-NVME", 8)}


class Backend(abc.ABC):
    """The objects below one root. A key follows the root directly, so a file has the key "".

    A backend is thread-safe, makes one attempt for each call, and knows nothing of turns. It raises
    `Transient` where another attempt may succeed. It gives up after `timeout` silent seconds.
    """

    #: The root as messages show it, free of secrets.
    name: str

    #: The root on its endpoint, for cache keys. It may hold a secret: hash it, never show it.
    identity: str
    #: Whether `identity` is a path, at which each machine may have other data.
    is_on_disk = False
    #: The root's inode, if it is a cached path. It is a part of the cache's key, since machines
    #: that share a cache may each have a copy at that path.
    inode: int | None = None
    #: Credentials that the backend has found by itself, as in a file. The cache hashes them to
    #: tell accounts apart. Never show them.
    login = ""

    policy = RetryPolicy()
    #: Whether a slow GET may be sent again, where the backend can do that.
    hedge = True
    #: When the dataset was built, by `time.perf_counter_ns`. It is equal in all its workers.
    since = 0
    #: Whether `get` itself adds a body's length to `traffic`. If not, the reader adds it.
    counts_bytes = False
    #: Whether the version must be asked for in a request of its own, since `get` does not learn it.
    must_ask_version = False
    #: Whether a read can insist on a listed version. If not, that can only confirm a cached one.
    lists_readable_versions = True
    #: How many pages of a listing may be asked for side by side.
    pages_at_once = 8
    #: After a download in parallel ranges has failed, large objects come on one connection until
    #: this time of `time.monotonic`.
    no_splitting_until = 0.0

    @functools.cached_property
    def server(self) -> str:
        """Equal for all backends whose requests go to one server."""
        return server_of(self.identity)

    @abc.abstractmethod
    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        """Fetch the bytes `[start:stop]`, where `0 <= start < stop`, or raise `NoSuchObject`.

        `version` is the one that the reader expects, and will compare with the part's.
        """

    @abc.abstractmethod
    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        """Fetch a page of the keys that start with `prefix`. The first page has the cursor ""."""

    def is_empty(self, timeout: float | None) -> bool:
        """Whether it is certain that there is nothing below the root."""
        page = self.list("", "", timeout)
        return not page.objects and not page.cursors

    def stat(self, key: str, timeout: float | None) -> Version:
        """Ask for the object's current version, or raise `NoSuchObject`."""
        part = self.get(key, 0, 1, None, timeout)
        part.close()
        return part.version

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        """As `stat`, by a conditional request where there is one. Gives `known` if that holds."""
        return self.stat(key, timeout)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        """Whether two versions that are unequal still stand for the same content."""
        return False

    def is_listed_as(self, known: Version, listed: Version) -> bool:
        """Whether a version from a listing, which tells less, is `known`. It makes no request."""
        return known.size == listed.size and is_same_etag(known.tag, listed.tag)


class TreeBackend(Backend):
    """A backend whose keys are paths. A page is one folder, and its cursor is the folder's key."""

    @abc.abstractmethod
    def children(self, folder: str, timeout: float | None) -> Iterable[tuple[str, Version | None]]:
        """List the names in a folder such as "" or "a/b/". A subfolder's name ends in "/"."""

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        folder = cursor or folder_of(prefix)
        if folder.count("/") > _MAX_FOLDER_DEPTH:
            raise OSError(f"The folders of {self.name} have no end: {folder[:80]}...")
        page = Page({}, [])
        if leads_out(folder):
            return page

        try:
            children = list(self.children(folder, timeout))
        except NoSuchObject:
            if cursor or not folder:  # a folder that its parent has listed, or the root
                raise OSError(f"{self.name}{folder} cannot be listed: it is not found.") from None
            # A prefix may well name no folder. This raises if the root is not found either.
            self.list("", "", timeout)
            return page

        for name, version in children:
            key = folder + name
            if not key.startswith(prefix):
                continue
            if key.endswith("/"):
                page.cursors.append(key)
            else:
                page.objects[key] = version
        return page


def folder_of(prefix: str) -> str:
    """The prefix up to and including its last "/"."""
    return prefix[: prefix.rfind("/") + 1]


def leads_out(key: str) -> bool:
    """Whether a key, read as a path, may leave its root."""
    return ".." in key and ".." in key.split("/")


def leads_out_by_either_slash(key: str) -> bool:
    """Windows takes a backslash for a slash, and a remote filesystem may have Windows behind it."""
    return leads_out(key.replace("\\", "/"))


class Version(NamedTuple):
    """What tells one content of an object from another."""

    size: int
    #: An ETag, a modification time or the like. Empty if the backend did not learn one.
    tag: str
    #: Further evidence, such as a time of change, for the backend's own `is_same`.
    changed: str = ""


def is_same_etag(one: str, other: str) -> bool:
    """Whether two tags differ only as a store's listings and headers may spell one ETag."""
    return one == other or bare_etag(one) == bare_etag(other)


def bare_etag(tag: str) -> str:
    bare = _ETAG_WRAPPING.sub("", tag)
    return bare.lower() if _HEX_ETAG.fullmatch(bare) else bare


#: The version in the answer to a range that starts past an object's end.
PAST_THE_END = Version(0, "")


class Part(NamedTuple):
    """Bytes of an object, with the version of the whole."""

    data: bytes
    version: Version
    #: Of the whole object, if all of it was asked for and the server states one.
    checksum: Checksum | None = None

    @property
    def length(self) -> int:
        return len(self.data)

    def close(self) -> None:
        """Give up any bytes that have not arrived."""


class OpenPart(Part):
    """A part with more bytes to come after `data`. The reader receives them, and then closes it."""

    #: Whether the version is sure to tell any change, so that ranges may be fetched side by side.
    may_split: bool

    def read_into(self, target: memoryview) -> int:
        """Receive at least one more byte, or raise `Transient`."""
        raise NotImplementedError


class Page(NamedTuple):
    """One step of a listing."""

    #: Keys in any order, each with its version if the listing tells it at no further cost.
    objects: dict[str, Version | None]
    #: A cursor for each page that follows from this one.
    cursors: list[str]
    #: The remaining keys, cut into two ranges. The reader lists these side by side in the place of
    #: `cursors`, if it has idle connections.
    halves: tuple[str, ...] = ()
    #: A key that the server has sent, but that should be the first of another page. If it is not,
    #: keys were skipped, and the reader lists again from `UNSPLIT`.
    left_over: str | None = None


class StartOver(Exception):
    """`list` raises this if listing in halves may have skipped keys.

    That is so if the server does not sort its keys, or cannot start after a name that is no key.
    """


#: The cursor of the first page after a `StartOver`. No page from there on has halves.
UNSPLIT = "unsplit"


@public
class ChangedError(OSError):
    """A file was replaced between two reads that must see the same version.

        try:
            row = dataset[i]
        except lazyres.ChangedError:
            lazyres.close(dataset)

    It is raised in the place of data that might mix two versions. `lazyres.close(dataset)` moves
    the dataset on to the new one.
    """


class RangesIgnored(OSError):
    """The server sent other bytes than the range that was asked for."""


class NoSuchObject(FileNotFoundError):
    """The source has answered that a key names nothing. Only this counts as a missing key.

    A plain `FileNotFoundError` may just as well be about a CA bundle or an unmounted disk.
    """


def changed_error(name: str) -> ChangedError:
    return ChangedError(
        f"{name} changed while it was being read. Leave it alone during a run, or call "
        "lazyres.close(dataset) to open the new version."
    )


def ranges_ignored(name: str) -> RangesIgnored:
    return RangesIgnored(
        f"The server of {name} ignores range requests. Use one that answers them, or a local copy."
    )


def out_of_memory(name: str, problem: str) -> OSError:
    return OSError(errno.ENOMEM, f"{name} does not fit in memory: {problem}. Read it in ranges.")


def require_memory(name: str, size: int) -> None:
    """Refuse a body of a stated size that no allocation could back with real memory."""
    if size > _SMALL_OBJECT_BYTES and size > memory_limit():
        raise out_of_memory(name, f"its server states {size:,} bytes")


def unsized_limit() -> int:
    """The most bytes of an object whose size shows only once it has been received or unpacked."""
    return min(_MAX_UNSIZED_BYTES, memory_limit() // 2)


def unsized_too_long(name: str) -> OSError:
    return OSError(f"{name} has no stated length, and goes on after {unsized_limit():,} bytes.")


def missing(name: str) -> NoSuchObject:
    return NoSuchObject(errno.ENOENT, "No such object", name)


def source_absent(problem: str) -> FileNotFoundError:
    """The error for a whole store or disk. EIO tells `max_failures` that it is no bad sample."""
    return FileNotFoundError(errno.EIO, problem)


def nothing_below(name: str) -> FileNotFoundError:
    return source_absent(
        f"There is nothing below {name}. Check its spelling, and that its bucket or disk is there."
    )


class Checksum(NamedTuple):
    algorithm: str
    #: In base64.
    value: str

    def matches(self, data: bytes) -> bool:
        """Whether the data has this checksum. True also if the checksum cannot be computed."""
        digest = _digest_function(self.algorithm)
        if digest is None:
            return True
        return binascii.b2a_base64(digest(data), newline=False) == self.value.encode()


def stated_checksum(headers: Mapping[str, str]) -> Checksum | None:
    """Pick one of the checksums in a response's headers, whose names are in lower case."""
    if headers.get("x-goog-stored-content-encoding") == "gzip":
        return None  # Google unpacks the object on the way, but states the packed one's checksum
    for header in _CHECKSUM_HEADERS.intersection(headers):
        value = headers[header]
        if header in _LIST_HEADERS:
            for name, listed in _LIST_ITEM.findall(value):
                algorithm = name.lower().replace("-", "")
                if algorithm in _ALGORITHMS:
                    return Checksum(algorithm, listed)
        # The base64 of a plain checksum ends in padding. A value such as "AAAAAA==-3" is made of
        # the checksums of an upload's three parts, and cannot be computed without their sizes.
        elif value.endswith("="):
            return Checksum(_SINGLE_HEADERS[header], value)
    return None


def crc32(data: bytes, before: int = 0) -> int:
    """As `zlib.crc32`, and three times as fast if anycrc is installed."""
    return _crc32_function()(data, before)


@functools.cache
def _crc32_function() -> Callable[[bytes, int], int]:
    try:
        import anycrc
    except ModuleNotFoundError:
        return zlib.crc32
    function: Callable[[bytes, int], int] = anycrc.Model("CRC32").calc
    return function


@functools.cache
def _digest_function(algorithm: str) -> Callable[[bytes], bytes] | None:
    """The function that computes a checksum, or None if that takes a missing package."""
    if algorithm not in _CRCS:
        return lambda data: hashlib.new(algorithm, data, usedforsecurity=False).digest()
    model, size = _CRCS[algorithm]
    try:
        import anycrc

        crc = anycrc.Model(model).calc
    except ModuleNotFoundError:
        if algorithm != "crc32":
            warn_once(f"{model} checksums are not verified. To verify them: pip install anycrc")
            return None
        crc = zlib.crc32
    return lambda data: int.to_bytes(crc(data), size, "big")
