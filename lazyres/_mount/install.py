"""`mount`: the one place where lazyres patches the standard library.

A mounted folder exists on no disk. `patching` sends each call that names a path in it to `calls`
or `libraries`, which answer from a `Mount` (`folder`) and its listing (`tree`).

Handing the mounts to spawned workers. Forked ones have them anyway.

They go the way of multiprocessing's own secret key, and so are in place before a worker's dataset
is unpickled. The options, which may hold secrets, are in no pickle that the user can make.

What the first mount does to a process: it patches, and then tests that the patches work.
"""

import builtins
import dataclasses
import glob
import io
import os
import platform
import shutil
import sys
import threading
import time
from collections.abc import Callable
from inspect import isbuiltin
from pathlib import Path
from typing import Any

from lazyres._mount import calls
from lazyres._mount.folder import MARK, TOP, Mount, mounts
from lazyres._mount.libraries import PATCHERS
from lazyres._mount.patching import AfterImport, Builtin, Patches, diverted, replace
from lazyres._mount.tree import Tree, record
from lazyres._os.private.data_libraries import file_openers
from lazyres._os.private.multiprocessing import is_worker_starting, passed_to_children
from lazyres._os.private.python import native_copy
from lazyres._storage.location import CacheDir, CacheSize, Location, Options
from lazyres._storage.urls import is_local, local_path

_lock = threading.Lock()
#: The calls that fail the test. None until the process is patched.
_failed: list[str] | None = None


def patch_process() -> None:
    global _failed
    with _lock:
        if _failed is None:
            _patch()
            _failed = _failing_calls()
    if _failed:
        raise RuntimeError(
            f"lazyres.mount does not work on Python {platform.python_version()}, where these miss "
            f"the files of a mounted folder: {', '.join(_failed)}. Upgrade lazyres, or read "
            "through lazyres.object_store."
        )


def _patch() -> None:
    patches: Patches = {}
    for module in (io, builtins):  # the same function, unless someone else has patched one
        original = vars(module)["open"]
        patch = diverted(original, calls.open_file, "file")
        patches[original] = Builtin(patch, module.__name__, "open")
    for name, mounted in (calls.OF_ONE_PATH | calls.OF_TWO_PATHS).items():
        if original := getattr(os, name, None):
            patch = diverted(original, mounted, "path" if name in calls.OF_ONE_PATH else "src")
            if name in calls.OF_TWO_PATHS:
                patch = diverted(patch, calls.refuse_writing, "dst", position=1)
            patches[original] = Builtin(patch, "os", name)
    patches[shutil.copyfile] = diverted(shutil.copyfile, calls.copyfile, "src")
    if sys.platform == "win32":
        patches |= _for_windows()
    if io.open.__module__ == "io":  # until Python 3.12. An object that holds it must still pickle.
        io.open.__module__ = "_io"
    for name, patcher in PATCHERS.items():
        if imported := sys.modules.get(name):
            patches |= patcher(imported)
    replace(patches)
    file_openers()[None] = open
    sys.meta_path.insert(0, AfterImport(PATCHERS))


def _for_windows() -> Patches:
    patches: Patches = {}
    for name, mounted in calls.OF_OS_PATH.items():
        original = getattr(os.path, name)
        patch = diverted(original, mounted, "s" if name == "isdir" else "path")
        if isbuiltin(original):
            patches[original] = Builtin(patch, "os.path", name)
        elif name == "realpath":  # the others are Python's, and call `os.stat`
            patches[original] = patch
    if copy := native_copy():
        patch = diverted(copy, calls.copyfile, "existing_file_name")
        patches[copy] = diverted(patch, calls.refuse_writing, "new_file_name", position=1)
    return patches


def _failing_calls() -> list[str]:
    """A function that has kept an original finds nothing, which looks like an empty dataset."""
    root = f"{TOP}{MARK}{0:016}"
    file = Path(root, "a", "b")
    tests: dict[str, Callable[[], Any]] = {
        "os.walk": lambda: [names for _, _, names in os.walk(root)] == [[], ["b"]],
        "os.path": lambda: os.path.isfile(file) and os.path.isdir(root) and os.path.exists(file),
        "glob": lambda: glob.glob(os.path.join(root, "**", "b"), recursive=True) == [str(file)],
        "Path.glob": lambda: [*Path(root).rglob("*/*"), *Path(root).glob("a/b")] == [file] * 2,
        "Path.iterdir": lambda: list(file.parent.iterdir()) == [file],
        "Path.is_file": lambda: file.is_file() and file.resolve(strict=True).exists(),
        "Path.read_bytes": lambda: file.read_bytes() == b"",
    }
    mounts[root] = Mount(root, root, "", Tree([record("/a/b", "0 ")]))
    try:
        return [name for name, test in tests.items() if not _passes(test)]
    finally:
        del mounts[root]


def _passes(test: Callable[[], Any]) -> bool:
    try:
        return bool(test())
    except (OSError, AttributeError, TypeError):
        return False


class _Mounts:
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, ({root: mount.pack() for root, mount in mounts.copy().items()},)


def _receive(parents: dict[str, tuple[Any, ...]]) -> _Mounts:
    mounts.update({root: Mount.unpack(*packed) for root, packed in parents.items()})
    patch_process()
    return _Mounts()


def pass_on_mounts() -> None:
    passed_to_children()[__name__] = _Mounts()


def mount(
    url: str | os.PathLike[str],
    *,
    storage_options: Options | None = None,
    cache: CacheSize = None,
    cache_dir: CacheDir = None,
    hedge: bool = True,
    **options: Any,
) -> str:
    """The path of a read-only folder that shows the objects below `url`, with no FUSE.

        root = lazyres.mount("s3://my-bucket/imagenet", cache="200GB")
        dataset = torchvision.datasets.ImageFolder(f"{root}/train", transform)

    `storage_options`, `cache`, `cache_dir`, `hedge` and `options` are as for `object_store`. It
    lists the objects once, and anew at each further call. The folder is there for Python's own
    file functions, h5py, `cv2.imread` and torchvision, in this process and its workers. Any other
    library that opens files in C does not find it.
    """
    url = os.fspath(url)
    url = local_path(url) if is_local(url) and "::" not in url else url
    options = dict(storage_options or {}) | options
    location = Location.of(url, options, cache, cache_dir, hedge)
    if location.cache:  # its hits must not be older than the listing, even in a field's factory
        settings = location.cache._replace(since=time.perf_counter_ns())
        location = dataclasses.replace(location, cache=settings)
    new = Mount.of(location)
    patch_process()
    # A spawned worker runs its script's imports again. It is about to get its parent's listing,
    # or has it already.
    if not is_worker_starting():
        new.list()
        mounts[new.root] = new
    pass_on_mounts()
    return mounts.setdefault(new.root, new).root
