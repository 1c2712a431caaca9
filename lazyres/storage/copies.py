"""Temporary copies of objects, for code that needs a real file.

They lie in the system's temporary folder, so the cache's folder stays within its size. A copy is
named after its process. The next process that makes one removes those that a killed one has left.
"""

import contextlib
import functools
import os
import re
import tempfile
import threading
from collections.abc import Hashable, Iterable, Iterator

from lazyres.core.log import warn_once
from lazyres.core.worker import current_process
from lazyres.storage.cache.job import is_running, this_process
from lazyres.storage.file import File
from lazyres.storage.open_files import OpenFile
from lazyres.system.files import open_descriptor, remove

_NAME = re.compile(r"lazyres-copy-(\w+-\d+-\d+)-")
_SUFFIX = re.compile(r'\.[^/\\:*?"<>|\0-\x1f]{0,60}\Z')  # all of ".nii.gz", if Windows allows it
#: A file of up to this size may well be read whole for one sample.
MODERATE = 16 << 20
# What a process keeps besides its newest copy.
_KEPT_FILES, _KEPT_BYTES = 64, 2 << 30


@contextlib.contextmanager
def temporary_copy(name: str, pieces: Iterable[bytes]) -> Iterator[str]:
    """The path of a file that holds `pieces` and has the suffix of `name`, for the block."""
    suffix, process = _SUFFIX.search(name), current_process()
    if (prefix := process.shared.get(temporary_copy)) is None:
        prefix = process.shared[temporary_copy] = f"lazyres-copy-{this_process()}-"
        _remove_abandoned()
    descriptor, path = tempfile.mkstemp(suffix[0] if suffix else "", prefix)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        yield path
    finally:
        if process is current_process():
            _remove_when_closed(process.shared.setdefault(_remove_when_closed, []), path)


def _remove_when_closed(left_open: list[str], newest: str) -> None:
    """Windows keeps a file that the user's library still has open. Each later copy tries again."""
    paths = [newest]
    with contextlib.suppress(IndexError):
        for _ in range(2):  # more than one, so that the list can shrink
            paths.append(left_open.pop(0))
    for path in paths:
        try:
            remove(path)
        except FileNotFoundError:  # the user may have moved it
            pass
        except PermissionError:
            left_open.append(path)


def _remove_abandoned() -> None:
    with os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            if found := _NAME.match(entry.name):
                with contextlib.suppress(OSError):  # it is gone, or another user's
                    if not is_running(found[1], entry.stat().st_mtime):
                        os.unlink(entry)


class KeptCopies:
    """A process's last few copies. `np.load(path, mmap_mode="r")` may well run for each sample."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: With their sizes, from the oldest to the newest.
        self._copies: dict[Hashable, tuple[OpenFile[str], int]] = {}
        self._dropped: set[Hashable] = set()

    @classmethod
    def of_process(cls) -> "KeptCopies":
        shared = current_process().shared
        kept: KeptCopies = shared.get(__name__) or shared.setdefault(__name__, cls())
        return kept

    def open(self, file: File) -> int | None:
        """A new descriptor of the file's copy, if one is kept."""
        if kept := self._copies.get((file.identity, file.version)):
            with contextlib.suppress(FileNotFoundError):  # a cleaner of the folder took it
                return open_descriptor(kept[0].value)
        return None

    def add(self, file: File, pieces: Iterable[bytes]) -> int:
        """Make a copy and open it."""
        if (key := (file.identity, file.version)) in self._dropped:
            warn_once(
                "Large remote files are copied to the local disk again and again, because a "
                "library maps them or wants their descriptors. Read them without `mmap_mode`, or "
                "seek to the rows that you need."
            )
        copy = OpenFile(functools.partial(temporary_copy, file.name, pieces))
        with self._lock:
            copies = self._copies
            copies.pop(key, None)
            while len(copies) > _KEPT_FILES or sum(n for _, n in copies.values()) > _KEPT_BYTES:
                if copies.pop(oldest := next(iter(copies)))[1] > MODERATE:
                    self._dropped.add(oldest)
            if file.version.tag:  # or nothing would tell the copy from a new version
                copies[key] = copy, file.size
        return open_descriptor(copy.value)
