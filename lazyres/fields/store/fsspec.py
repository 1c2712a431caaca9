"""An object store over a folder, or any other fsspec filesystem."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from lazyres.core.turns import waiting
from lazyres.fields.remote import without_secrets
from lazyres.fields.store.base import ObjectStore


class FsspecStore(ObjectStore):
    def __init__(self, fs: Any, root: str, url: str) -> None:
        super().__init__(without_secrets(url))
        self._fs, self._root = fs, f"{root.rstrip('/')}/" if root else ""
        self._is_local = "file" in fs.protocol and getattr(fs, "local_file", False)
        self._is_web = url.startswith(("http://", "https://"))
        if self._is_web and "?" in url:
            raise ValueError(f"{self.url} has a query, so keys cannot follow it. Use `headers=`.")
        if self._is_local and not os.path.isdir(self._root):
            raise FileNotFoundError(errno.ENOENT, "No such folder", self._root)

    def _list(self, prefix: str) -> Iterator[str]:
        folder = self._path(prefix[: prefix.rfind("/") + 1])
        paths = _walk(folder) if self._is_local else self._fs.find(folder)
        for path in paths:
            key = unquote(path[len(self._root) :]) if self._is_web else path[len(self._root) :]
            if path.startswith(self._root) and key.startswith(prefix) and not key.endswith("/"):
                yield key

    def _path(self, key: str) -> str:
        return self._root + (quote(key) if self._is_web else key)  # or `a#1` would read `a`

    def _read(self, key: str, start: int, stop: int | None) -> bytes:
        if ".." in key.split("/"):
            raise FileNotFoundError(key)
        path = self._path(key)
        # A folder may be on a network file system. Other filesystems mark their own waits.
        with waiting() if self._is_local else contextlib.nullcontext():
            try:
                if start == 0 and stop is None:
                    return bytes(self._fs.cat_file(path))
                # Filesystems disagree about ranges that are empty or reach past the end.
                info = self._fs.info(path)
                if info["type"] == "directory":
                    raise FileNotFoundError(key)
                start, stop, _ = slice(start, stop).indices(info["size"])
                data = (
                    bytes(self._fs.cat_file(path, start=start, end=stop)) if start < stop else b""
                )
            except (IsADirectoryError, NotADirectoryError):
                raise FileNotFoundError(key) from None
        if len(data) != max(stop - start, 0):
            raise OSError(
                f"{self.url}/{key} gave {len(data)} bytes for the range {start} to {stop}. "
                "The file has changed, or its server ignores range requests."
            )
        return data


def _walk(folder: str) -> Iterator[str]:
    """fsspec's `find` skips linked folders and hides errors, so its listing may be incomplete."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = os.path.join(os.path.realpath(parent), "")
        inner = {name: os.path.realpath(os.path.join(parent, name)) for name in folders}
        folders[:] = [name for name, real in inner.items() if not here.startswith(f"{real}/")]
        yield from (os.path.join(parent, name) for name in names)
