"""Zip files, and NumPy's npz files, which hold one open."""

from __future__ import annotations

import io
from typing import Any

from lazyres.retrofit.recipes.base import LOST, SUBCLASS, WRITABLE, Handle, call, lazy
from lazyres.retrofit.recipes.pinned import Pinned, by_descriptor


def _locate(archive: Any) -> tuple[Pinned | None, str]:
    """The archive's file, and what stands in the way of reopening it."""
    if type(getattr(archive.fp, "raw", archive.fp)) is not io.FileIO:
        return None, "it reads from a file object that is not a local file"
    pinned = by_descriptor(archive.fp.fileno(), archive.filename)
    return pinned, WRITABLE if archive.mode != "r" else "" if pinned else LOST


def _is_open(archive: Any) -> bool:
    file = vars(archive).get("fp")
    return file is not None and type(file) is not io.BytesIO and not getattr(file, "closed", False)


def _describe_zip(archive: Any) -> Handle | None:
    if not _is_open(archive):
        return None
    pinned, why = _locate(archive)
    encoding = vars(archive).get("metadata_encoding")  # from Python 3.11
    options = {"metadata_encoding": encoding} if encoding else {}
    field = lazy(call("zipfile.ZipFile", pinned.path if pinned else ..., **options))
    if why or not type(archive).__module__.startswith("zipfile"):
        return Handle("a zip file", field, why or SUBCLASS)
    args = (type(archive), pinned, options, archive.pwd)
    return Handle("a zip file", field, reopen=_reopen_zip, args=args)


def _reopen_zip(kind: Any, pinned: Pinned, options: dict[str, Any], password: bytes | None) -> Any:
    with pinned.opening() as path:
        archive = kind(path, **options)
    archive.setpassword(password)
    return archive


def _describe_npz(npz: Any) -> Handle | None:
    if npz.zip is None or not _is_open(npz.zip):
        return None
    pinned, why = _locate(npz.zip)
    shown = {"allow_pickle": True} if npz.allow_pickle else {}
    field = lazy(call("numpy.load", pinned.path if pinned else ..., **shown))
    if why or not type(npz).__module__.startswith("numpy"):
        return Handle("an npz file", field, why or SUBCLASS)
    options = {name: getattr(npz, name) for name in _NPZ_OPTIONS}
    return Handle("an npz file", field, reopen=_reopen_npz, args=(type(npz), pinned, options))


_NPZ_OPTIONS = ("allow_pickle", "pickle_kwargs", "max_header_size")


def _reopen_npz(kind: Any, pinned: Pinned, options: dict[str, Any]) -> Any:
    with pinned.opening() as path:
        return kind(open(path, "rb"), own_fid=True, **options)


def _describe_member(member: Any) -> Handle | None:
    if member.closed:
        return None
    field = lazy(f"zipfile.ZipFile(...).{call('open', member.name)}")
    return Handle("a file inside a zip file", field, "it does not tell which archive it is in")


RECIPES = {
    "zipfile.ZipFile": _describe_zip,
    "zipfile.ZipExtFile": _describe_member,
    "numpy.NpzFile": _describe_npz,
}
