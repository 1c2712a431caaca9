"""Finding the converted copy of a source, or making it: once, whoever else is asking.

Machines often share a cache folder, yet have different files at one path, even with equal inodes.
So a file's version means something only on its own machine, and each machine keeps a small record
of the version that it last saw. Machines whose records state the same content share a copy.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import json
import mmap
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from lazyres._formats.dicts import keys, loading, values
from lazyres._formats.dicts.child import ChildDied, run_in_child
from lazyres._formats.dicts.dict_file import DictFile, open_dict_file, write_dict_file
from lazyres._os import files
from lazyres._runtime.errors import ResourceError
from lazyres._storage.backend import ChangedError, Version, changed_error
from lazyres._storage.cache_folder import atomic_write, cache_folder, file_lock
from lazyres._storage.file import File
from lazyres._storage.location import Location, open_file
from lazyres._storage.progress import progress_bar, stderr_is_terminal
from lazyres._storage.urls import is_local

# A source that changes during each of this many conversions is still being written.
_ATTEMPTS = 3
# Containers get a new host name for each run, so a record that nobody uses must expire.
_RECORD_EXPIRY_SECONDS = 30 * 86400
# The parent hashes this many pieces of the source between two looks at its converting child.
_PIECES_PER_POLL = 32
_PIECE_BYTES = 1 << 20
# The room for the names of code that the child reports.
_CODE_NAMES_BYTES = 1 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MUST_FIT = "The whole dict must fit in memory once. Split it, or convert it on a larger machine."


class DictArguments(NamedTuple):
    """The arguments of `pickle_dict`. Stored pickles have them in this order."""

    path_or_url: str | os.PathLike[str]
    cache_dir: str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None
    trusted: bool
    hedge: bool

    @property
    def location(self) -> Location:
        return Location.of(self.path_or_url, self.storage_options, hedge=self.hedge)


class _MachineRecord(NamedTuple):
    """Which copy one machine uses for a source. It is stored as a JSON list."""

    version: str
    #: Equal only for equal bytes, on whichever machine. Empty if it is not known.
    content_id: str
    file_name: str
    #: The text whose digest is in the copy's header.
    made_from: str
    #: Whether the source goes on after the pickle that was converted. Only old records say so.
    has_more: bool = False
    #: The classes and functions in the source that need trust. An old record has None.
    code_names: list[str] | None = None


class _ConvertedCopy(NamedTuple):
    file: DictFile
    record: _MachineRecord


def open_converted(arguments: DictArguments, versions: dict[str, Version]) -> DictFile:
    """Open the source's copy. `versions` has the version to open, or gets the current one."""
    path_or_url = os.fspath(arguments.path_or_url)
    expected = versions.get(path_or_url)
    # A worker that finds the copy of its parent's version need not ask the source at all.
    known = expected if expected is not None and expected.tag else None
    for _ in range(_ATTEMPTS):
        with open_file(arguments.location, known) as source:
            folder = cache_folder(arguments.cache_dir)
            try:
                with _explaining_machine_errors(source, folder), contextlib.ExitStack() as stack:
                    conversion = _Conversion(arguments, source, folder, stack)
                    copy = conversion.find_or_make(expected)
            except ChangedError:
                if expected is not None:
                    raise
                continue
        _require_usable(copy.record, source.name, arguments.trusted)
        versions[path_or_url] = conversion.version
        return copy.file
    raise OSError(
        f"{source.name} changed each of the {_ATTEMPTS} times that it was converted. "
        "Try again when it has been written."
    )


def _require_usable(record: _MachineRecord, source_name: str, is_trusted: bool) -> None:
    if record.has_more:
        raise ValueError(f"Cannot open {source_name}: {loading.SEVERAL_PICKLES}.")
    if record.code_names and not is_trusted:  # the copy may have been made with more trust
        refused = loading.refused_names(record.code_names, record.file_name)
        if refused:
            raise ValueError(f"Cannot open {source_name}: {loading.needs_trust(refused[0])}.")


class _Conversion:
    """One attempt to find or make a source's copy. A change of the source is a `ChangedError`."""

    def __init__(
        self, arguments: DictArguments, source: File, folder: Path, stack: contextlib.ExitStack
    ) -> None:
        #: In the end, the version whose copy was opened.
        self.version = source.version
        self._arguments = arguments
        self._source = source
        self._folder = folder
        self._records = _MachineRecords(folder, source.identity)
        self._content = _SourceContent(source, folder, stack)

    def find_or_make(self, expected: Version | None) -> _ConvertedCopy:
        if expected is not None:
            copy = self._find_by_version(expected)
            if copy is not None:
                self.version = expected
                return copy
        if not self.version.tag:  # the server states no version, so only the bytes can tell
            self.version = self.version._replace(changed=self._content.content_id())
            if expected is not None and expected != self.version:
                raise changed_error(self._source.name)
        elif expected is not None:
            self._source.require_version(expected)
        while True:
            copy = self._find_current()
            if copy is not None:
                return copy
            known = self._records.all()
            with file_lock(self._folder / self._records.stem):
                # If another process has converted meanwhile, compare outside the lock: hundreds of
                # machines may each have to hash their source.
                if self._records.all() == known and self._find_by_content() is None:
                    return self._make()

    def _find_current(self) -> _ConvertedCopy | None:
        """Try the ways to an existing copy, from the cheapest on."""
        return self._find_by_version(self.version) or self._find_by_content() or self._find_old()

    def _find_by_version(self, version: Version) -> _ConvertedCopy | None:
        own = self._records.own()
        if own is not None and own.version == _as_text(version):
            candidates = [own]
        else:  # the very same file, down to its change time, may be on a disk that machines share
            records = self._records.all().values()
            candidates = [record for record in records if record.version == _as_text(version)]
        for record in candidates:
            copy = self._open(record)
            if copy is not None:
                if copy.record != own:
                    self._records.set_own(copy.record)
                return copy
        return None

    def _find_by_content(self) -> _ConvertedCopy | None:
        """Find a copy of the same bytes, which was made on another machine or before a `touch`."""
        for record in self._records.all().values():
            if not self._has_content(record.content_id):
                continue
            copy = self._open(record)
            if copy is not None:
                self._require_unchanged()
                self._records.set_own(copy.record._replace(version=_as_text(self.version)))
                return copy
        return None

    def _has_content(self, content_id: str) -> bool:
        size, _, proof = content_id.partition(" ")
        if size != str(self._source.size):
            return False
        if content_id == self._content.content_id():
            return True
        # A tag that came through fsspec is a list, in which a bucket's backend finds its own.
        is_fsspecs = self._source.is_remote and proof.startswith("[")
        return is_fsspecs and self._source.is_version(Version(self._source.size, proof))

    def _find_old(self) -> _ConvertedCopy | None:
        """Find a copy by lazyres 0.1.0, which kept no records, if it is provably current."""
        size, tag, changed_at = self.version
        if tag in ("", changed_at):  # that release missed a change within a Last-Modified's second
            return None
        # This is that release's text for a version. For fsspec it was a list with the size first.
        is_fsspec = tag.startswith("[")
        made_from = f"{size} [{size}, {tag[1:]}" if is_fsspec else f"{size} {size}:{tag}"
        file_name = self._records.unrecorded_file_name
        copy = self._open(_MachineRecord(_as_text(self.version), "", file_name, made_from))
        if copy is None:
            return None
        if not self._source.is_remote:
            # That release also missed a change that only ctime shows, and any further pickles.
            file = self._content.local_file()
            is_touched = files.fstat(file.fileno()).st_ctime_ns >= copy.file.status.st_mtime_ns
            if is_touched or loading.has_second_pickle(file):
                return None
        self._records.set_own(copy.record)
        return copy

    def _open(self, record: _MachineRecord) -> _ConvertedCopy | None:
        path = self._folder / record.file_name
        file = open_dict_file(path, _digest(record.made_from), self._source.name)
        if file is None:
            return None
        if record.code_names is None and not self._arguments.trusted:
            try:
                record = record._replace(code_names=self._code_names_in(file))
            except Exception:  # converting the source again will say what is wrong
                return None
        return _ConvertedCopy(file, record)

    def _code_names_in(self, file: DictFile) -> list[str]:
        """Check a copy that an older release made from any file. A lookup would run its code."""
        if not self._source.is_remote and loading.is_plain_pickle(self._content.local_file()):
            return []  # a local pickle may hold code
        loader = loading.ConvertedValueLoader()
        for position in range(file.count):
            stored_key = file.key(position).removeprefix(bytes([keys.UNIQUE]))
            for stored in (stored_key, file.record(position)):
                if stored[0] == values.PICKLED:
                    loader.load_pickle(io.BytesIO(stored))
        return sorted(loader.code_names)

    def _make(self) -> _ConvertedCopy:
        version = _as_text(self.version)
        made_from = f"{self._records.machine} {version}"
        path = self._folder / f"{self._records.stem}.{_digest(made_from).hex()[:16]}.lazydict"
        self._require_unchanged()  # the wait for the lock may have been long
        with atomic_write(path) as output:
            try:
                code_names = self._convert_in_child(output, _digest(made_from))
                content_id = self._content.content_id()
            except Exception:
                self._require_unchanged()  # a file that is being rewritten looks cut off
                raise
            self._require_unchanged()
        record = _MachineRecord(version, content_id, path.name, made_from, code_names=code_names)
        self._records.set_own(record)
        copy = self._open(record)
        if copy is None:  # someone has just emptied the folder
            raise changed_error(str(path))
        return copy

    def _convert_in_child(self, output: Path, source_digest: bytes) -> list[str]:
        """Load the source and write it to `output`. Return the names of code that it holds."""
        source = self._source
        file = self._content.local_file()
        # A mounted folder's files are read as remote ones are, even if they lie on a disk.
        is_from_elsewhere = source.is_remote and not is_local(source.identity)
        loader = loading.DictLoader(self._arguments.trusted, is_restricted=is_from_elsewhere)
        report = mmap.mmap(-1, _CODE_NAMES_BYTES)  # shared with the child

        def convert() -> None:
            with _explaining_source_errors(source.name):
                with _progress(source.name, "reading", source.size, "B") as show:
                    watched = io.BufferedReader(_WatchedFile(file, show), _PIECE_BYTES)
                    data = loader.load_dict(watched)
                with _progress(source.name, "writing", len(data), " keys") as show:
                    write_dict_file(output, data, source_digest, show)
                report.write(json.dumps(sorted(loader.code_names)).encode() + b"\n")

        run_in_child(convert, while_waiting=self._content.hash_some)
        report.seek(0)
        code_names: list[str] = json.loads(report.readline())
        return code_names

    def _require_unchanged(self) -> None:
        with open_file(self._arguments.location) as current:
            current.require_version(self._source.version)


class _SourceContent:
    """A source's bytes, which are downloaded and hashed only when that is needed, and only once."""

    def __init__(self, source: File, folder: Path, stack: contextlib.ExitStack) -> None:
        self._source = source
        self._folder = folder
        self._stack = stack
        self._file: IO[bytes] | None = None
        # An ETag or the like means the same on every machine, so it can stand for the content.
        self._needs_hash = not (source.is_remote and source.version.tag)
        self._hash = hashlib.sha256()
        self._hashed_bytes = 0
        self._is_hashed = False

    def local_file(self) -> IO[bytes]:
        """Return a real file: a child cannot use our connections, and torch needs to seek."""
        if self._file is None:
            if self._source.is_remote:
                self._file = self._download()
            else:
                file = io.FileIO(self._source.name, opener=files.open_descriptor)
                self._file = self._stack.enter_context(file)
        return self._file

    def content_id(self) -> str:
        if not self._needs_hash:
            return f"{self._source.size} {self._source.version.tag}"
        while not self._is_hashed:
            self.hash_some()
        return f"{self._source.size} {self._hash.hexdigest()}"

    def hash_some(self) -> None:
        if not self._needs_hash:
            return
        for _ in range(_PIECES_PER_POLL):
            # By position, since the converting child shares the file's offset.
            piece = files.pread(self.local_file().fileno(), _PIECE_BYTES, self._hashed_bytes)
            if not piece:
                self._is_hashed = True
                return
            self._hash.update(piece)
            self._hashed_bytes += len(piece)

    def _download(self) -> IO[bytes]:
        # The file has no name, so a kill leaves nothing behind.
        file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        with _progress(self._source.name, "downloading", self._source.size, "B") as show:
            for piece in self._source.pieces():
                file.write(piece)
                show(file.tell())
        file.flush()
        return file


class _MachineRecords:
    """The machines' records of one source. Its files' names all start with `stem`."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.stem = _digest(identity).hex()[:32]
        self.machine = _digest(socket.gethostname()).hex()[:16]
        self.unrecorded_file_name = f"{self.stem}.lazydict"  # as lazyres 0.1.0 named its copy
        self._folder = folder
        self._own_path = folder / f"{self.stem}.{self.machine}.json"

    def own(self) -> _MachineRecord | None:
        with contextlib.suppress(OSError):
            os.utime(self._own_path)  # a record that is used does not expire
        return _read_record(self._own_path)

    def all(self) -> dict[Path, _MachineRecord]:
        records = {}
        for path in self._folder.glob(f"{self.stem}.*.json"):
            record = _read_record(path)
            if record is not None:
                records[path] = record
        return records

    def set_own(self, record: _MachineRecord) -> None:
        """Store this machine's record. Delete expired records, and copies that no record names."""
        with contextlib.suppress(OSError):  # the copies in a read-only folder can still be used
            before = self.all()
            with atomic_write(self._own_path) as temporary:
                temporary.write_text(json.dumps(record))
            for path in before:
                if time.time() - path.stat().st_mtime > _RECORD_EXPIRY_SECONDS:
                    path.unlink()
            named_before = {self.unrecorded_file_name, *(old.file_name for old in before.values())}
            named = {record.file_name, *(kept.file_name for kept in self.all().values())}
            for file_name in named_before - named:
                with contextlib.suppress(FileNotFoundError):
                    files.remove(self._folder / file_name)


def _read_record(path: Path) -> _MachineRecord | None:
    try:
        with open(path, "rb", opener=files.open_descriptor) as file:
            return _MachineRecord(*json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


def _as_text(version: Version) -> str:
    return " ".join(map(str, version))


@contextlib.contextmanager
def _progress(name: str, stage: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Show a bar on a terminal during the block, which gets a function to say how much is done."""
    if not stderr_is_terminal():
        yield lambda done: None
        return
    title = f"Converting {os.path.basename(name)[-40:]}: {stage}"  # a longer one hides the bar
    with progress_bar(desc=title, total=total, unit=unit, unit_scale=True) as bar:
        yield lambda done: bar.update(max(done - bar.n, 0))  # a zip is read back and forth


class _WatchedFile(io.RawIOBase):
    """A binary file that reports its position after each read.

    It has no `fileno`, with which torch would read past a decompressor that wraps this file.
    """

    def __init__(self, file: Any, show_progress: Callable[[int], object]) -> None:
        self._file = file
        self._show_progress = show_progress

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._show_progress(self._file.tell())
        return count


@contextlib.contextmanager
def _explaining_source_errors(source_name: str) -> Iterator[None]:
    """In the child: turn any error into one that names the source, and that the parent can load."""
    start = f"Cannot convert {source_name}"
    try:
        yield
    except (ImportError, AttributeError) as error:
        package = (error.name or "").partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and package in ("joblib", "lz4"):
            raise ModuleNotFoundError(
                f"{start}: it was saved with {package}. Run: pip install {package}", name=package
            ) from error
        raise ResourceError(
            f"{start}: {type(error).__name__}: {error}. The packages and classes that it was "
            "saved with must be importable here."
        ) from error
    except loading.Unconvertible as error:
        raise ValueError(f"{start}: {error}.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 report bad data without one
            raise OSError(error.errno, f"{start}: {error.strerror}", error.filename) from error
        if files.shortage(error):
            raise MemoryError(f"{start}: memory has run out. {_MUST_FIT}") from error
        raise ValueError(
            f"{start}: it may be cut off or damaged, so copy or save it again. "
            f"Loading it raised {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def _explaining_machine_errors(source: File, folder: Path) -> Iterator[None]:
    """In the parent: explain the failures that are this machine's, and not the source's."""
    try:
        yield
    except ChildDied as death:
        raise ResourceError(
            f"The process that was converting {source.name} {death}. It may have run out of "
            f"memory. {_MUST_FIT}"
        ) from None
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        advice = files.shortage(error)
        if advice:
            raise OSError(error.errno, f"Cannot open {source.name}: {reason}. {advice}.") from error
        is_in_folder = Path(str(error.filename)).parent in (folder, folder.resolve())
        if error.errno in _NO_ROOM or (is_in_folder and error.filename != source.name):
            raise OSError(
                error.errno,
                f"Cannot write the converted copy of {source.name} ({source.size:,} bytes) to "
                f"{folder}: {reason}. Choose another folder with cache_dir= or LAZYRES_CACHE_DIR.",
            ) from None
        raise
