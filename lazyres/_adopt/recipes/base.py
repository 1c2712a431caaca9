"""The fields that `adopt` and `check` print for the user to paste, and the text of a refusal.

Finding the file behind a handle, and making sure later that it is still that file.

A handle's own name may be relative to a folder that the process has left, or belong to another
file by now. So the kernel is asked first, where it tells (Linux), and the name only after that.

What a recipe says about a handle.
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
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from lazyres._fields.resource import Per
from lazyres._objects.walk import Node
from lazyres._os.memory import mapped_files
from lazyres._runtime.errors import ResourceError
from lazyres._stored import stored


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
    #: `reopen(*args)` gives an equal handle. Handles among `args` are reopened first.
    #: Given together with `why`, the obstacle is in `args[0]`, the handle that this one rests on.
    reopen: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    args: tuple[Any, ...] = dataclasses.field(default=(), repr=False)
    #: Equal for two objects that wrap one handle. Without it, each object is its own.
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
        """Whether a bare `adopt` takes it."""
        return self.reopen is not None and not self.why


#: Describes a value of one type, or gives None if it is no open handle.
Recipe = Callable[[Any], HandleInfo | None]

WRITABLE = "it is open for writing"
LOST = "its file has no name, or was deleted or replaced"
REMOTE = "the remote file may have changed"
SUBCLASS = "its class adds state of its own"


_DELETED = " (deleted)"
_PROC = "/proc/self" if sys.platform == "linux" else None


@stored
class FileIdentity(NamedTuple):
    """One version of one file. The device is left out: it differs between the clients of NFS."""

    path: str
    inode: int
    #: Size and modification time; None for a format that allows a writer beside its readers.
    version: tuple[int, int] | None

    def ignoring_changes(self) -> FileIdentity:
        return self._replace(version=None)

    @contextlib.contextmanager
    def opening(self) -> Iterator[str]:
        """Yields the path. Checks again afterwards, in case the file was swapped meanwhile."""
        self._verify()
        yield self.path
        self._verify()

    def _verify(self) -> None:
        try:
            now = _identify(self.path, os.stat(self.path))
        except FileNotFoundError:
            message = "The file was deleted or moved after the dataset opened it"
            raise FileNotFoundError(errno.ENOENT, message, self.path) from None
        if self not in (now, now.ignoring_changes()):
            raise ResourceError(
                f"{self.path} was changed or replaced after the dataset opened it, so reopening it "
                "could give other data. Create the dataset again."
            )


def _identify(path: str, status: os.stat_result) -> FileIdentity:
    return FileIdentity(path, status.st_ino, (status.st_size, status.st_mtime_ns))


def by_name(name: object) -> FileIdentity | None:
    """The regular file that has this name now."""
    if isinstance(name, str | bytes | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            path = os.fsdecode(name)
            # Not abspath: it would cancel `..` against a symbolic link.
            path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                return _identify(path, status)
    return None


def by_descriptor(
    descriptor: int, name: object, *, prefer_name: bool = False
) -> FileIdentity | None:
    """The file that is open as `descriptor`, if a path still leads to it."""
    names = [_read_link(f"fd/{descriptor}"), name]
    opened = os.fstat(descriptor)
    for file_id in map(by_name, reversed(names) if prefer_name else names):
        if file_id and os.path.samestat(opened, os.stat(file_id.path)):
            return file_id
    return None


def by_open_name(name: str) -> FileIdentity | None:
    """For a library that hides its descriptor: the file of this name that the process has open."""
    if not (_PROC and os.path.isdir(_PROC)):
        return by_name(name)
    paths = {_read_link(f"fd/{descriptor}") or "" for descriptor in os.listdir(f"{_PROC}/fd")}
    if os.path.realpath(name) in paths:
        return by_name(name)
    elsewhere = [path for path in paths if path.endswith(os.sep + os.path.normpath(name))]
    return by_name(elsewhere[0]) if len(elsewhere) == 1 and not os.path.isabs(name) else None


def by_address(address: int, name: object, length: int = 0) -> FileIdentity | None:
    """The file that is mapped at `address`. A whole mapping's `length` saves a search."""
    end = address + length + -length % mmap.PAGESIZE
    path = _read_link(f"map_files/{address:x}-{end:x}")
    if _PROC and not path:
        path = next((path for low, high, path in mapped_files() if low <= address < high), None)
    return None if path and path.endswith(_DELETED) else by_name(path or name)


def _read_link(path: str) -> str | None:
    try:
        return _PROC and os.readlink(f"{_PROC}/{path}")
    except OSError:
        return None


_SHOWN = 5
_ONLY_OPENS = (
    "The field below only opens it. Add the settings, credentials or position that your code gave "
    "it. lazyres.check then compares the samples with this process's."
)
# Their class cannot be changed, so `adopt` cannot give them a field.
_WITHOUT_FIELDS = (types.SimpleNamespace, threading.local)


def call(function: str, *args: object, **options: object) -> str:
    """Source text of a call. An argument that is not known is `...`."""
    parts = [*map(_source, args), *(f"{name}={_source(value)}" for name, value in options.items())]
    return f"{function}({', '.join(parts)})"


def _source(value: object) -> str:
    return "..." if value is ... else repr(value)


def lazy_field(expression: str = "...", per: Per = "worker") -> str:
    """Source text of a field whose value is `expression`. The dots are for the user to fill in."""
    option = ', per="thread"' if per == "thread" else ""
    return f"lazyres.LazyResource(lambda self: {expression}{option})"


def field_for(handle: HandleInfo) -> str:
    return lazy_field(handle.source, handle.per) if handle.per else handle.source


def imports_for(source: str) -> list[str]:
    """The lines that import the modules which a field's source names, lazyres aside."""
    chains = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    modules = {ast.unparse(chain.value) for chain in chains} & sys.modules.keys()
    return [f"import {module}" for module in sorted(modules - {"lazyres", "self"})]


def attribute_for_field(node: Node) -> Node:
    """The nearest attribute, at `node` or above it, that a field can take the place of."""
    anchor = node.anchor()
    while (
        anchor.edge == "attribute"
        and anchor.parent
        and type(anchor.parent.value) in _WITHOUT_FIELDS
    ):
        anchor = anchor.parent.anchor()
    return anchor


class Refusal(NamedTuple):
    """A handle that `adopt` cannot take."""

    node: Node
    handle: HandleInfo
    #: The key of the handle, and that of the one it rests on if the obstacle is there.
    key: Hashable
    base: Hashable = None


def explain(
    refusals: list[Refusal], root: object, *, decorated: bool, given: Sequence[str] = ()
) -> str:
    """One line for each attribute, and then the calls that declare fields for them.

    `given` names the fields of the call that was refused.
    """
    refused = {refusal.key for refusal in refusals}
    by_attribute: dict[Node, Refusal] = {}
    for refusal in refusals:
        # A transaction or an HDF5 dataset follows its file, once that is declared.
        if refusal.base not in refused:
            by_attribute.setdefault(refusal.node.anchor(), refusal)
    lines = [
        f"{node.path_from(type(root).__name__)} holds {handle.kind}, which cannot be reopened "
        f"because {handle.why}."
        for node, handle, *_ in list(by_attribute.values())[:_SHOWN]
    ]
    # One call has all the fields of an object, as it would be refused with fewer.
    calls: dict[str, dict[str, str]] = {}
    imports: set[str] = set()
    for node, handle, *_ in by_attribute.values():
        attribute = attribute_for_field(node)
        owner = attribute.parent or attribute
        is_decorator = decorated and owner.parent is None
        start = "@lazyres.declare(" if is_decorator else f"lazyres.adopt({owner.path}, "
        if start in calls or len(calls) < _SHOWN:
            field = field_for(handle) if attribute is node else lazy_field()
            imports.update(imports_for(field))
            calls.setdefault(start, {})[attribute.key] = f"{attribute.key}={field}"
    if len(by_attribute) > _SHOWN:
        lines.append(f"There are {len(by_attribute) - _SHOWN} more.")
    # A field on the class serves every instance, and the line shows this one's path.
    caveat = ", and read from `self` what differs between instances, such as a path" * decorated
    lines.append(_ONLY_OPENS)
    beside = f", beside {' and '.join(given)}" if given else ""
    lines.append(f"Declare {'it' if len(by_attribute) == 1 else 'them'}{beside}{caveat}:")
    code = sorted(imports)
    for start in reversed(calls):  # helper objects first, or their holder would be refused
        code.append(f"{start}{', '.join(calls[start].values())})")
    return "\n".join([*lines, *(f"    {line}" for line in code)])
