"""`lazyres://HOST:PORT/path`: the files of `lazyres serve` (`fields/rpc/folder.py`)."""

import contextlib
import io
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from lazyres.core.shared import shared
from lazyres.rpc.client import Client, NoAnswer
from lazyres.rpc.errors import RemoteError
from lazyres.rpc.handshake import ServerFull, resolve_key
from lazyres.rpc.sockets import FOREVER, parse_address
from lazyres.storage.backend import Backend, Page, Part, Version, changed, leads_out, missing
from lazyres.storage.retry import RetryPolicy, Transient
from lazyres.storage.urls import without_secrets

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
                failure.received = Part(body.getvalue(), found)
                raise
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
