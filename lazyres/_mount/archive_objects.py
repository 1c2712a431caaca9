"""Letting the reads of a `ZipFile` or `TarFile` overlap, although samples share it and its file.

A `ZipFile` holds a lock around each read, and a `TarFile` seeks and then reads, so neither can wait
on the shared file. Each member that a sample opens therefore gets a file of its own, whose bytes
are fetched before the library reads them. The library still parses, unpacks and verifies.
"""

from __future__ import annotations

import contextlib
import functools
from types import MethodType, ModuleType, SimpleNamespace
from typing import IO, TYPE_CHECKING, Any, TypeGuard

from lazyres._mount.folder import MountedPath
from lazyres._mount.patching import Function, Patches, diverted
from lazyres._os.private.python import result_goes_to_with, zip_on_other_file
from lazyres._runtime.held_locks import must_keep_turn
from lazyres._runtime.sample import current_sample
from lazyres._runtime.scopes import process_local
from lazyres._runtime.waits import no_yield
from lazyres._storage.object_file import ObjectFile

if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo
    from zipfile import ZipFile, ZipInfo

# A zip's directory does not tell the length of a member's own header. Beyond the name and the extra
# field that the directory has, this allows for its fixed part and for a longer extra field.
_ZIP_HEADER_BYTES = 512
# Up to this size, reading through a tar's member is quicker than a request for the next header.
_READ_THROUGH_BYTES = 2 << 20


def patch_zipfile(zipfile: ModuleType) -> Patches:
    original_init = zipfile.ZipFile.__init__
    original_open = zipfile.ZipFile.open

    @functools.wraps(original_open)
    def open_member(
        self: ZipFile, name: str | ZipInfo, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        file: object = self.fp
        if mode != "r" or not isinstance(name, str | zipfile.ZipInfo) or not _can_overlap(file):
            return original_open(self, name, mode, *args, **kwargs)
        member = self.getinfo(name) if isinstance(name, str) else name
        name_bytes = len(member.orig_filename.encode(errors="replace"))
        length = _ZIP_HEADER_BYTES + name_bytes + len(member.extra) + member.compress_size
        # A `ZipFile` that is closed leaves its file to the members that are still open.
        with zip_on_other_file(self, file.open_range(member.header_offset, length)) as archive:
            return original_open(archive, member, mode, *args, **kwargs)

    return {original_init: _opening_patch(original_init, "file"), original_open: open_member}


def patch_tarfile(tarfile: ModuleType) -> Patches:
    original_member_init = tarfile.ExFileObject.__init__
    original_next = tarfile.TarFile.next
    original_open = tarfile.TarFile.open.__func__

    @functools.wraps(original_member_init)
    def open_member(self: IO[bytes], tarfile: Any, tarinfo: TarInfo) -> None:
        file = tarfile.fileobj
        if _can_overlap(file):
            tarfile = SimpleNamespace(fileobj=file.open_range(tarinfo.offset_data, tarinfo.size))
        original_member_init(self, tarfile, tarinfo)

    @functools.wraps(original_next)
    def next_member(self: TarFile) -> Any:
        file: object = self.fileobj
        if not _makes_requests(file):
            return original_next(self)
        # A file that is read without gaps fetches ahead, so one request brings many headers.
        gap = self.offset - file.tell()
        if 0 < gap <= _READ_THROUGH_BYTES:
            file.read(gap)
        member = original_next(self)
        if member is None:  # the walk has ended, and a dataset may keep thousands of tars
            file.drop_read_ahead()
        return member

    open_archive = _opening_patch(original_open, "name")
    return {
        original_member_init: open_member,
        original_next: next_member,
        original_open: open_archive,
        tarfile.open: MethodType(open_archive, tarfile.TarFile),
    }


def _makes_requests(file: object) -> TypeGuard[ObjectFile]:
    return type(file) is ObjectFile and not file.closed and not file.is_local


def _can_overlap(file: object) -> TypeGuard[ObjectFile]:
    if not _makes_requests(file):
        return False
    sample = current_sample()
    # A `TarFile` is not thread-safe, so the user's code may well hold a lock around it.
    return sample is not None and sample.may_yield and not must_keep_turn()


def _opening_patch(original: Function, keyword: str) -> Function:
    """A patch for what opens an archive by its path, which follows `self` or the class.

    Opening may be a wait. In `if self.tar is None: self.tar = tarfile.open(path)`, every sample in
    flight would then open the archive, and read all its headers. So the second keeps its turn.
    """

    def open_archive(mounted: MountedPath, first: object, *args: Any, **kwargs: Any) -> Any:
        being_opened = _paths_being_opened()
        is_second = mounted.given in being_opened and not result_goes_to_with("lazyres.")
        being_opened.append(mounted.given)
        try:
            with no_yield() if is_second else contextlib.nullcontext():
                return original(first, mounted.given, *args, **kwargs)
        finally:
            being_opened.remove(mounted.given)

    return diverted(original, open_archive, keyword, position=1)


@process_local
def _paths_being_opened() -> list[str | bytes]:
    return []
