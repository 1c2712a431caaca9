"""File objects. Only a read-only binary one is reopened: at its position, with its buffer size."""

from __future__ import annotations

import io
import sys
from typing import Any

from lazyres.fields.remote import without_secrets
from lazyres.retrofit.recipes.base import LOST, WRITABLE, Handle, call, lazy
from lazyres.retrofit.recipes.pinned import Pinned, by_descriptor

_STANDARD = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")
_COMPRESSED = {"GzipFile": "gzip", "BZ2File": "bz2", "LZMAFile": "lzma"}


def _describe(file: Any) -> Handle | None:
    if any(file is getattr(sys, name, None) for name in _STANDARD):
        return None
    try:
        descriptor = file.fileno()
        writable = file.writable()
    except (OSError, ValueError, AttributeError):  # closed, or in memory
        return None
    if descriptor <= 2:
        return None
    pinned = by_descriptor(descriptor, _peek(file, "name"))
    path = pinned.path if pinned else ...
    if module := _COMPRESSED.get(type(file).__name__):
        field = lazy(call(f"{module}.open", path, "ab" if writable else "rb"))
        why = WRITABLE if writable else "its decompressor's state cannot be copied"
        return Handle("a compressed file", field, why)
    text = issubclass(type(file), io.TextIOBase)
    options = {"encoding": file.encoding} if text else {}
    mode = _safe_mode(str(_peek(file, "mode"))) if writable else "r"
    field = lazy(call("open", path, mode + ("" if text else "b"), **options))
    if writable:
        return Handle("a writable file", field, "workers would write over each other")
    if text:
        return Handle("a text file", field, "Python does not tell how it translates newlines")
    if (
        type(file) not in (io.BufferedReader, io.FileIO)
        or type(_peek(file, "raw", file)) is not io.FileIO
    ):
        return Handle("an open file", field, "it reads through another object")
    if pinned is None:
        return Handle("an open file", field, LOST)
    # A reader tells its buffer's size in no other way.
    buffering = 0 if type(file) is io.FileIO else file.__sizeof__() - type(file).__basicsize__
    args = (pinned, buffering, file.tell())
    return Handle("an open file", field, reopen=_reopen, args=args, seeks=True)


def _safe_mode(mode: str) -> str:
    """A mode that does not truncate the file each time that a worker opens it."""
    return "r+" if "+" in mode and "a" not in mode else "a+" if "+" in mode else "a"


def _peek(file: object, name: str, default: object = None) -> Any:
    try:
        return object.__getattribute__(file, name)
    except AttributeError:
        return default


def _reopen(pinned: Pinned, buffering: int, position: int) -> Any:
    with pinned.opening() as path:
        raw = io.FileIO(path)
    raw.seek(position)
    return io.BufferedReader(raw, buffering) if buffering else raw


def _describe_remote(file: Any) -> Handle | None:
    if file.closed:
        return None
    protocol = file.fs.protocol if isinstance(file.fs.protocol, str) else file.fs.protocol[0]
    url = file.path if "://" in str(file.path) else f"{protocol}://{file.path}"
    opened = call("fsspec.open", without_secrets(url), file.mode, skip_instance_cache=True)
    return Handle("an fsspec file", lazy(f"{opened}.open()"), "the remote file may have changed")


RECIPES = {"_io._IOBase": _describe, "fsspec.AbstractBufferedFile": _describe_remote}
