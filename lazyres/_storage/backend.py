"""What every backend offers, and the values and errors that it answers with.

The checksums that servers state in their response headers.
"""

import abc
import binascii
import errno
import functools
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from lazyres._runtime.errors import warn_once
from lazyres._storage.retry import RetryPolicy
from lazyres._stored import public

_ALGORITHMS = ("crc64nvme", "crc32", "crc32c", "sha256", "sha1", "md5", "sha512")
_SINGLE = {f"x-amz-checksum-{name}": name for name in _ALGORITHMS} | {"content-md5": "md5"}
_LISTS = ("x-goog-hash", "repr-digest", "content-digest", "digest")
_HEADERS = {*_SINGLE, *_LISTS}
_LISTED = re.compile(r"([\w-]+)=:?([\w+/]+=+)")
_CRCS = {"crc32": ("CRC32", 4), "crc32c": ("CRC32C", 4), "crc64nvme": ("CRC64-NVME", 8)}


class Checksum(NamedTuple):
    algorithm: str
    #: In base64.
    value: str

    def matches(self, data: bytes) -> bool:
        digest = _digester(self.algorithm)
        return digest is None or binascii.b2a_base64(digest(data)) == f"{self.value}\n".encode()


def stated_checksum(headers: Mapping[str, str]) -> Checksum | None:
    """One of the checksums in a response's headers, whose names are in lower case."""
    if headers.get("x-goog-stored-content-encoding") == "gzip":
        return None  # Google unpacks such an object on the way, and states the stored one's
    for header in _HEADERS.intersection(headers):
        value = headers[header]
        if header in _LISTS:
            for name, listed in _LISTED.findall(value):
                if (algorithm := name.lower().replace("-", "")) in _ALGORITHMS:
                    return Checksum(algorithm, listed)
        # The base64 of each ends in padding. A value such as "AAAAAA==-3" is made of the checksums
        # of an upload's three parts, and cannot be computed without their sizes.
        elif value[-1:] == "=":
            return Checksum(_SINGLE[header], value)
    return None


@functools.cache
def _digester(algorithm: str) -> Callable[[bytes], bytes] | None:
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


# Some web servers answer every path with the same page, whose links then lead ever deeper.
_DEEPEST = 200


class Version(NamedTuple):
    """What tells one content of an object from another."""

    size: int
    #: An ETag, a modification time or the like. Empty if the backend did not learn one.
    tag: str
    #: Further evidence, for the backend's own `is_same`: a time of change, say.
    changed: str = ""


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
    """A large part whose `data` is empty: the reader receives its bytes, and then closes it."""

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
    #: Two cursors that together stand for a single one of `cursors`, to be listed side by side.
    halves: tuple[str, ...] = ()
    #: A key that this page has left to another page. If none has it, keys were skipped.
    left_over: str | None = None


class StartOver(Exception):
    """Halves may have left keys out: the server is not sorted, or cannot start at any name."""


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


def changed(name: str) -> ChangedError:
    return ChangedError(
        f"{name} changed while it was being read. Leave it alone during a run, or call "
        "lazyres.close(dataset) to open the new version."
    )


class RangesIgnored(OSError):
    """The server sent other bytes than the range that was asked for."""


def ranges_ignored(name: str) -> RangesIgnored:
    return RangesIgnored(
        f"The server of {name} ignores range requests. Use one that answers them, or a local copy."
    )


class NoSuchObject(FileNotFoundError):
    """The source has answered that a key names nothing. Only this counts as a missing key.

    A plain `FileNotFoundError` may just as well be about a CA bundle or an unmounted disk.
    """


def missing(name: str) -> NoSuchObject:
    return NoSuchObject(errno.ENOENT, "No such object", name)


def source_absent(problem: str) -> FileNotFoundError:
    """For a whole store, or a disk below it. EIO tells `max_failures` that it is no bad sample."""
    return FileNotFoundError(errno.EIO, problem)


def nothing_below(name: str) -> FileNotFoundError:
    return source_absent(
        f"There is nothing below {name}. Check its spelling, and that its bucket or disk is there."
    )


class Backend(abc.ABC):
    """The objects below one root. A key follows the root directly, so a file has the key "".

    A backend is thread-safe, makes one attempt for each call, and knows nothing of turns. It raises
    `Transient` where another attempt may succeed. `timeout` is the seconds of silence to bear.
    """

    #: The root as messages show it, free of secrets.
    name: str
    #: The root on its endpoint, for cache keys. It may hold a secret: hash it, never show it.
    identity: str
    #: Credentials that the backend has found by itself, as in a file. Never show them.
    login = ""
    policy = RetryPolicy()
    #: Whether a slow GET may be sent again, where the backend can do that.
    hedge = True
    #: Whether `get` adds to the traffic's bytes, ahead of the body. Else the reader does, after it.
    counts_bytes = False
    #: Whether the version must be asked for in a request of its own, since `get` does not learn it.
    must_ask_version = False
    #: How many pages of a listing may be asked for side by side.
    pages_at_once = 8
    #: Large objects come on one connection until this time of `time.monotonic`.
    no_splitting_until = 0.0

    @abc.abstractmethod
    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        """The bytes `[start:stop]`, where `0 <= start < stop`, or `NoSuchObject`.

        `version` is the one that the reader expects, and will compare with the part's.
        """

    @abc.abstractmethod
    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        """A page of the keys that start with `prefix`. The first page has the cursor ""."""

    def is_empty(self, timeout: float | None) -> bool:
        """Whether it is certain that there is nothing below the root."""
        page = self.list("", "", timeout)
        return not page.objects and not page.cursors

    def stat(self, key: str, timeout: float | None) -> Version:
        """The object's current version, or `NoSuchObject`."""
        (part := self.get(key, 0, 1, None, timeout)).close()
        return part.version

    def confirm(self, key: str, known: Version, timeout: float | None) -> Version:
        """As `stat`, by a conditional request where there is one. `known` if that still holds."""
        return self.stat(key, timeout)

    def is_same(self, key: str, old: Version, new: Version) -> bool:
        """Whether two unequal versions stand for the same content all the same."""
        return False


class TreeBackend(Backend):
    """A backend whose keys are paths. It lists one folder a page."""

    @abc.abstractmethod
    def children(self, folder: str, timeout: float | None) -> Iterable[tuple[str, Version | None]]:
        """The names in a folder such as "" or "a/b/". A subfolder's name ends in "/"."""

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        page, folder = Page({}, []), cursor or prefix[: prefix.rfind("/") + 1]
        if folder.count("/") > _DEEPEST:
            raise OSError(f"The folders of {self.name} have no end: {folder[:80]}...")
        try:
            children = [] if leads_out(folder) else [*self.children(folder, timeout)]
        except NoSuchObject:
            if cursor or not folder:  # the root, or a folder that its parent has listed
                raise OSError(f"{self.name}{folder} cannot be listed: it is not found.") from None
            self.list("", "", timeout)  # which raises if the root is not found either
            return page
        for name, version in children:
            if (key := folder + name).startswith(prefix):
                if key.endswith("/"):
                    page.cursors.append(key)
                else:
                    page.objects[key] = version
        return page


def leads_out(key: str) -> bool:
    """Whether a key, read as a path, may leave its root."""
    return ".." in key and ".." in key.split("/")
