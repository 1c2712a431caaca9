"""`mount`, and what its first call does to a process: it patches, and tests the patches."""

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
from lazyres._mount.folder import ROOT_PARENT, ROOT_PREFIX, Mount, mounts
from lazyres._mount.libraries import PATCHERS
from lazyres._mount.listing import shared_tree
from lazyres._mount.patching import BuiltinPatch, PatchAfterImport, Patches, apply_patches, diverted
from lazyres._os.private.data_libraries import file_openers
from lazyres._os.private.multiprocessing import PassedToChildren, is_worker_starting
from lazyres._os.private.python import native_copy
from lazyres._storage.location import CacheDir, CacheSize, Location, Options
from lazyres._storage.tree import make_record
from lazyres._storage.urls import is_local, local_path

_patching_lock = threading.Lock()
_import_hook = PatchAfterImport(PATCHERS)
#: The file functions that have failed the last self-test.
_broken_calls: list[str] = []


def mount(
    url: str | os.PathLike[str],
    *,
    storage_options: Options | None = None,
    cache: CacheSize = None,
    cache_dir: CacheDir = None,
    hedge: bool = True,
    archives: bool = False,
    **options: Any,
) -> str:
    """The path of a read-only folder that shows the objects below `url`, with no FUSE.

        root = lazyres.mount("s3://my-bucket/imagenet", cache="200GB")
        dataset = torchvision.datasets.ImageFolder(f"{root}/train", transform)

    `storage_options`, `cache`, `cache_dir`, `hedge`, `archives` and `options` are as for
    `object_store`, and `url` may name a zip or a tar. It lists the objects once, and anew at each
    further call. The folder is there for Python's own file functions, h5py, and the usual libraries
    for pictures, video, audio and tables, in this process and its workers. For any other library
    that opens files in C, use `lazyres.local`.

    Call it in a statement of its own. In `os.listdir(lazyres.mount(url))`, Python has taken the
    function before the first `mount` can patch it.
    """
    url = os.fspath(url)
    if is_local(url) and "::" not in url:
        url = local_path(url)
    location = Location.of(url, {**(storage_options or {}), **options}, cache, cache_dir, hedge)
    # Whatever was confirmed after `since` is trusted. It moves to now, so that nothing is older
    # than this listing.
    location = dataclasses.replace(location, since=time.perf_counter_ns(), archives=archives)
    new = Mount.of(location)
    _patch_process()

    if is_worker_starting():
        # A spawned worker runs its script's imports again. It is about to get its parent's
        # listing, or has it already.
        mounts.setdefault(new.root, new)
    else:
        new.list_files()
        mounts[new.root] = new
    _passed_mounts.set(_MountsForChildren())
    return new.root


class _MountsForChildren:
    """Pickles as all mounts of this process, for spawned workers. Forked ones have them anyway.

    It travels with multiprocessing's own settings. So the mounts are in place before a worker's
    dataset is unpickled, and their options, which may hold secrets, are in no pickle of the user's.
    """

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object]]:
        return _receive_mounts, ([each.pack() for each in mounts.copy().values()],)


_passed_mounts = PassedToChildren[_MountsForChildren](__name__)


def _receive_mounts(packed: list[Callable[[], Mount]]) -> _MountsForChildren:
    for unpack in packed:
        received = unpack()
        mounts[received.root] = received
    _patch_process()
    return _MountsForChildren()


def _patch_process() -> None:
    """Patch the file functions that lack their patch. Raises if a patch does not take effect.

    Each mount looks again, since a function may have been replaced by a test's mock until now.
    """
    global _broken_calls
    with _patching_lock:
        if _install_patches() or _broken_calls:
            _broken_calls = _find_broken_calls()
    if _broken_calls:
        raise RuntimeError(
            f"lazyres.mount does not work on Python {platform.python_version()}, where these miss "
            f"the files of a mounted folder: {', '.join(_broken_calls)}. Upgrade lazyres, or read "
            "through lazyres.object_store."
        )


def _install_patches() -> bool:
    """Returns whether any function lacked its patch."""
    patches = _standard_library_patches()
    if sys.platform == "win32":
        patches |= _windows_patches()
    for name, patcher in PATCHERS.items():
        module = sys.modules.get(name)
        if module is not None:
            patches |= patcher(module)

    # Until Python 3.12, `open` is pickled as `io.open`, which is about to be the patch. An object
    # that holds the original must still pickle, and `_io` keeps that one.
    if isbuiltin(io.open) and io.open.__module__ == "io":
        io.open.__module__ = "_io"
    if not apply_patches(patches):
        return False
    file_openers()[None] = io.open  # NumPy keeps the original in a dict
    if _import_hook not in sys.meta_path:
        sys.meta_path.insert(0, _import_hook)
    return True


def _standard_library_patches() -> Patches:
    patches: Patches = {}
    for module in (io, builtins):  # the same function, unless someone else has patched one
        original = vars(module)["open"]
        patch = diverted(original, calls.open_file, "file")
        patches[original] = BuiltinPatch(patch, module.__name__, "open")

    for name, on_mount in (calls.OS_FUNCTIONS | calls.OS_FUNCTIONS_OF_TWO_PATHS).items():
        original = getattr(os, name, None)
        if original is None:  # not on this system
            continue
        if name in calls.OS_FUNCTIONS:
            patch = diverted(original, on_mount, "path")
        else:
            patch = diverted(original, on_mount, "src")
            patch = diverted(patch, calls.refuse_writing, "dst", position=1)
        patches[original] = BuiltinPatch(patch, "os", name)

    patches[shutil.copyfile] = diverted(shutil.copyfile, calls.copyfile, "src")
    return patches


def _windows_patches() -> Patches:
    patches: Patches = {}
    for name, on_mount in calls.OS_PATH_FUNCTIONS.items():
        original = getattr(os.path, name)
        keyword = "s" if name == "isdir" else "path"
        patch = diverted(original, on_mount, keyword)
        if isbuiltin(original):
            patches[original] = BuiltinPatch(patch, "os.path", name)
        elif name == "realpath":  # where the others are written in Python, they call `os.stat`
            patches[original] = patch

    copy = native_copy()
    if copy is not None:
        patch = diverted(copy, calls.copyfile, "existing_file_name")
        patches[copy] = diverted(patch, calls.refuse_writing, "new_file_name", position=1)
    return patches


def _find_broken_calls() -> list[str]:
    """Try Python's file functions on a mount of one empty file, and name those that miss it.

    A function that has kept an unpatched original finds nothing, which looks like an empty dataset.
    """
    root = f"{ROOT_PARENT}{ROOT_PREFIX}{0:016}"
    file = Path(root, "a", "b")
    tests: dict[str, Callable[[], bool]] = {
        "os.walk": lambda: [names for _, _, names in os.walk(root)] == [[], ["b"]],
        "os.path": lambda: os.path.isfile(file) and os.path.isdir(root) and os.path.exists(file),
        "glob": lambda: glob.glob(os.path.join(root, "**", "b"), recursive=True) == [str(file)],
        "Path.glob": lambda: [*Path(root).rglob("*/*"), *Path(root).glob("a/b")] == [file] * 2,
        "Path.iterdir": lambda: list(file.parent.iterdir()) == [file],
        "Path.is_file": lambda: file.is_file() and file.resolve(strict=True).exists(),
        "Path.read_bytes": lambda: file.read_bytes() == b"",
    }
    tree = shared_tree([make_record("/a/b", listed="0 ")])  # size 0, so that no request is made
    mounts[root] = Mount(root, name=root, location="", tree=tree)
    try:
        return [name for name, test in tests.items() if not _passes(test)]
    finally:
        del mounts[root]


def _passes(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except (OSError, AttributeError, TypeError):
        return False
