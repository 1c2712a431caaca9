"""`local`, and the copies of mounted files that it shares with the patched libraries."""

import contextlib
import functools
import itertools
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from lazyres._mount.folder import Mount, MountedPath, locate
from lazyres._runtime.waits import gather
from lazyres._storage.copies import local_copy, temporary_copy, temporary_folder

AnyPath = TypeVar("AnyPath", bound="str | bytes | os.PathLike[Any]")

#: So many files are copied side by side. Each may hold a piece of 32 MB in memory.
COPIES_AT_ONCE = 16


@contextlib.contextmanager
def local(path: AnyPath) -> Iterator[AnyPath]:
    """A real file or folder for a path in a `mount`, to be read within the block.

        with lazyres.local(f"{root}/weather/2020.nc") as path:
            rain = netCDF4.Dataset(path)["rain"][:]

    It is for a library that opens files in C, and so does not find a mounted one. A file's copy
    has its suffix, and a folder's has all the files below it. With the mount's `cache`, they are
    fetched once on a machine. Any other path comes back as it is.
    """
    given: Any = path
    mounted = locate(os.fspath(given))
    if mounted is None:
        yield path
        return
    found, listed = mounted.find()
    copying: AbstractContextManager[str]
    if listed is None:
        copying = copy_with(mounted, paths_from(mounted.mount, f"{found}/"))
    else:
        copying = copy_of(mounted)
    with copying as copy:
        yield _spelt_like(path, copy)


def _spelt_like(given: object, path: str) -> Any:
    if isinstance(given, pathlib.PurePath):
        return type(given)(path)
    return os.fsencode(path) if isinstance(given, bytes) else path


def copy_of(mounted: MountedPath, needed_by: str = "") -> AbstractContextManager[str]:
    """A copy of one file. `needed_by` is as for `local_copy`."""
    content = mounted.content()
    if isinstance(content, bytes):
        return temporary_copy(mounted.rest, [content])
    return local_copy(content, needed_by=needed_by)


@contextlib.contextmanager
def copy_with(mounted: MountedPath, paths: Iterable[str], needed_by: str = "") -> Iterator[str]:
    """The place of `mounted` in a temporary folder that has these files of its mount, by name."""
    found, listed = mounted.find()
    wanted = set(paths) if listed is None else {found, *paths}
    with temporary_folder() as folder:
        copy = os.path.normpath(folder + found)
        os.makedirs(copy if listed is None else os.path.dirname(copy), exist_ok=True)
        place = functools.partial(_place, mounted.mount, folder, needed_by)
        gather([functools.partial(place, path) for path in sorted(wanted)], COPIES_AT_ONCE)
        yield copy


def _place(mount: Mount, folder: str, needed_by: str, path: str) -> None:
    target = folder + path
    os.makedirs(os.path.dirname(target), exist_ok=True)
    content = MountedPath(mount, path, mount.root + path).content()
    if isinstance(content, bytes):
        with open(target, "xb") as file:  # on macOS, "a" and "A" are one file, which must raise
            file.write(content)
    else:
        with local_copy(content, needed_by=needed_by) as copy:
            _link(copy, target)


def _link(copy: str, target: str) -> None:
    """Make `target` have the copy's bytes, also once a temporary copy is removed."""
    with contextlib.suppress(OSError):  # the cache may be on another disk
        os.link(copy, target)
        return
    if os.path.dirname(copy) != tempfile.gettempdir():
        with contextlib.suppress(OSError):  # Windows may refuse
            os.symlink(copy, target)
            os.stat(target)  # Wine makes no link, and raises nothing
            return
    with open(copy, "rb") as source, open(target, "xb") as file:
        shutil.copyfileobj(source, file)


def paths_from(mount: Mount, prefix: str) -> Iterator[str]:
    """The mount's files whose paths below the root start with `prefix`."""
    paths = (path for path, _ in mount.tree.files(prefix))
    return itertools.takewhile(lambda path: path.startswith(prefix), paths)
