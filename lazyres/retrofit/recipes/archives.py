"""Zip files, and NumPy's npz files, which hold one open."""

import io
from typing import Any

from lazyres.retrofit.fixes import call
from lazyres.retrofit.recipes.base import LOST, REMOTE, SUBCLASS, WRITABLE, HandleInfo
from lazyres.retrofit.recipes.file_identity import FileIdentity, by_descriptor
from lazyres.retrofit.recipes.files import mounted_path, remote_file_in


def _locate(archive: Any) -> tuple[FileIdentity | None, str]:
    """The archive's file, and what stands in the way of reopening it."""
    if type(getattr(archive.fp, "raw", archive.fp)) is not io.FileIO:
        return None, "it reads from a file object that is not a local file"
    file_id = by_descriptor(archive.fp.fileno(), archive.filename)
    return file_id, WRITABLE if archive.mode != "r" else "" if file_id else LOST


def _is_open(archive: Any) -> bool:
    file = vars(archive).get("fp")
    return file is not None and type(file) is not io.BytesIO and not getattr(file, "closed", False)


def _describe_zip(archive: Any) -> HandleInfo | None:
    if not _is_open(archive):
        return None
    file_id, why = _locate(archive)
    encoding = vars(archive).get("metadata_encoding")  # from Python 3.11
    options = {"metadata_encoding": encoding} if encoding else {}
    if remote := remote_file_in(archive.fp):
        source = call("zipfile.ZipFile", mounted_path(remote), **options)
        return HandleInfo("a zip file", source, REMOTE, shared=False)
    source = call("zipfile.ZipFile", file_id.path if file_id else ..., **options)
    if why or not type(archive).__module__.startswith("zipfile"):
        return HandleInfo("a zip file", source, why or SUBCLASS)
    args = (type(archive), file_id, {**options, "password": archive.pwd})
    return HandleInfo("a zip file", source, reopen=_reopen_zip, args=args)


def _reopen_zip(
    kind: Any, file_id: FileIdentity, options: dict[str, Any], password: bytes | None = None
) -> Any:
    # Among the options, an ordinary pickle leaves the password out. Earlier releases had it apart.
    options = dict(options)
    password = options.pop("password", password)
    with file_id.opening() as path:
        archive = kind(path, **options)
    archive.setpassword(password)
    return archive


def _describe_npz(npz: Any) -> HandleInfo | None:
    if npz.zip is None or not _is_open(npz.zip):
        return None
    file_id, why = _locate(npz.zip)
    shown = {"allow_pickle": True} if npz.allow_pickle else {}
    if remote := remote_file_in(npz.zip.fp):
        source = call("numpy.load", mounted_path(remote), **shown)
        return HandleInfo("an npz file", source, REMOTE, shared=False)
    source = call("numpy.load", file_id.path if file_id else ..., **shown)
    if why or not type(npz).__module__.startswith("numpy"):
        return HandleInfo("an npz file", source, why or SUBCLASS)
    options = {name: getattr(npz, name) for name in _NPZ_OPTIONS}
    return HandleInfo("an npz file", source, reopen=_reopen_npz, args=(type(npz), file_id, options))


_NPZ_OPTIONS = ("allow_pickle", "pickle_kwargs", "max_header_size")


def _reopen_npz(kind: Any, file_id: FileIdentity, options: dict[str, Any]) -> Any:
    with file_id.opening() as path:
        return kind(open(path, "rb"), own_fid=True, **options)


def _describe_member(member: Any) -> HandleInfo | None:
    if member.closed:
        return None
    source = f"zipfile.ZipFile(...).{call('open', member.name)}"
    return HandleInfo("a file inside a zip file", source, "it does not tell which archive it is in")


RECIPES = {
    "zipfile.ZipFile": _describe_zip,
    "zipfile.ZipExtFile": _describe_member,
    "numpy.NpzFile": _describe_npz,
}
