"""h5py's files, groups, datasets and attributes, with each call that reads made through `run`.

Whatever is not overridden here reads in place. Importing this module imports h5py.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import Any

import h5py

from lazyres._fields.inherited import ReopeningFile
from lazyres._formats.hdf5.file_object import AHEAD, FileObject, OtherFileNeeded
from lazyres._formats.hdf5.h5py_reader import read_dataset
from lazyres._formats.hdf5.linked import find_self_contained, needs_sources
from lazyres._formats.hdf5.opening import load_names, open_file_object
from lazyres._runtime.waits import no_yield
from lazyres._storage import file as storage

# A visit opens this many members side by side. It may end early, so it does not open all.
_MEMBERS_AT_ONCE = 64
MAX_OPEN_FILES = 128
_latest: deque[weakref.ref[File]] = deque()


def _overlapping(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        file = self.file
        return file.file_object.run(
            lambda: _adopt(file, file.id, method(self, *args, **kwargs)), AHEAD
        )

    return call


@functools.wraps(h5py.Group.__getitem__)
def _member(group: Any, name: Any) -> Any:
    """Older h5py follows an external link on the local disk, past the stream that refuses it."""
    try:
        found = h5py.Group.__getitem__(group, name)
        if isinstance(found, h5py.Datatype) or found.id.fileno == group.id.fileno:
            return found
    except KeyError as error:
        if "unable to open external file" not in str(error):
            raise
    raise OtherFileNeeded.by(group.file.file_object.file.name)


def _adopt(file: File, opening: h5py.h5f.FileID, found: Any) -> Any:
    """One of h5py's own objects as one of this module. Any other value stays as it is."""
    if kind := _SUBCLASSES.get(type(found)):
        found.__class__ = kind  # which is why each has h5py's class as its first base
        found.file = file
        found._opening = opening  # so that the file does not open a second time while this lives
        if kind is Dataset:
            # h5py remembers it, and that of a virtual dataset depends on reading its sources.
            found.shape  # noqa: B018
            found._has_unchecked_sources = needs_sources(found)
    return found


class _Values(ValuesView[Any]):
    """h5py's own views hold its lock for the whole loop."""

    _mapping: Any

    def __iter__(self) -> Iterator[Any]:
        return map(self._mapping.get, self._mapping)  # a link that leads nowhere gives None

    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.get, reversed(self._mapping))

    def __contains__(self, value: object) -> bool:
        return any(value == other for other in self)


class _Items(ItemsView[str, Any]):
    _mapping: Any

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in self._mapping)

    def __reversed__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in reversed(self._mapping))


def _values(self: Any) -> _Values:
    return _Values(self)


def _items(self: Any) -> _Items:
    return _Items(self)


class Attributes(h5py.AttributeManager):  # type: ignore[misc]
    def __init__(self, parent: Any) -> None:
        super().__init__(parent)
        self.file, self._parent = parent.file, parent

    __getitem__ = _overlapping(h5py.AttributeManager.__getitem__)
    __contains__ = _overlapping(h5py.AttributeManager.__contains__)
    __len__ = _overlapping(h5py.AttributeManager.__len__)
    values, items = _values, _items

    def __iter__(self) -> Iterator[str]:
        names = super().__iter__
        yield from self.file.file_object.run(lambda: list(names()), AHEAD)


class _Object(h5py.HLObject):  # type: ignore[misc]
    #: Set by `_adopt`. h5py would make a new one, of its own class, at each use.
    file: Any = None

    @property
    def attrs(self) -> Attributes:
        return Attributes(self)

    @property
    def name(self) -> Any:
        # HDF5 searches the file for an object that a reference led to, and gives None if a read
        # fails. Other names are at hand, so this is no wait.
        name = functools.partial(h5py.HLObject.name.fget, self)
        return self.file.file_object.run_in_place(name, AHEAD)

    parent = property(_overlapping(h5py.HLObject.parent.fget))


class Datatype(h5py.Datatype, _Object):  # type: ignore[misc]
    pass


class Dataset(h5py.Dataset, _Object):  # type: ignore[misc]
    #: HDF5 would give fill values for a missing source, and read external storage from our disk.
    _has_unchecked_sources = False

    def __getitem__(self, args: Any, *more: Any, **kwargs: Any) -> Any:
        return self._read(args, super().__getitem__, args, *more, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._read(..., super().__array__, *args, **kwargs)

    def read_direct(self, dest: Any, source_sel: Any = None, dest_sel: Any = None) -> None:
        index = ... if source_sel is None else source_sel
        self._read(index, super().read_direct, dest, source_sel, dest_sel)

    def _read(self, index: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file_object = self.file.file_object
        if self._has_unchecked_sources:
            name, file_name = self.name, file_object.file.name
            file_object.run(lambda: find_self_contained(self.file, name, file_name), AHEAD)
            self._has_unchecked_sources = False
        return read_dataset(file_object, self, index, lambda: method(*args, **kwargs))


class Group(h5py.Group, _Object):  # type: ignore[misc]
    __getitem__ = _overlapping(_member)
    __contains__ = _overlapping(h5py.Group.__contains__)
    _find = _overlapping(h5py.Group.get)
    values, items = _values, _items

    def get(self, name: Any, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        found = self._find(name, None, *args, **kwargs)  # `default` may be of another file
        return default if found is None else found

    def __len__(self) -> int:
        length: int = self.file.file_object.run_listing(super().__len__, AHEAD)
        return length

    def __iter__(self) -> Iterator[str]:
        self.file.file_object.run_listing(lambda: load_names(self.id), AHEAD)
        yield from super().__iter__()

    def __reversed__(self) -> Iterator[str]:
        self.file.file_object.run_listing(lambda: load_names(self.id), AHEAD)
        yield from super().__reversed__()

    # h5py calls `func` from inside HDF5, where a repeated attempt would call it again.

    def visit(self, func: Callable[[str], Any]) -> Any:
        return _first(func, (name for name, is_new in self._walk() if is_new))

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        return self.visit(lambda name: func(name, self[name]))

    def visit_links(self, func: Callable[[str], Any]) -> Any:
        return _first(func, (name for name, _ in self._walk()))

    def visititems_links(self, func: Callable[[str, Any], Any]) -> Any:
        return self.visit_links(lambda name: func(name, self.get(name, getlink=True)))

    def _walk(self) -> Iterator[tuple[Any, bool]]:
        """Each link below, in HDF5's order, and whether it is the first hard link to its object."""
        file_object = self.file.file_object
        root, info = file_object.run(lambda: (self.id, h5py.h5g.get_objinfo(self.id)), AHEAD)
        seen, stack = {info.objno}, [_links(file_object, root, b"")]
        while stack:
            if (link := next(stack[-1], None)) is None:
                stack.pop()
                continue
            path, target = link
            is_new = target is not None and target.objno not in seen
            try:
                name: str | bytes = path.decode()
            except UnicodeDecodeError:  # as h5py does
                name = path
            yield name, is_new
            if is_new:
                seen.add(target.objno)
                if target.type == h5py.h5g.GROUP:
                    stack.append(_links(file_object, self.id, path + b"/"))


def _links(file_object: FileObject, root: Any, folder: bytes) -> Iterator[tuple[bytes, Any]]:
    """The paths in a group below `root`, each with its object's information if its link is hard."""

    def target(path: bytes) -> Any:
        is_hard = root.links.get_info(path).type == h5py.h5l.TYPE_HARD
        return h5py.h5g.get_objinfo(root, path) if is_hard else None

    def targets(paths: list[bytes]) -> list[Any]:
        calls = [functools.partial(target, path) for path in paths]
        return file_object.run(lambda: [call() for call in calls], 0, lambda c: c.rehearse(calls))

    paths: list[bytes] = []
    file_object.run_listing(lambda: load_names(root, folder or b"."), AHEAD)
    root.links.iterate(lambda name: paths.append(folder + name), obj_name=folder or b".")
    for start in range(0, len(paths), _MEMBERS_AT_ONCE):
        some = paths[start : start + _MEMBERS_AT_ONCE]
        yield from zip(some, targets(some), strict=True)


def _first(func: Callable[[str], Any], names: Iterator[str]) -> Any:
    for name in names:
        if (result := func(name)) is not None:
            return result
    return None


class File(h5py.File, Group, ReopeningFile):  # type: ignore[misc]
    """HDF5 needs half a megabyte for an open file, and a dataset may have one for each sample.

    So only the latest files stay open in HDF5, and any of which an object is in use. The others
    are opened again when their `id` is asked for.
    """

    def __init__(self, file: storage.File, **h5py_kwargs: Any) -> None:
        self.file_object, self._kwargs = FileObject(file), h5py_kwargs
        self._keep(open_file_object(self.file_object, AHEAD, **h5py_kwargs).id)

    @property
    def id(self) -> h5py.h5f.FileID:
        if (opening := self._last_opening()) is None:
            if self.file_object.is_closed:
                return h5py.h5f.FileID(0)
            with no_yield():  # whether it must reopen depends on timing, so it is no further wait
                file_object = FileObject(self.file_object.file)
                self._keep(opening := open_file_object(file_object, AHEAD, **self._kwargs).id)
        return opening

    def _keep(self, opening: h5py.h5f.FileID) -> None:
        h5py.HLObject.__init__(self, opening)  # which holds on to it
        self._last_opening = weakref.ref(opening)
        _latest.append(weakref.ref(self))
        if len(_latest) > MAX_OPEN_FILES and (oldest := _latest.popleft()()) is not None:
            h5py.HLObject.__init__(oldest, None)

    def is_idle(self) -> bool:
        return self._last_opening() is None

    def close(self) -> None:
        self.file_object.is_closed = True
        super().close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __hash__(self) -> int:
        return hash(self.file_object.file.version)  # h5py's would change with each opening

    @property
    def file(self) -> File:
        return self

    @property
    def attrs(self) -> Attributes:
        return Attributes(self["/"])


_SUBCLASSES = {h5py.Group: Group, h5py.Dataset: Dataset, h5py.Datatype: Datatype}
