"""Recipes: for each type of handle, a function that says how to reopen it, or why not to.

Each module here has `RECIPES`, by "package.Class". This one has what they share: their result, the
source text for a fix, and the search for a handle's file.

A handle's own name may be relative to a folder that the process has left, or belong to another
file by now. So the kernel is asked first, where it tells (Linux), and the name only after that.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Hashable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple

from lazyres._fields.resource import Per
from lazyres._os.memory import mapped_files
from lazyres._runtime.errors import ResourceError
from lazyres._stored import stored

# The reasons for a refusal that several recipes give.
WRITABLE = "it is open for writing"
LOST = "its file has no name, or was deleted or replaced"
REMOTE = "the remote file may have changed"
SUBCLASS = "its class adds state of its own"

_PROC = "/proc/self" if sys.platform == "linux" else None


@dataclasses.dataclass(frozen=True)
class HandleInfo:
    """An open handle: what it is, and either how to reopen it or why that cannot be done."""

    #: In plain words: "a boto3 client".
    kind: str
    #: Source text that opens one like it, for the field that a fix shows. It holds no secret.
    source: str
    #: Why it cannot be reopened, as a clause that follows "because".
    why: str = ""
    #: That field's `per`. None if `source` is itself a field, such as `lazyres.h5_file(...)`.
    per: Per | None = "worker"
    #: False if a forked child can use it safely, so that only pickling is a problem.
    shared: bool = True
    #: `reopen(*args)` gives an equal handle. Handles among `args` are reopened first. If `why` is
    #: given too, the obstacle is in `args[0]`, the base that this handle was opened from.
    reopen: Callable[..., object] | None = dataclasses.field(default=None, repr=False)
    args: tuple[object, ...] = dataclasses.field(default=(), repr=False)
    #: Equal for two objects that wrap one handle. Without it, each object is a handle of its own.
    identity: Hashable = None
    #: The last of `args` is a position, to be brought up to date from `tell()`.
    seeks: bool = False
    #: Other owners may use the same value in this process, so `lazyres.close` only lets go of it.
    shared_in_process: bool = False
    #: It may become reopenable once the handle that it belongs to has been described.
    needs_parent: bool = False
    #: It may be no handle at all, so `adopt` warns where it would otherwise refuse.
    only_warn: bool = False

    @property
    def reopenable(self) -> bool:
        """Whether `adopt` takes the handle without being given a field."""
        return self.reopen is not None and not self.why

    def refused(self, why: str) -> HandleInfo:
        return dataclasses.replace(self, why=why)

    def reopened_by(self, reopen: Callable[..., object], *args: object) -> HandleInfo:
        return dataclasses.replace(self, reopen=reopen, args=args)


#: Describes a value of one type, or returns None if the value is no open handle.
Recipe = Callable[[Any], HandleInfo | None]


def call(function: str, *args: object, **options: object) -> str:
    """Return the source text of a call. Pass `...` for an argument that is not known."""
    parts = [_literal(argument) for argument in args]
    parts += [f"{name}={_literal(value)}" for name, value in options.items()]
    return f"{function}({', '.join(parts)})"


def _literal(value: object) -> str:
    return "..." if value is ... else repr(value)


def lazy_field(expression: str = "...", per: Per = "worker") -> str:
    """Return the source text of a field whose value is `expression`."""
    option = ', per="thread"' if per == "thread" else ""
    return f"lazyres.LazyResource(lambda self: {expression}{option})"


def field_for(handle: HandleInfo) -> str:
    """Return the source text of a field that opens a handle like this one."""
    return lazy_field(handle.source, handle.per) if handle.per else handle.source


def imports_for(source: str) -> list[str]:
    """Return the lines that import the modules which a field's source names, lazyres aside."""
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    modules = {ast.unparse(attribute.value) for attribute in attributes} & sys.modules.keys()
    return [f"import {module}" for module in sorted(modules - {"lazyres", "self"})]


@stored
class FileIdentity(NamedTuple):
    """One version of one file. The device is left out: it differs between the clients of NFS."""

    path: str
    inode: int
    #: Size and modification time. None for a format that allows a writer beside its readers.
    version: tuple[int, int] | None

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> FileIdentity:
        return cls(path, status.st_ino, (status.st_size, status.st_mtime_ns))

    def ignoring_changes(self) -> FileIdentity:
        return self._replace(version=None)

    @contextlib.contextmanager
    def opening(self) -> Iterator[str]:
        """Yield the path, and raise if it leads to another file before or after the block."""
        self._verify()
        yield self.path
        self._verify()

    def _verify(self) -> None:
        try:
            current = FileIdentity.of(self.path, os.stat(self.path))
        except FileNotFoundError:
            message = "The file was deleted or moved after the dataset opened it"
            raise FileNotFoundError(errno.ENOENT, message, self.path) from None
        if self not in (current, current.ignoring_changes()):
            raise changed_after_opening(self.path)


def changed_after_opening(path: str) -> ResourceError:
    return ResourceError(
        f"{path} was changed or replaced after the dataset opened it, so reopening it "
        "could give other data. Create the dataset again."
    )


def shown_path(file_id: FileIdentity | None) -> str | EllipsisType:
    """Return the path for a fix, or dots for the user to fill in."""
    return ... if file_id is None else file_id.path


def file_by_name(name: object) -> FileIdentity | None:
    """Return the regular file that has this name now."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    try:
        path = os.fsdecode(name)
        if not os.path.isabs(path):  # `abspath` would cancel `..` against a symbolic link
            path = os.path.join(os.getcwd(), path)
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FileIdentity.of(path, status) if stat.S_ISREG(status.st_mode) else None


def file_by_descriptor(
    descriptor: int, name: object, *, prefer_name: bool = False
) -> FileIdentity | None:
    """Return the file that is open as `descriptor`, if a path still leads to it."""
    candidates = [_kernel_path(f"fd/{descriptor}"), name]
    if prefer_name:
        candidates.reverse()
    opened = os.fstat(descriptor)
    for candidate in candidates:
        file_id = file_by_name(candidate)
        if file_id and os.path.samestat(opened, os.stat(file_id.path)):
            return file_id
    return None


def file_by_open_name(name: str) -> FileIdentity | None:
    """Return the open file of this name, for a library that hides its descriptor."""
    if _PROC is None or not os.path.isdir(_PROC):
        return file_by_name(name)
    descriptors = os.listdir(f"{_PROC}/fd")
    open_paths = {_kernel_path(f"fd/{descriptor}") for descriptor in descriptors}
    if os.path.realpath(name) in open_paths:
        return file_by_name(name)
    if os.path.isabs(name):
        return None
    # The name is relative to a folder that the process has left.
    ending = os.sep + os.path.normpath(name)
    matches = [path for path in open_paths if path and path.endswith(ending)]
    return file_by_name(matches[0]) if len(matches) == 1 else None


def file_by_address(address: int, name: object, length: int = 0) -> FileIdentity | None:
    """Return the file that is mapped at `address`. A whole mapping's `length` saves a search."""
    padding = -length % mmap.PAGESIZE
    path = _kernel_path(f"map_files/{address:x}-{address + length + padding:x}")
    if _PROC and not path:
        path = next((path for start, end, path in mapped_files() if start <= address < end), None)
    if path and path.endswith(" (deleted)"):
        return None
    return file_by_name(path or name)


def _kernel_path(link: str) -> str | None:
    """Return where a link under `/proc/self` leads."""
    if _PROC is None:
        return None
    try:
        return os.readlink(f"{_PROC}/{link}")
    except OSError:
        return None
