"""What the first mount does to a process: it patches, and then tests that the patches work."""

import builtins
import glob
import io
import os
import platform
import shutil
import sys
import threading
from collections.abc import Callable
from inspect import isbuiltin
from pathlib import Path
from typing import Any

from lazyres.mounting import calls
from lazyres.mounting.folder import MARK, TOP, Mount, locate, mounts
from lazyres.mounting.libraries import PATCHERS
from lazyres.mounting.patching import AfterImport, Builtin, Patches, diverted, replace
from lazyres.mounting.tree import Tree, record
from lazyres.storage import opening
from lazyres.system.private.numpy import file_openers
from lazyres.system.private.windows import native_copy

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
    opening.find_mounted = lambda path: (place := locate(path)) and place.file()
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
