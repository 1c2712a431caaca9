"""Both ends of `lazyres://HOST:PORT/path`: the backend that reads it, and the folder it asks."""

import bisect
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import secrets
import stat
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from lazyres._fields.factory import shared
from lazyres._os.confined import (
    OpenFolder,
    is_link,
    is_special,
    leads_back,
    open_file_below,
    open_folder_below,
    status_in,
)
from lazyres._os.files import fstat
from lazyres._remote.client import Client, NoAnswer
from lazyres._remote.protocol import RemoteError, ServerFull, resolve_key
from lazyres._remote.server import ReadOnlyObject
from lazyres._remote.sockets import FOREVER, parse_address
from lazyres._storage.assembly import BrokenPart, range_length
from lazyres._storage.backend import (
    Backend,
    Page,
    Part,
    Version,
    changed_error,
    folder_of,
    leads_out,
    missing,
    require_memory,
)
from lazyres._storage.folder import read_range
from lazyres._storage.retry import RetryPolicy, Transient
from lazyres._storage.urls import without_secrets

#: The server holds each reply in memory, so a large file or listing comes in pieces of these sizes.
MAX_READ_BYTES = 4 << 20
PAGE_NAMES = 10_000
# What a client takes. A page has room for paths of 4 KiB, the longest that Linux opens.
_MAX_REPLY_BYTES = {"get_file_range": 8 << 20, "list_file_page": 64 << 20}
_MAX_TAG_LENGTH = 256
# A page also ends by time, since a cold network disk takes milliseconds for each name.
_PAGE_SECONDS = 1.0
# Before its first page, the server reads all the names in a folder, which may be millions. So a
# listing's timeout is this many times a read's.
_LISTING_TIMEOUT_FACTOR = 3

# The protocol carries only plain tuples.
#: A file's size and tag.
_FileVersion: TypeAlias = tuple[int, str]
#: Paths with their versions, and the `after` of the next page, which is "" at the end.
FilePage: TypeAlias = tuple[dict[str, _FileVersion], str]
#: A path, with its version if it is a regular file.
_Found: TypeAlias = tuple[str, _FileVersion | None]


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    unknown = sorted(options.keys() - {"authkey"})
    if unknown:
        raise TypeError(f"A lazyres:// URL takes the option authkey, but not {', '.join(unknown)}.")
    endpoint, root = _parse_url(url)
    if is_folder and root:
        root = root.rstrip("/") + "/"
    key = resolve_key(options.get("authkey"))
    with shared((Client, endpoint, key), lambda: Client(endpoint, key)) as client:
        yield ServedBackend(client, root)


def _parse_url(url: str) -> tuple[tuple[str, int], str]:
    """The server's host and port, and the path below its folder."""
    address, _, path = url.removeprefix("lazyres://").partition("/")
    if "@" not in address and not _is_outside(path):
        with contextlib.suppress(ValueError):
            return parse_address(address), path
    raise ValueError(
        f"{without_secrets(url)} is not of the form lazyres://HOST:PORT/path. The path is "
        "relative to the served folder, and the key goes in LAZYRES_AUTHKEY or `authkey`."
    )


def _is_outside(path: str) -> bool:
    """Whether a path is absolute or has `..`, and so may name something outside its root."""
    return path.startswith("/") or leads_out(path)


class ServedBackend(Backend):
    """The client's end. Its keys are the paths below `root` in a `ServedFolder`."""

    # About a minute, as for `rpc_ref`: enough for a server or a tunnel to be restarted.
    policy = RetryPolicy(attempts=40, timeout=20.0, deadline=80.0)

    def __init__(self, client: Client, root: str) -> None:
        self._client = client
        self._root = root
        self.name = f"lazyres://{client.peer}/{root}"
        self.identity = self.name

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        first = self._get_piece(key, start, stop, timeout)
        end = start + range_length(first.version, start, stop)
        if start + len(first.data) >= end:
            return first
        if version is not None and version != first.version:
            return first  # the reader will refuse this version, so the rest is of no use
        require_memory(self.name + key, end - start)
        return self._get_rest(key, first, start, end, timeout)

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        """A cursor is the listing's id, a space, and the path that the page starts after."""
        folder = folder_of(prefix)
        if _is_outside(folder):
            return Page({}, [])
        if cursor:
            listing_id, _, after = cursor.partition(" ")
        else:
            listing_id = secrets.token_hex(8)
            after = ""
        if timeout is not None:
            timeout *= _LISTING_TIMEOUT_FACTOR

        arguments = (self._root + prefix, after, listing_id)
        match self._call("list_file_page", arguments, prefix, timeout):
            case (dict(files), str(next_after)):
                page = Page({}, [])
                for path, version in files.items():
                    if not isinstance(path, str) or not path.startswith(self._root + prefix):
                        raise self._bad_reply(prefix, "a path that was not asked for")
                    key = path.removeprefix(self._root)
                    page.objects[key] = self._parse_version(version, prefix)
                if next_after:
                    page.cursors.append(f"{listing_id} {next_after}")
                return page
            case None if folder and not cursor:  # a prefix in a subfolder that does not exist
                return Page({}, [])
            case None:
                raise OSError(f"{self.name} cannot be listed: it is not found.")
        raise self._serves_no_files()

    def _get_piece(self, key: str, start: int, stop: int | None, timeout: float | None) -> Part:
        """As much of the range as one reply holds."""
        if _is_outside(key):
            raise missing(self.name + key)
        match self._call("get_file_range", (self._root + key, start, stop), key, timeout):
            case (bytes(data), size, tag):
                return Part(data, self._parse_version((size, tag), key))
            case None:
                raise missing(self.name + key)
        raise self._serves_no_files()

    def _get_rest(self, key: str, first: Part, start: int, end: int, timeout: float | None) -> Part:
        """All of `[start:end]`, given its first piece. If one fails, the reader resumes there."""
        body = io.BytesIO()  # whose `getvalue` makes no copy
        position = start + body.write(first.data)
        piece = first
        while piece.data and position < end:
            try:
                piece = self._get_piece(key, position, end, timeout)
            except Transient as failure:
                return BrokenPart(Part(body.getvalue(), first.version), end - start, failure)
            if piece.version != first.version:
                raise changed_error(self.name + key)
            position += body.write(piece.data)
        return Part(body.getvalue(), first.version)

    def _parse_version(self, sent: object, key: str) -> Version:
        match sent:
            case (int(size), str(tag)) if 0 <= size < 2**63:
                if len(tag) <= _MAX_TAG_LENGTH and tag.isprintable():
                    return Version(int(size), tag)  # `True` is an int too
        raise self._bad_reply(key, "a size or a version that no file can have")

    def _call(
        self, method: str, args: tuple[object, ...], key: str, timeout: float | None
    ) -> object:
        try:
            return self._client.call_once(
                method, args, timeout or FOREVER, _MAX_REPLY_BYTES[method]
            )
        except ConnectionError as reason:  # the server broke the protocol, and would do so again
            raise ConnectionError(f"Could not read {self.name}{key}: {reason}") from None
        except NoAnswer as failure:
            error = ConnectionError(
                f"Could not read {self.name}{key}: {failure.reason}. Check that the server, and "
                "any tunnel to it, is running."
            )
            error.__cause__ = failure.reason
            # A timeout also comes of a slow tunnel that has too many replies to carry.
            is_overloaded = isinstance(failure.reason, ServerFull | TimeoutError)
            raise Transient(error, throttled=is_overloaded) from None
        except RemoteError as error:
            raise self._local_error(error, key) from None

    def _local_error(self, error: RemoteError, key: str) -> Exception:
        """What to raise here for an error of the `ServedFolder`."""
        first_line = str(error).partition("\n")[0]
        reason = first_line.removeprefix(f"{error.remote_type}: ")
        match error.remote_type:
            case "AttributeError":
                return self._serves_no_files()
            case "ChangedError":
                return changed_error(self.name + key)
            case "PermissionError":
                return PermissionError(f"{self.name}{key} is refused: {reason}.")
        # The server's disk is gone, say, or it is out of descriptors. Either may pass.
        return Transient(OSError(f"The server cannot read {self.name}{key}: {reason}"))

    def _bad_reply(self, key: str, content: str) -> ConnectionError:
        return ConnectionError(f"Could not read {self.name}{key}: its server sent {content}.")

    def _serves_no_files(self) -> OSError:
        return OSError(
            f"The server of {self.name} serves an object, and not files. Read it with "
            "rpc_ref, or run `lazyres serve FOLDER` or `lazyres serve file.h5` there."
        )


@dataclasses.dataclass
class _Level:
    """A folder that a listing is in."""

    #: The client's path for it, such as "" or "a/b/".
    folder: str
    resolved: Path
    status: os.stat_result | None
    #: The listing goes on after this path, which is relative to the folder.
    after: str


class ServedFolder(ReadOnlyObject):
    """What `lazyres serve FOLDER` serves: the regular files below a folder, read-only.

    Every public method here is open to clients. A `path` is a client's, relative to the folder.
    """

    def __init__(self, root: str) -> None:
        self._root = Path(root).resolve(strict=True)
        #: For each recent listing, the sorted names of the folders that it is in the middle of.
        #: Without them, each page of a folder with a million files would sort them all again.
        self._unfinished_folders: Callable[[str], dict[str, list[str]]]
        self._unfinished_folders = functools.lru_cache(8)(lambda listing: {})

    def get_file_range(
        self, path: str, start: int, stop: int | None
    ) -> tuple[bytes, int, str] | None:
        """The first few MB of `[start:stop]`, and the file's size and tag. None for no file."""
        with open_file_below(self._root, self._resolve(path)) as descriptor:
            if descriptor is None:
                return None
            size, tag = _file_version(fstat(descriptor))
            end = min(size, start + MAX_READ_BYTES)
            if stop is not None:
                end = min(end, stop)
            data = read_range(descriptor, start, end)
            if _file_version(fstat(descriptor)) != (size, tag):
                raise changed_error(path)
            return data, size, tag

    def list_file_page(self, prefix: str, after: str, listing: str) -> FilePage | None:
        """The next files whose paths start with `prefix`, or None if there is no such folder.

        `listing` is any text that only the pages of one listing share.
        """
        folder = folder_of(prefix)
        resolved = self._resolve(folder)
        with open_folder_below(self._root, resolved) as opened:
            if resolved is None or opened is None:
                return None
            top = _Level(folder, resolved, status_in(opened, "."), after[len(folder) :])
        files: dict[str, _FileVersion] = {}
        deadline = 0.0
        for count, (path, version) in enumerate(self._walk(top, prefix, listing), 1):
            # If the time to read a huge folder's names counted, its first page would hold only one.
            if count == 1:
                deadline = time.monotonic() + _PAGE_SECONDS
            if version is not None:
                files[path] = version
            if count == PAGE_NAMES or time.monotonic() > deadline:
                return files, path
        return files, ""

    def _walk(self, top: _Level, prefix: str, listing: str) -> Iterator[_Found]:
        """Yield each path that follows `top.after`, with only one folder open at a time.

        A subfolder follows its content. So a page that ends at a subfolder has finished it.
        """
        names = self._unfinished_folders(listing)
        levels = [top]
        while levels:
            level = levels[-1]
            subfolder = None
            with open_folder_below(self._root, level.resolved, level.status) as opened:
                if opened is not None:
                    level_names = names.get(level.folder)
                    if level_names is None:
                        level_names = sorted(itertools.filterfalse(is_special, os.listdir(opened)))
                        names[level.folder] = level_names
                    subfolder = yield from self._walk_level(level, opened, level_names, prefix)
            if subfolder is not None:
                levels.append(subfolder)
                continue
            levels.pop()
            names.pop(level.folder, None)
            if levels:
                yield level.folder[:-1], None

    def _walk_level(
        self, level: _Level, opened: OpenFolder, names: list[str], prefix: str
    ) -> Generator[_Found, None, _Level | None]:
        """Yield the paths up to the next subfolder. Return that, and move `level` past it."""
        last_name, slash, after_inside = level.after.partition("/")
        if slash:  # the last page ended inside that subfolder
            first = bisect.bisect_left(names, last_name)
        else:
            first = bisect.bisect_right(names, last_name)

        for position in range(first, len(names)):
            name = names[position]
            path = level.folder + name
            if not path.startswith(prefix):
                continue
            target = None
            status = status_in(opened, name)
            if status is not None and is_link(status):
                target, status = self._follow(path)
            if status is not None and stat.S_ISDIR(status.st_mode):
                level.after = name
                after = after_inside if name == last_name else ""
                return _Level(f"{path}/", target or level.resolved / name, status, after)
            if status is not None and stat.S_ISREG(status.st_mode):
                yield path, _file_version(status)
            else:
                yield path, None
        return None

    def _follow(self, link: str) -> tuple[Path, os.stat_result | None]:
        """A link's target and its status, which is None if the link leads round in a circle.

        A link that cannot be served is an error: without it, the listing would lack data.
        """
        target = self._resolve(link)
        if target is not None:
            if leads_back(self._root, folder_of(link), target):
                return target, None
            with open_folder_below(self._root, target.parent) as opened:
                status = None if opened is None else status_in(opened, target.name)
            if status is not None and not is_link(status):
                return target, status
        raise PermissionError(
            f"the link {link!r} leads to nothing. Restore its target, or remove the link"
        )

    def _resolve(self, path: str) -> Path | None:
        """Where a client's path leads, with its links resolved. None if no file can have it."""
        if _is_outside(path):
            raise PermissionError("a path cannot be absolute or contain `..`")
        if is_special(path):
            raise PermissionError(
                "the server runs on Windows, where a path cannot hold a backslash, a drive, a "
                "stream or a device's name. Put `/` between its folders"
            )
        if "\0" in path:
            return None
        try:
            resolved = Path(os.path.realpath(os.path.join(self._root, path)))
        except ValueError:  # a character that the file system cannot encode
            return None
        if not resolved.is_relative_to(self._root):
            raise PermissionError(
                f"a link leads out of the served folder, at {path!r}. Serve a folder that holds "
                "its target too, or remove the link"
            )
        return resolved


def _file_version(status: os.stat_result) -> _FileVersion:
    # With the time of change, since `cp -p` may give new content the old size, time and inode.
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ino}:{status.st_ctime_ns}"
