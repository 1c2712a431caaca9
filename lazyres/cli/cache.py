"""`lazyres cache`."""

import argparse
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lazyres.cli.usage import CLEAN, explained
from lazyres.core.sizes import format_size
from lazyres.storage.cache.budget import remove_source, source_sizes
from lazyres.storage.cache.marks import Marks
from lazyres.storage.cache.source import FOLDER
from lazyres.storage.cache_folder import cache_folder, named_folder
from lazyres.system import files

# The folder may hold the user's own files too. Locks and unfinished files belong to running jobs.
_KINDS = {
    "converted dict": re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{16})?\.lazydict"),
    "chunk index": re.compile(r"h5-index-[0-9a-f]{32}"),
}
_RECORD = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{16}\.json")


class _Item(NamedTuple):
    size: int
    kind: str
    last_use: str
    name: str
    remove: Callable[[], object]


def add_command(commands: Any) -> None:
    cache = commands.add_parser("cache", help="list what the cache folder holds, or clear it")
    cache.set_defaults(run=_cache)
    cache.add_argument(
        "target",
        metavar="FOLDER",
        nargs="?",
        help="a field's cache_dir; default: LAZYRES_CACHE_DIR, or else ~/.cache/lazyres",
    )
    cache.add_argument("--clear", action="store_true", help="remove it all; safe while jobs run")


def _cache(options: argparse.Namespace) -> int:
    with explained(OSError):
        folder = named_folder(options.target)
        items = []
        if folder.exists():
            folder = cache_folder(options.target)
            items = sorted([*_sources(folder), *_files(folder)], key=lambda item: -item.size)
        for item in items:
            print(f"{format_size(item.size):>9}  {item.kind:14}  {item.last_use:16}  {item.name}")
        if options.clear:
            for item in items:
                item.remove()
            for name in filter(_RECORD.fullmatch, os.listdir(folder) if items else ()):
                _remove(folder / name)
    total = format_size(sum(item.size for item in items))
    print(f"Removed {total} from {folder}" if options.clear else f"{total:>9}  in {folder}")
    return CLEAN


def _sources(folder: Path) -> Iterator[_Item]:
    reads = str(folder / FOLDER)
    for source, size in source_sizes(reads).items() if os.path.isdir(reads) else ():
        marks = Marks.read(os.path.join(reads, f"{source}.jobs"))
        last_use = "in use" if marks.is_in_use() else _date(marks.used)
        remove = functools.partial(remove_source, reads, source)
        yield _Item(size, "cached reads", last_use, marks.name or source, remove)


def _files(folder: Path) -> Iterator[_Item]:
    for path in folder.iterdir():
        for kind, pattern in _KINDS.items():
            if pattern.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    remove = functools.partial(_remove, path)
                    used = _date(max(status.st_atime, status.st_mtime))
                    yield _Item(files.disk_space(status), kind, used, path.name, remove)


def _remove(path: Path) -> None:
    """Not truncated: a job that has mapped the file goes on reading it."""
    with contextlib.suppress(FileNotFoundError):
        files.remove(path)


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else ""
