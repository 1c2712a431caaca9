"""File objects. Only a read-only binary one is reopened: at its position, with its buffer size."""

import io
import os
import sys
from typing import Any

from lazyres.retrofit.fixes import call
from lazyres.retrofit.recipes.base import LOST, REMOTE, WRITABLE, HandleInfo
from lazyres.retrofit.recipes.file_identity import FileIdentity, by_descriptor
from lazyres.storage.object_file import ObjectFile
from lazyres.storage.urls import without_secrets
from lazyres.system.private.python import buffer_size

_STANDARD = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")
_COMPRESSED = {"GzipFile": "gzip", "BZ2File": "bz2", "LZMAFile": "lzma"}


def _describe(file: Any) -> HandleInfo | None:
    if any(file is getattr(sys, name, None) for name in _STANDARD):
        return None
    if remote := remote_file_in(file):  # whose `fileno` would fetch all of it
        opener = "gzip.open" if type(file).__name__ == "GzipFile" else "open"
        options = {"encoding": file.encoding} if issubclass(type(file), io.TextIOBase) else {}
        source = call(opener, mounted_path(remote), "r" if options else "rb", **options)
        return None if file.closed else HandleInfo("a remote file", source, REMOTE, shared=False)
    try:
        descriptor = file.fileno()
        writable = file.writable()
    except (OSError, ValueError, AttributeError):  # closed, or in memory
        return None
    if descriptor <= 2:
        return None
    file_id = by_descriptor(descriptor, _peek(file, "name"))
    path = file_id.path if file_id else ...
    if module := _COMPRESSED.get(type(file).__name__):
        source = call(f"{module}.open", path, "ab" if writable else "rb")
        why = WRITABLE if writable else "its decompressor's state cannot be copied"
        return HandleInfo("a compressed file", source, why)
    text = issubclass(type(file), io.TextIOBase)
    options = {"encoding": file.encoding} if text else {}
    mode = _safe_mode(str(_peek(file, "mode"))) if writable else "r"
    source = call("open", path, mode + ("" if text else "b"), **options)
    if writable:
        return HandleInfo("a writable file", source, "workers would write over each other")
    if text:
        return HandleInfo("a text file", source, "Python does not tell how it translates newlines")
    if type(file.raw if type(file) is io.BufferedReader else file) is not io.FileIO:
        return HandleInfo("an open file", source, "it reads through another object")
    if file_id is None:
        return HandleInfo("an open file", source, LOST)
    if (buffering := 0 if type(file) is io.FileIO else buffer_size(file)) is None:
        return HandleInfo("an open file", source, "this Python does not tell its buffer's size")
    args = (file_id, buffering, file.tell())
    return HandleInfo("an open file", source, reopen=_reopen, args=args, seeks=True)


def remote_file_in(file: Any) -> ObjectFile | None:
    """The file of a store or a mount that this is, or reads. It is safe in a forked child."""
    while file is not None and type(file) is not ObjectFile:
        file = _peek(file, "buffer") or _peek(file, "fileobj")
    return file


def mounted_path(file: ObjectFile) -> Any:
    return os.fsdecode(file.name) if os.path.isfile(file.name) else ...


def _safe_mode(mode: str) -> str:
    """A mode that does not truncate the file each time that a worker opens it."""
    return "r+" if "+" in mode and "a" not in mode else "a+" if "+" in mode else "a"


def _peek(file: object, name: str) -> Any:
    try:
        return object.__getattribute__(file, name)
    except AttributeError:
        return None


def _reopen(file_id: FileIdentity, buffering: int, position: int) -> Any:
    with file_id.opening() as path:
        raw = io.FileIO(path)
    raw.seek(position)
    return io.BufferedReader(raw, buffering) if buffering else raw


def _describe_remote(file: Any) -> HandleInfo | None:
    if file.closed:
        return None
    protocol = file.fs.protocol if isinstance(file.fs.protocol, str) else file.fs.protocol[0]
    url = file.path if "://" in str(file.path) else f"{protocol}://{file.path}"
    opened = call("fsspec.open", without_secrets(url), file.mode, skip_instance_cache=True)
    return HandleInfo("an fsspec file", f"{opened}.open()", REMOTE)


RECIPES = {"_io._IOBase": _describe, "fsspec.AbstractBufferedFile": _describe_remote}
