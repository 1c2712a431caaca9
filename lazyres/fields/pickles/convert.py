"""From a source to its cache file: converted once, whoever else is asking."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.fields.cache import cache_folder, locked, published
from lazyres.fields.pickles.child import ChildDied, run_in_child
from lazyres.fields.pickles.formats import Unusable, load
from lazyres.fields.pickles.progress import Counted, Progress
from lazyres.fields.pickles.table import Table, open_table
from lazyres.fields.pickles.writer import write_table
from lazyres.fields.sources import Source, is_local, open_source

_ATTEMPTS = 3
_DOWNLOAD_BYTES = 32 << 20  # large enough that a request's latency does not count
_READERS = ("joblib", "lz4")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Changed(Exception):
    """The source is no longer the version that the conversion began with."""


def converted(
    path_or_url: str | os.PathLike[str],
    cache_dir: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
) -> Table:
    """The table for the source as it is now."""

    def current_stamp() -> bytes:
        with open_source(path_or_url, storage_options) as source:
            return _stamp(source)

    for _ in range(_ATTEMPTS):
        with open_source(path_or_url, storage_options) as source:
            # One name for all versions of a source, so that publishing removes the older one.
            path = cache_folder(cache_dir) / f"{_digest(source.identity).hex()[:32]}.lazydict"
            if table := open_table(path, _stamp(source), source.name):
                return table
            with contextlib.suppress(_Changed), _explaining(source, path), locked(path):
                if table := open_table(path, _stamp(source), source.name):
                    return table
                with published(path) as output, _unchanged(source, current_stamp):
                    _convert(source, is_local(path_or_url), output)
                if table := open_table(path, _stamp(source), source.name):
                    return table
    raise OSError(
        f"{source.name} changed each of the {_ATTEMPTS} times that it was converted. "
        "Try again when it has been written."
    )


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


def _stamp(source: Source) -> bytes:
    return _digest(f"{source.size} {source.version}")


@contextlib.contextmanager
def _unchanged(source: Source, current_stamp: Callable[[], bytes]) -> Iterator[None]:
    def check() -> None:
        if current_stamp() != _stamp(source):
            raise _Changed

    check()  # the wait for the lock may have been long
    try:
        yield
    except Exception:
        check()  # a file that is being rewritten looks cut off
        raise
    check()


@contextlib.contextmanager
def _explaining(source: Source, path: Path) -> Iterator[None]:
    try:
        yield
    except ChildDied as death:
        raise ResourceError(
            f"The process that was converting {source.name} {death}. It may have run out of "
            "memory: the whole dict must fit once, while it is converted."
        ) from None
    except OSError as error:
        if error.errno in _NO_ROOM or path.name in str(error.filename):
            raise OSError(
                error.errno,
                f"Cannot write the converted copy of {source.name} ({source.size:,} bytes) to "
                f"{path.parent}: {os.strerror(error.errno or 0)}. Choose another folder with "
                "cache_dir= or LAZYRES_CACHE_DIR.",
            ) from None
        raise


def _convert(source: Source, local: bool, output: Path) -> None:
    def job() -> None:
        with _naming(source.name):
            file.seek(0)
            data = load(io.BufferedReader(Counted(file, progress), 1 << 20))
            if not isinstance(data, Mapping):
                raise Unusable(f"it holds an object of type {type(data).__name__}, not a dict")
            write_table(output, data, _stamp(source), progress)

    progress, outcome = Progress(source.name), "stopped"
    try:
        # The child cannot use this process's connections, and torch's files need seeking.
        with source.stream() if local else _downloaded(source, output.parent, progress) as file:
            progress.start("reading", source.size)
            run_in_child(job, progress.draw)
        outcome = "done"
    finally:
        progress.finish(outcome)


@contextlib.contextmanager
def _downloaded(source: Source, folder: Path, progress: Progress) -> Iterator[Any]:
    progress.start("downloading", source.size)
    # The file has no name, so a kill leaves nothing behind.
    with tempfile.TemporaryFile(dir=folder) as file, source.stream(whole=True) as remote:
        while file.write(remote.read(_DOWNLOAD_BYTES)):
            progress.reach(file.tell())
        file.flush()
        yield file


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turn whatever a pickle's code raises into an error that names the file, and can travel."""
    start = f"Cannot convert {name}"
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"{start}: the whole dict must fit in memory once.") from error
    except (ImportError, AttributeError) as error:
        package = (error.name or "").partition(".")[0]
        if isinstance(error, ModuleNotFoundError) and package in _READERS:
            raise ModuleNotFoundError(
                f"{start}: it was saved with {package}. Run: pip install {package}", name=package
            ) from error
        raise ResourceError(
            f"{start}: {type(error).__name__}: {error}. The packages and classes that it was "
            "saved with must be importable here."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 report bad data without one
            raise OSError(error.errno, f"{start}: {error.strerror}", error.filename) from error
        if type(error) is Unusable:
            raise ValueError(f"{start}: {error}.") from error
        raise ValueError(
            f"{start}: it may be cut off, or not be a pickle, joblib or torch.save file. "
            f"Loading it raised {type(error).__name__}: {error}"
        ) from error
