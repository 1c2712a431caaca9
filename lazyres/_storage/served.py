"""`lazyres://HOST:PORT/path`: the files of `lazyres serve` (`fields/rpc/folder.py`).

What `lazyres serve FOLDER` serves. `storage/backends/served.py` is its client.
"""

import bisect
import contextlib
import functools
import io
import os
import secrets
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lazyres._fields.factory import shared
from lazyres._os.confined import is_link, is_special, open_file_below, open_folder_below, status_in
from lazyres._os.files import fstat
from lazyres._remote.client import Client, NoAnswer
from lazyres._remote.errors import RemoteError
from lazyres._remote.handshake import ServerFull, resolve_key
from lazyres._remote.server import ReadOnlyObject
from lazyres._remote.sockets import FOREVER, parse_address
from lazyres._storage.assembly import BrokenPart
from lazyres._storage.backend import Backend, Page, Part, Version, changed, leads_out, missing
from lazyres._storage.folder import read_range
from lazyres._storage.retry import RetryPolicy, Transient
from lazyres._storage.urls import without_secrets

MAX_READ_BYTES = 4 << 20
# A page also ends by time, since a cold network disk takes milliseconds for each name.
PAGE_NAMES, _PAGE_SECONDS = 10_000, 1.0

_Version = tuple[int, str]


class ServedFolder(ReadOnlyObject):
    """The regular files below a folder, read-only. Every public method here is open to clients."""

    def __init__(self, root: str) -> None:
        self._root = Path(root).resolve(strict=True)
        # Or each page of a folder with a million files would read and sort them all again.
        self._names = functools.lru_cache(8)(self._read_names)

    def get_file_range(
        self, path: str, start: int, stop: int | None
    ) -> tuple[bytes, int, str] | None:
        """The first few MB of `[start:stop]`, and the file's size and tag. None for no file."""
        place = self._locate(path)
        with open_file_below(self._root, place) as file:
            if file is None:
                return None
            size, tag = _version(fstat(file))
            end = min(size, start + MAX_READ_BYTES, size if stop is None else stop)
            data = read_range(file, start, end)
            if (size, tag) != _version(fstat(file)):
                raise changed(path)
            return data, size, tag

    def list_file_page(
        self, prefix: str, after: str, listing: str
    ) -> tuple[dict[str, _Version], str] | None:
        """Files whose paths start with `prefix`, and the next page's `after`, or "" at the end.

        `listing` is any text that only the pages of one listing share. None for no such folder.
        """
        folder = prefix[: prefix.rfind("/") + 1]
        with open_folder_below(self._root, self._locate(folder)) as descriptor:
            if descriptor is None:
                return None
        files: dict[str, _Version] = {}
        deadline = 0.0
        for count, (path, version) in enumerate(self._walk(folder, prefix, after, listing), 1):
            # From the first name on. If reading a huge folder counted, its pages would hold one.
            deadline = deadline or time.monotonic() + _PAGE_SECONDS
            if version:
                files[path] = version
            if count == PAGE_NAMES or time.monotonic() > deadline:
                return files, path
        return files, ""

    def _walk(
        self, folder: str, prefix: str, after: str, listing: str
    ) -> Iterator[tuple[str, _Version | None]]:
        """The paths that follow `after`, a folder's after its content. Only files have versions."""
        if (place := self._locate(folder)) is None:
            return
        names = self._names(place, listing)
        last, is_unfinished, _ = after[len(folder) :].partition("/")
        first = (bisect.bisect_left if is_unfinished else bisect.bisect_right)(names, last)
        with open_folder_below(self._root, place) as descriptor:
            if descriptor is None:
                return
            for name in names[first:]:
                if (path := folder + name).startswith(prefix):
                    status = status_in(descriptor, name)
                    if status and is_link(status):
                        status = self._follow(path)
                    if status and stat.S_ISDIR(status.st_mode):
                        yield from self._walk(f"{path}/", prefix, after * (name == last), listing)
                    yield (
                        path,
                        _version(status) if status and stat.S_ISREG(status.st_mode) else None,
                    )

    def _read_names(self, place: Path, listing: str) -> list[str]:
        with open_folder_below(self._root, place) as descriptor:
            names = [] if descriptor is None else os.listdir(descriptor)
        return sorted(name for name in names if not is_special(name))

    def _follow(self, link: str) -> os.stat_result | None:
        """The status of a link's target. None if the link leads round in a circle.

        A link that cannot be served is an error: without it, the listing would lack data.
        """
        target = self._locate(link)
        status = None
        if target is not None:
            # If the target holds a folder on the way here, the listing would never end.
            way = (Path(os.path.realpath(self._root / step)) for step in Path(link).parents)
            if any(step.is_relative_to(target) for step in way):
                return None
            with open_folder_below(self._root, target.parent) as folder:
                if folder is not None:
                    status = status_in(folder, target.name)
        if status is None or is_link(status):
            raise PermissionError(
                f"the link {link!r} leads to nothing. Restore its target, or remove the link"
            )
        return status

    def _locate(self, path: str) -> Path | None:
        """Where a client's path leads, with its links resolved. None if it is no file's name."""
        if leads_out(path) or path.startswith("/"):
            raise PermissionError("a path cannot be absolute or contain `..`")
        if is_special(path):
            raise PermissionError(
                "the server runs on Windows, where a path cannot hold a backslash, a drive, a "
                "stream or a device's name. Put `/` between its folders"
            )
        if "\0" in path:
            return None
        try:
            place = Path(os.path.realpath(os.path.join(self._root, path)))
        except ValueError:  # a character that the file system cannot encode
            return None
        if not place.is_relative_to(self._root):
            raise PermissionError(
                f"a link leads out of the served folder, at {path!r}. Serve a folder that holds "
                "its target too, or remove the link"
            )
        return place


def _version(status: os.stat_result) -> _Version:
    # With the change time, since `cp -p` may give new content the old size, time and inode.
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ino}:{status.st_ctime_ns}"


# Before its first page, the server reads all the names in a folder, which may be millions. So a
# listing bears this many times the silence of a read.
_LISTING_PATIENCE = 3


@contextlib.contextmanager
def open_backend(url: str, options: Mapping[str, Any], is_folder: bool) -> Iterator[Backend]:
    address, _, path = url.removeprefix("lazyres://").partition("/")
    if unknown := sorted(options.keys() - {"authkey"}):
        raise TypeError(f"A lazyres:// URL takes the option authkey, but not {', '.join(unknown)}.")
    try:
        if "@" in address or leads_out(path) or path.startswith("/"):
            raise ValueError
        endpoint = parse_address(address)
    except ValueError:
        raise ValueError(
            f"{without_secrets(url)} is not of the form lazyres://HOST:PORT/path. The path is "
            "relative to the served folder, and the key goes in LAZYRES_AUTHKEY or `authkey`."
        ) from None
    if is_folder and path:
        path = f"{path.rstrip('/')}/"
    where = endpoint, resolve_key(options.get("authkey"))
    with shared((Client, where), lambda: Client(*where)) as client:
        yield ServedBackend(client, path)


class ServedBackend(Backend):
    # About a minute, as for `rpc_ref`: enough for a server or a tunnel to be restarted.
    policy = RetryPolicy(attempts=40, timeout=20.0, deadline=80.0)

    def __init__(self, client: Client, root: str) -> None:
        self._client, self._root = client, root
        self.name = self.identity = f"lazyres://{client.peer}/{root}"

    def get(
        self, key: str, start: int, stop: int | None, version: Version | None, timeout: float | None
    ) -> Part:
        data, found, _ = first = self._get_piece(key, start, stop, timeout)
        end = found.size if stop is None else min(stop, found.size)
        if start + len(data) >= end or (version and version != found):
            return first
        body = io.BytesIO()  # whose `getvalue` makes no copy
        while data:
            start += body.write(data)
            if start >= end:
                break
            try:
                data, latest, _ = self._get_piece(key, start, end, timeout)
            except Transient as failure:
                length = body.tell() + end - start
                return BrokenPart(Part(body.getvalue(), found), length, failure)
            if latest != found:
                raise changed(self.name + key)
        return Part(body.getvalue(), found)

    def list(self, prefix: str, cursor: str, timeout: float | None) -> Page:
        if leads_out(prefix.rpartition("/")[0]) or prefix.startswith("/"):
            return Page({}, [])
        listing, _, after = (cursor or secrets.token_hex(8)).partition(" ")
        arguments = self._root + prefix, after, listing
        match self._call(
            "list_file_page", arguments, prefix, timeout and timeout * _LISTING_PATIENCE
        ):
            case (dict(files), str(last)):
                objects = {path[len(self._root) :]: Version(*v) for path, v in files.items()}
                return Page({**objects}, [f"{listing} {last}"] if last else [])
            case None if "/" in prefix and not cursor:
                return Page({}, [])
            case None:
                raise OSError(f"{self.name} cannot be listed: it is not found.")
        raise self._serves_no_files()

    def _get_piece(self, key: str, start: int, stop: int | None, timeout: float | None) -> Part:
        if leads_out(key) or key.startswith("/"):
            raise missing(self.name + key)
        match self._call("get_file_range", (self._root + key, start, stop), key, timeout):
            case (bytes(data), int(size), str(tag)):
                return Part(data, Version(size, tag))
            case None:
                raise missing(self.name + key)
        raise self._serves_no_files()

    def _call(self, method: str, args: tuple[Any, ...], key: str, timeout: float | None) -> Any:
        try:
            return self._client.call_once(method, args, timeout or FOREVER)
        except NoAnswer as failure:
            error = ConnectionError(
                f"Could not read {self.name}{key}: {failure.__cause__}. Check that the server, and "
                "any tunnel to it, is running."
            )
            error.__cause__ = failure.__cause__
            # Silence also comes of a slow tunnel that has too many replies to carry.
            is_overloaded = isinstance(error.__cause__, ServerFull | TimeoutError)
            raise Transient(error, throttled=is_overloaded) from None
        except RemoteError as failure:
            reason = str(failure).partition("\n")[0].removeprefix(f"{failure.remote_type}: ")
            match failure.remote_type:
                case "AttributeError":
                    raise self._serves_no_files() from None
                case "ChangedError":
                    raise changed(self.name + key) from None
                case "PermissionError":
                    raise PermissionError(f"{self.name}{key} is refused: {reason}.") from None
            # Its disk is gone, say, or it is out of descriptors.
            raise Transient(OSError(f"The server cannot read {self.name}{key}: {reason}")) from None

    def _serves_no_files(self) -> OSError:
        return OSError(
            f"The server at {self._client.peer} serves an object, and not files. Read it with "
            "rpc_ref, or run `lazyres serve FOLDER` or `lazyres serve file.h5` there."
        )
