"""The file, groups, datasets and attributes of a remote `h5_file`.

They are subclasses of h5py's, whose reading methods go through `FileObject.run`, and so overlap
with other samples. A method that is not overridden here gives the same values, but reads in place.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import Any, NamedTuple

import h5py

from lazyres._fields.inherited import ReopeningFile
from lazyres._formats.hdf5.calls import H5pyCall
from lazyres._formats.hdf5.file_object import READ_AHEAD, FileObject, OtherFileNeeded
from lazyres._formats.hdf5.guards import find_self_contained, needs_sources
from lazyres._formats.hdf5.h5py_reader import read_with_prefetch
from lazyres._formats.hdf5.opening import is_about_external_link, load_names, open_file_object
from lazyres._runtime.waits import no_yield
from lazyres._storage.file import File

# HDF5 needs half a megabyte for an open file, and a dataset may have a file for each sample.
_MAX_OPEN_FILES = 128
# A visit opens this many members side by side. It may end early, so it does not open them all.
_MEMBERS_AT_ONCE = 64

#: The files that HDF5 keeps open, oldest first. A forked child inherits them, and so this list too.
_open_files: deque[weakref.ref[RemoteH5File]] = deque()


def _overlapping(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of h5py's methods that read metadata and have no side effect."""

    @functools.wraps(method)
    def wrapper(self: _RemoteObject | RemoteAttributes, *args: object, **kwargs: object) -> Any:
        file = self.file

        def attempt() -> object:
            file_id = file.id
            return _make_remote(method(self, *args, **kwargs), file, file_id)

        return file.file_object.run(attempt, READ_AHEAD)

    return wrapper


def _make_remote(found: Any, file: RemoteH5File, file_id: h5py.h5f.FileID) -> Any:
    """Move one of h5py's own objects to its subclass here. Any other value stays as it is."""
    subclass = _SUBCLASSES.get(type(found))
    if subclass is None:
        return found
    found.__class__ = subclass  # Python allows this only because h5py's class is the first base
    found.file = file
    found._file_id = file_id  # while this lives, `RemoteH5File.id` does not open the file again
    if subclass is RemoteDataset:
        # A virtual dataset's shape depends on reading its sources, and h5py caches it. Asking now
        # puts those reads inside the current call.
        found.shape  # noqa: B018
        found._has_unchecked_sources = needs_sources(found)
    return found


class _ValuesView(ValuesView[Any]):
    """h5py's own views hold its lock during the whole loop, so every read would be in place."""

    _mapping: RemoteGroup | RemoteAttributes

    def __iter__(self) -> Iterator[Any]:
        return map(self._mapping.get, self._mapping)  # as in h5py, a dangling link gives None

    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.get, reversed(self._mapping))

    def __contains__(self, value: object) -> bool:
        return any(value == other for other in self)


class _ItemsView(ItemsView[str, Any]):
    """Like `_ValuesView`, it holds no lock between two items."""

    _mapping: RemoteGroup | RemoteAttributes

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in self._mapping)

    def __reversed__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in reversed(self._mapping))


class RemoteAttributes(h5py.AttributeManager):  # type: ignore[misc]
    def __init__(self, parent: _RemoteObject) -> None:
        super().__init__(parent)
        self.file = parent.file
        self._parent = parent  # keeps its `_file_id` alive

    __getitem__ = _overlapping(h5py.AttributeManager.__getitem__)
    __contains__ = _overlapping(h5py.AttributeManager.__contains__)
    __len__ = _overlapping(h5py.AttributeManager.__len__)

    def __iter__(self) -> Iterator[str]:
        iterate = super().__iter__
        yield from self.file.file_object.run(lambda: list(iterate()), READ_AHEAD)

    def values(self) -> _ValuesView:
        return _ValuesView(self)

    def items(self) -> _ItemsView:
        return _ItemsView(self)


class _RemoteObject(h5py.HLObject):  # type: ignore[misc]
    #: Set by `_make_remote`. It hides h5py's property, which makes a plain `h5py.File` at each use.
    file: RemoteH5File = None  # type: ignore[assignment]

    parent = property(_overlapping(h5py.HLObject.parent.fget))

    @property
    def attrs(self) -> RemoteAttributes:
        return RemoteAttributes(self)

    @property
    def name(self) -> Any:
        # For an object that a reference led to, HDF5 searches the file for a name, and gives None
        # if a read fails. Other names are in memory, so code does not expect this to be a wait.
        get_name = functools.partial(h5py.HLObject.name.fget, self)
        return self.file.file_object.run_in_place(get_name, READ_AHEAD)


class RemoteDatatype(h5py.Datatype, _RemoteObject):  # type: ignore[misc]
    pass


class RemoteDataset(h5py.Dataset, _RemoteObject):  # type: ignore[misc]
    #: HDF5 would give fill values for a missing source, and look for external storage on our disk.
    _has_unchecked_sources = False

    def __getitem__(self, args: object, *more: object, **kwargs: object) -> Any:
        return self._read(args, functools.partial(super().__getitem__, args, *more, **kwargs))

    def __array__(self, *args: object, **kwargs: object) -> Any:
        return self._read(..., functools.partial(super().__array__, *args, **kwargs))

    def read_direct(self, dest: object, source_sel: object = None, dest_sel: object = None) -> None:
        index = ... if source_sel is None else source_sel
        self._read(index, functools.partial(super().read_direct, dest, source_sel, dest_sel))

    def _read(self, index: object, read: Callable[[], object]) -> Any:
        file_object = self.file.file_object
        if self._has_unchecked_sources:
            file_name = file_object.file.name
            check = functools.partial(find_self_contained, self.file, self.name, file_name)
            file_object.run(check, READ_AHEAD)
            self._has_unchecked_sources = False
        return read_with_prefetch(file_object, self, index, read)


class RemoteGroup(h5py.Group, _RemoteObject):  # type: ignore[misc]
    @_overlapping
    def __getitem__(self, name: object) -> Any:
        try:
            found = h5py.Group.__getitem__(self, name)
        except KeyError as error:
            if not is_about_external_link(error):
                raise
        else:
            # An older h5py may have followed an external link to a file on the local disk.
            if isinstance(found, h5py.Datatype) or found.id.fileno == self.id.fileno:
                return found
        raise OtherFileNeeded.by(self.file.file_object.file.name)

    __contains__ = _overlapping(h5py.Group.__contains__)
    _find = _overlapping(h5py.Group.get)

    def get(self, name: object, default: object = None, *args: object, **kwargs: object) -> Any:
        # `default` may be an object of another file, which must not be made one of this file.
        found = self._find(name, None, *args, **kwargs)
        return default if found is None else found

    def __len__(self) -> int:
        length: int = self.file.file_object.run_listing(super().__len__, READ_AHEAD)
        return length

    def __iter__(self) -> Iterator[str]:
        self.file.file_object.run_listing(lambda: load_names(self.id), READ_AHEAD)
        yield from super().__iter__()

    def __reversed__(self) -> Iterator[str]:
        self.file.file_object.run_listing(lambda: load_names(self.id), READ_AHEAD)
        yield from super().__reversed__()

    def values(self) -> _ValuesView:
        return _ValuesView(self)

    def items(self) -> _ItemsView:
        return _ItemsView(self)

    # h5py's own visits call `func` from inside HDF5, where each repeated attempt would call it
    # again. So these walk the groups themselves.

    def visit(self, func: Callable[[str | bytes], Any]) -> Any:
        names = (name for name, is_first_link in _walk_links(self) if is_first_link)
        return _first_result(func, names)

    def visititems(self, func: Callable[[str | bytes, Any], Any]) -> Any:
        return self.visit(lambda name: func(name, self[name]))

    def visit_links(self, func: Callable[[str | bytes], Any]) -> Any:
        return _first_result(func, (name for name, _ in _walk_links(self)))

    def visititems_links(self, func: Callable[[str | bytes, Any], Any]) -> Any:
        return self.visit_links(lambda name: func(name, self.get(name, getlink=True)))


class RemoteH5File(h5py.File, RemoteGroup, ReopeningFile):  # type: ignore[misc]
    """A read-only `h5py.File` whose reads overlap. It works for as long as `file` is open.

    HDF5 keeps it open only while it is among the latest files, or one of its objects lives.
    Otherwise it is opened again when its `id` is next needed.
    """

    def __init__(self, file: File, **h5py_kwargs: object) -> None:
        self.file_object = FileObject(file)
        self._h5py_kwargs = h5py_kwargs
        self._open_in_hdf5(self.file_object)

    @property
    def id(self) -> h5py.h5f.FileID:
        file_id = self._weak_id()
        if file_id is not None:
            return file_id
        if self.file_object.is_closed:
            return h5py.h5f.FileID(0)
        # Nobody expects `id` to be a wait, and another sample would reopen the file meanwhile.
        with no_yield():
            return self._open_in_hdf5(FileObject(self.file_object.file))

    def _open_in_hdf5(self, file_object: FileObject) -> h5py.h5f.FileID:
        file_id = open_file_object(file_object, READ_AHEAD, **self._h5py_kwargs).id
        self._weak_id = weakref.ref(file_id)
        # This constructor only stores the identifier, which stays open while anything refers to it.
        h5py.HLObject.__init__(self, file_id)
        _open_files.append(weakref.ref(self))
        if len(_open_files) > _MAX_OPEN_FILES:
            oldest = _open_files.popleft()()
            if oldest is not None:
                h5py.HLObject.__init__(oldest, None)
        return file_id

    def is_idle(self) -> bool:
        return self._weak_id() is None

    @property
    def file(self) -> RemoteH5File:  # type: ignore[override]
        return self

    @property
    def attrs(self) -> RemoteAttributes:
        return RemoteAttributes(self["/"])

    def close(self) -> None:
        self.file_object.is_closed = True
        super().close()

    def __exit__(self, *_: object) -> None:
        self.close()  # h5py's `__exit__` reads `id` first, which could reopen the file

    def __hash__(self) -> int:
        return hash(self.file_object.file.version)  # h5py's hash would change at each reopening


_SUBCLASSES = {h5py.Group: RemoteGroup, h5py.Dataset: RemoteDataset, h5py.Datatype: RemoteDatatype}


# Visiting the links below a group


class _Link(NamedTuple):
    path: bytes
    #: What a hard link leads to. It is None for a soft or an external link.
    target: h5py.h5g.GroupStat | None


def _walk_links(group: RemoteGroup) -> Iterator[tuple[str | bytes, bool]]:
    """Yield each link's path in HDF5's order, and whether it is its object's first hard link."""
    file_object = group.file.file_object
    root = file_object.run(lambda: group.id, READ_AHEAD)
    root_info = file_object.run(lambda: h5py.h5g.get_objinfo(root), READ_AHEAD)
    seen = {root_info.objno}
    stack = [_list_links(file_object, root, b"")]
    while stack:
        link = next(stack[-1], None)
        if link is None:
            stack.pop()
        elif link.target is None or link.target.objno in seen:
            yield _decode_name(link.path), False
        else:
            yield _decode_name(link.path), True
            seen.add(link.target.objno)
            if link.target.type == h5py.h5g.GROUP:
                stack.append(_list_links(file_object, root, link.path + b"/"))


def _list_links(file_object: FileObject, root: h5py.h5g.GroupID, prefix: bytes) -> Iterator[_Link]:
    """Yield the links of the group at `prefix` below `root`."""
    group_path = prefix or b"."
    file_object.run_listing(lambda: load_names(root, group_path), READ_AHEAD)
    paths: list[bytes] = []
    root.links.iterate(lambda name: paths.append(prefix + name), obj_name=group_path)
    for start in range(0, len(paths), _MEMBERS_AT_ONCE):
        yield from _follow_links(file_object, root, paths[start : start + _MEMBERS_AT_ONCE])


def _follow_links(
    file_object: FileObject, root: h5py.h5g.GroupID, paths: list[bytes]
) -> list[_Link]:
    """Find what each link leads to, with the requests for all of them side by side."""

    def follow(path: bytes) -> _Link:
        if root.links.get_info(path).type != h5py.h5l.TYPE_HARD:
            return _Link(path, None)
        return _Link(path, h5py.h5g.get_objinfo(root, path))

    def prefetch(call: H5pyCall) -> None:
        call.prefetch([functools.partial(follow, path) for path in paths])

    return file_object.run(lambda: [follow(path) for path in paths], on_miss=prefetch)


def _decode_name(name: bytes) -> str | bytes:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name  # as in h5py


def _first_result(func: Callable[[str | bytes], Any], names: Iterator[str | bytes]) -> Any:
    """Call `func` on each name until it returns anything but None, and return that."""
    for name in names:
        result = func(name)
        if result is not None:
            return result
    return None
