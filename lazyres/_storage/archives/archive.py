"""`Archive`: one version of a zip or a tar, with its index, which is made if there is none."""

from __future__ import annotations

import contextlib
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from lazyres._fields.version_log import job_folder
from lazyres._os.files import remove
from lazyres._runtime.errors import warn_once
from lazyres._runtime.waits import waiting
from lazyres._storage.archives.entries import Entry, damaged, unusable
from lazyres._storage.archives.index import FOLDER, Index, read_index, write_index
from lazyres._storage.archives.listing import list_files
from lazyres._storage.archives.member import MemberFile
from lazyres._storage.archives.tar import BLOCK, is_tar, tar_members
from lazyres._storage.archives.unpacking import is_compressed, unpacked_tar
from lazyres._storage.archives.zip import zip_members
from lazyres._storage.backend import Version, bare_etag
from lazyres._storage.cache.jobs import job_process
from lazyres._storage.cache_folder import CacheSettings, cache_folder, file_lock, private_subfolder
from lazyres._storage.file import File
from lazyres._storage.progress import Progress
from lazyres._storage.tree import listed_version, make_record

_MAX_DEPTH = 8
# The members that are read in ranges know where their data starts, so the last few are kept.
_KEPT_MEMBERS = 4096
_OTHER_KINDS = {b"7z\xbc\xaf": "a 7z archive", b"Rar!": "a RAR archive", b"(\xb5/\xfd": "in zstd"}


class Archive:
    """Thread-safe. `place` tells where the file is, and is equal for all who may read it."""

    def __init__(self, file: File, place: str, depth: int, progress: Progress | None) -> None:
        if depth > _MAX_DEPTH:
            raise unusable(file, f"archives may lie at most {_MAX_DEPTH} deep inside each other")
        self.file = file
        self.place = place
        self.depth = depth
        self._kept_members: dict[str, MemberFile] = {}
        own_progress = Progress("Indexing", file.name, "members")
        with contextlib.closing(own_progress):
            indexer = _Indexer(file, place, progress or own_progress)
            self.tree, is_packed = indexer.find_or_make()
            self._content = indexer.unpacked if is_packed else file

    def version(self, key: str) -> Version | None:
        return listed_version(self.tree.file(f"/{key}") or "")

    def member(self, key: str, keep: bool = False) -> MemberFile | None:
        member = self._kept_members.get(key)
        if member is not None:
            return member
        version = self.version(key)
        if version is None:
            return None
        member = MemberFile(self._content, key, Entry.of(version), version)
        if not keep:
            return member
        if len(self._kept_members) >= _KEPT_MEMBERS:
            self._kept_members.clear()
        return self._kept_members.setdefault(key, member)


class _Indexer:
    def __init__(self, file: File, place: str, progress: Progress) -> None:
        self._file = file
        self._progress = progress
        self._tag = _digest_of_version(file)
        name = xxh3_128_hexdigest(place.encode(errors="surrogatepass"))
        self._path = _index_folder(file.cache) / name / f"{self._tag}.index"
        self._unpacked: File | None = None

    @property
    def unpacked(self) -> File:
        if self._unpacked is None:
            self._unpacked = unpacked_tar(self._file, self._progress)
        return self._unpacked

    def find_or_make(self) -> Index:
        while (index := read_index(self._path)) is None:
            self._path.parent.mkdir(exist_ok=True)
            # Finding an index is no wait, or "auto" would take its short time for the latency.
            with waiting(), file_lock(self._path):
                if read_index(self._path) is None:
                    self._make()
                    self._remove_leftovers()
        return index

    def _make(self) -> None:
        file = self._file
        first_block = _first_block(file)
        is_packed = not is_tar(file.name, first_block) and is_compressed(first_block)
        if is_packed:
            file = self.unpacked
            first_block = _first_block(file)
        if is_tar(file.name, first_block):
            members = tar_members(file, self._path.with_suffix(".journal"))
        elif is_packed:
            raise damaged(file, "what it has compressed is no tar")
        elif first_block[:4] in _OTHER_KINDS:
            problem = f"it is {_OTHER_KINDS[first_block[:4]]}. Pack it again as a zip or a tar"
            raise unusable(file, problem)
        else:
            members = zip_members(file)

        files = list_files(file, self._tag, members, self._progress)
        # Emptying the dict on the way keeps each file in memory only once.
        records = sorted(make_record(*files.popitem()) for _ in range(len(files)))
        write_index(self._path, records, is_packed)

    def _remove_leftovers(self) -> None:
        """Remove the journal, and the files of other versions. A job keeps what it has mapped."""
        for path in self._path.parent.iterdir():
            if path != self._path and path.suffix in (".index", ".journal"):
                with contextlib.suppress(OSError):
                    remove(path)


def _index_folder(cache: CacheSettings | None) -> Path:
    try:
        return private_subfolder(cache_folder(None if cache is None else cache.folder), FOLDER)
    except OSError as error:  # as in a container whose home is read-only
        warn_once(f"Archives are indexed again by each job. {error}")
        return Path(job_folder())


def _first_block(file: File) -> bytes:
    return file.read(0, min(BLOCK, file.size))


def _digest_of_version(file: File) -> str:
    """Equal however the version was learnt: from a listing, a request or an open file."""
    size, tag, changed = file.version
    text = f"{size} {bare_etag(tag)}"
    if file.is_on_disk:
        # `cp -p` may write other content and keep the tag. The last word is a checksum of a few
        # places, which survives `chown`, or else the time of change.
        text += f" {changed.rpartition(' ')[2]}"
    if not tag:  # nothing would show that a later job reads other content
        text += f" {job_process()}"
    return xxh3_64_hexdigest(text.encode(errors="surrogatepass"))
