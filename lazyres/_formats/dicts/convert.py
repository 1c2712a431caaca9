"""From a source to its cache file: converted once, whoever else is asking.

Which conversion each machine uses for a source.

Nodes often share a cache folder, yet have different files at one path, even with equal inodes. So a
file's version means something only on its own machine, and each machine keeps a small record of the
version that it last saw. Machines whose records state the same content share a conversion.
"""

import contextlib
import functools
import hashlib
import io
import json
import mmap
import os
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lazyres._formats.dicts import keys, trust, values
from lazyres._formats.dicts.child import run_in_child
from lazyres._formats.dicts.loading import is_plain_pickle, load_dict, load_pickle, may_hold_several
from lazyres._formats.dicts.table import Table, open_table
from lazyres._formats.dicts.trust import (
    SEVERAL_PICKLES,
    Guard,
    explaining_loading,
    explaining_machine,
    needs_trust,
)
from lazyres._formats.dicts.writer import Counted, Progress, write_table
from lazyres._os import files
from lazyres._os.files import fstat, open_descriptor, pread
from lazyres._storage.backend import ChangedError, Version, changed
from lazyres._storage.cache_folder import atomic_write, cache_folder, file_lock
from lazyres._storage.file import File
from lazyres._storage.location import Location, open_file
from lazyres._storage.urls import is_local

# Containers get a new host name for each run, so a record that nobody has used must not last.
_EXPIRY_SECONDS = 30 * 86400


class MachineRecord(NamedTuple):
    version: str
    #: Equal only for equal bytes, on whichever machine. Empty if it is not known.
    content: str
    #: The conversion's file name, and the text whose digest is in its header.
    file_name: str
    made_from: str
    #: Whether the source goes on after the pickle that was converted. Only old records say so.
    has_more: bool = False
    #: The classes and functions in the source that need trust. None in a record from before trust.
    code: list[str] | None = None


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


class MachineRecords:
    """The records of one source. The names of all its files start with `stem`."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self.stem = folder, digest(identity).hex()[:32]
        self.machine = digest(socket.gethostname()).hex()[:16]
        self._own = folder / f"{self.stem}.{self.machine}.json"

    def own(self) -> MachineRecord | None:
        with contextlib.suppress(OSError):
            os.utime(self._own)
        return _read(self._own)

    def all(self) -> dict[Path, MachineRecord]:
        paths = self.folder.glob(f"{self.stem}.*.json")
        return {path: record for path in paths if (record := _read(path))}

    def keep(self, record: MachineRecord) -> None:
        """Make this the machine's record, and delete the conversions that none names any longer."""
        with contextlib.suppress(OSError):  # a read-only folder's conversions can still be used
            before = self.all()
            with atomic_write(self._own) as temporary:
                temporary.write_text(json.dumps(record))
            for path in before:
                if time.time() - path.stat().st_mtime > _EXPIRY_SECONDS:
                    path.unlink()
            in_use = {kept.file_name for kept in (record, *self.all().values())}
            unrecorded = f"{self.stem}.lazydict"  # as lazyres 0.1.0 named it
            for file_name in {unrecorded, *(old.file_name for old in before.values())} - in_use:
                with contextlib.suppress(FileNotFoundError):
                    files.remove(self.folder / file_name)


def _read(path: Path) -> MachineRecord | None:
    try:
        with open(path, "rb", opener=files.open_descriptor) as file:
            return MachineRecord(*json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None


_ATTEMPTS = 3
_HASH_STEP_MB = 32  # between two looks at the converting child
_CODE_BYTES = 1 << 20  # for the names that the child reports


def converted(
    path_or_url: str | os.PathLike[str],
    cache_dir: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
    trusted: bool = False,
    hedge: bool = True,
    versions: dict[str, Version] | None = None,
) -> Table:
    """The table for the source's version in `versions`, or else its current one, which is added."""
    versions, place = {} if versions is None else versions, os.fspath(path_or_url)
    expected = versions.get(place)
    reopen = functools.partial(open_file, Location.of(path_or_url, storage_options, hedge=hedge))
    for _ in range(_ATTEMPTS):
        with reopen() as source, contextlib.ExitStack() as stack:
            folder = cache_folder(cache_dir)
            conversion = _Conversion(source, reopen, folder, stack, trusted)
            try:
                with explaining_machine(source, folder):
                    table, record = conversion.open(expected)
            except ChangedError:
                if expected:
                    raise
                continue
        if record.has_more:
            raise ValueError(f"Cannot open {source.name}: {SEVERAL_PICKLES}.")
        if record.code and not trusted:  # it was converted with more trust than this use has
            for name in trust.forbidden(record.code, record.file_name):
                raise ValueError(f"Cannot open {source.name}: {needs_trust(name)}.")
        versions[place] = conversion.version
        return table
    raise OSError(
        f"{source.name} changed each of the {_ATTEMPTS} times that it was converted. "
        "Try again when it has been written."
    )


class _Conversion:
    """One attempt to find or make a source's conversion. Raises `ChangedError` if it changes."""

    def __init__(
        self,
        source: File,
        reopen: Callable[[], Any],
        folder: Path,
        stack: contextlib.ExitStack,
        trusted: bool,
    ) -> None:
        self.version, self._source, self._reopen = source.version, source, reopen
        self._records, self._stack = MachineRecords(folder, source.identity), stack
        self._progress = stack.enter_context(Progress(source.name))
        self._opened: Any = None
        self._trusted = trusted
        # A mounted folder's files are read as remote ones are, even if they lie on a disk.
        self._is_from_elsewhere = source.is_remote and not is_local(source.identity)
        self._hash, self._hashed = hashlib.sha256(), 0
        #: An ETag or the like means the same on every machine, so it can stand for the content.
        self._needs_hash = not (source.is_remote and source.version.tag)

    def open(self, expected: Version | None) -> tuple[Table, MachineRecord]:
        if expected and (found := self._recorded(expected)):
            self.version = expected
            return found
        if not self.version.tag:  # the server states no version, so only the bytes can tell
            self.version = self.version._replace(changed=self._content())
            if expected and expected != self.version:
                raise changed(self._source.name)
        elif expected:
            self._source.require_version(expected)
        while not (found := self._recorded(self.version) or self._equal() or self._unrecorded()):
            known = self._records.all()
            with file_lock(self._records.folder / self._records.stem):
                # If another process has converted meanwhile, compare outside the lock: hundreds of
                # nodes may each have to hash their copy.
                if self._records.all() == known and not self._equal():
                    return self._convert()
        return found

    def _open(self, record: MachineRecord) -> tuple[Table, MachineRecord] | None:
        path = self._records.folder / record.file_name
        table = open_table(path, digest(record.made_from), self._source.name)
        if table is None:
            return None
        if record.code is None and not self._trusted:
            try:
                record = record._replace(code=self._code_in(table))
            except Exception:  # converting the source again says why
                return None
        return table, record

    def _code_in(self, table: Table) -> list[str]:
        """For a copy that an older release made without a guard. Each lookup would run its code."""
        if not self._source.is_remote and is_plain_pickle(self._file):
            return []
        guard = trust.ConvertedGuard()
        for position in range(table.count):
            key = table.key(position).removeprefix(bytes([keys.UNIQUE]))
            for stored in (key, table.record(position)):
                if stored[0] == values.PICKLED:
                    load_pickle(io.BytesIO(stored), guard)
        return sorted(guard.code)

    def _recorded(self, version: Version) -> tuple[Table, MachineRecord] | None:
        record = self._records.own()
        if record and record.version == _as_text(version):
            found = self._open(record)
            if found and found[1] != record:
                self._records.keep(found[1])
            return found
        # The very same file, down to its change time, is on a disk that the machines share.
        for record in self._records.all().values():
            if record.version == _as_text(version) and (found := self._open(record)):
                self._records.keep(found[1])
                return found
        return None

    def _equal(self) -> tuple[Table, MachineRecord] | None:
        """A conversion of the same bytes, made on another machine or before a `touch`."""
        for record in self._records.all().values():
            may_match = record.content.startswith(f"{self._source.size} ")
            if may_match and record.content == self._content() and (found := self._open(record)):
                self._check_unchanged()
                self._records.keep(found[1]._replace(version=_as_text(self.version)))
                return found
        return None

    def _unrecorded(self) -> tuple[Table, MachineRecord] | None:
        """A conversion by lazyres 0.1.0, which kept no records, if it is provably current."""
        size, tag, changed_at = self.version
        # That release's text for a version. For fsspec it was a list that began with the size.
        made_from = f"{size} [{size}, {tag[1:]}" if tag[:1] == "[" else f"{size} {size}:{tag}"
        name = f"{self._records.stem}.lazydict"
        record = MachineRecord(_as_text(self.version), "", name, made_from)
        # It missed a change within the second of a Last-Modified, and one that only ctime shows.
        if tag in ("", changed_at) or not (found := self._open(record)):
            return None
        if not self._source.is_remote and (
            fstat(self._file.fileno()).st_ctime_ns >= found[0].written_ns
            or may_hold_several(self._file)
        ):
            return None
        self._records.keep(found[1])
        return found

    def _convert(self) -> tuple[Table, MachineRecord]:
        def job() -> None:
            with explaining_loading(self._source.name):
                file.seek(0)
                guard = Guard(self._trusted, self._is_from_elsewhere)
                data = load_dict(io.BufferedReader(Counted(file, progress), 1 << 20), guard)
                write_table(output, data, digest(made_from), progress)
                report.write(json.dumps(sorted(guard.code)).encode() + b"\n")

        def while_waiting() -> None:
            progress.draw()
            self._hash_some()

        records, progress, version = self._records, self._progress, _as_text(self.version)
        made_from = f"{records.machine} {version}"
        path = records.folder / f"{records.stem}.{digest(made_from).hex()[:16]}.lazydict"
        report = mmap.mmap(-1, _CODE_BYTES)  # shared with the child
        self._check_unchanged()  # the wait for the lock may have been long
        with atomic_write(path) as output:
            try:
                file = self._file
                progress.start("reading", self._source.size)
                run_in_child(job, while_waiting)
                report.seek(0)
                code = json.loads(report.readline())
                record = MachineRecord(version, self._content(), path.name, made_from, code=code)
            except Exception:
                self._check_unchanged()  # a file that is being rewritten looks cut off
                raise
            self._check_unchanged()
        records.keep(record)
        if not (found := self._open(record)):  # someone has emptied the folder just now
            raise changed(str(path))
        return found

    def _check_unchanged(self) -> None:
        with self._reopen() as current:
            current.require_version(self._source.version)

    def _content(self) -> str:
        while self._hash_some():
            pass
        proof = self._hash.hexdigest() if self._needs_hash else self.version.tag
        return f"{self._source.size} {proof}"

    def _hash_some(self) -> bool:
        """Whether more is left. It reads by position, since the child shares the file's offset."""
        for _ in range(_HASH_STEP_MB):
            data = self._needs_hash and pread(self._file.fileno(), 1 << 20, self._hashed)
            if not data:
                return False
            self._hash.update(data)
            self._hashed += len(data)
        return True

    @property
    def _file(self) -> Any:
        self._opened = self._opened or self._open_locally()
        return self._opened

    def _open_locally(self) -> Any:
        """A local file: the child cannot use our connections, and torch's files need seeking."""
        if not self._source.is_remote:
            return self._stack.enter_context(io.FileIO(self._source.name, opener=open_descriptor))
        self._progress.start("downloading", self._source.size)
        # It has no name, so a kill leaves nothing behind.
        file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._records.folder))  # noqa: SIM115
        for piece in self._source.pieces():
            file.write(piece)
            self._progress.reach(file.tell())
        file.flush()
        return file


def _as_text(version: Version) -> str:
    return " ".join(map(str, version))
