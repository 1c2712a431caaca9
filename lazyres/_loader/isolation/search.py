"""Finding where a dataset and its transforms can keep state. None of their code is run."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import io
import itertools
import types
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset

from lazyres._fields.field import StandIn
from lazyres._fields.state import FieldState
from lazyres._loader import generators
from lazyres._loader.generators import has_many_parts
from lazyres._objects import code
from lazyres._os.private.python import is_mutex
from lazyres._runtime.scopes import current_worker

#: Each entry is compared at the end of every turn. A larger dict is taken for a table or a cache.
SMALL_DICT = 64
# The dicts in a dict of more entries than this are its rows.
_FEW_ENTRIES = 16
# As deep as a file lies in another library's object: `tar.fileobj`, `reader.container.file`.
_LIBRARY_DEPTH = 2
# torchvision's transforms are modules, each with a dozen dicts that no sample changes.
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"_modules", "_buffers"}
# Further objects of the user's classes are taken for the rows of a table.
_MOST_RECORDS = 64
_PLAIN_OBJECTS = ("types", "argparse")


class Named(NamedTuple):
    value: Any
    #: The attribute or variable through which the user's code reaches it.
    name: str
    #: The class of the object that has this attribute.
    owner: type


@dataclasses.dataclass
class Found:
    #: Datasets, transforms, and the objects of the user's own classes in them.
    holders: list[Named] = dataclasses.field(default_factory=list)
    dicts: list[Named] = dataclasses.field(default_factory=list)
    #: Whatever has `seek` and `tell`.
    files: list[Named] = dataclasses.field(default_factory=list)
    #: The user's functions that they name, and their methods unless those are a library's.
    functions: set[types.CodeType] = dataclasses.field(default_factory=set)
    #: Those with many parts, which are not searched.
    concatenations: list[ConcatDataset[Any]] = dataclasses.field(default_factory=list)
    #: How many of the holders are neither datasets nor transforms.
    records: int = 0


class _Place(enum.Enum):
    ROOT = "is what samples are read from, whatever its class"
    ATTRIBUTE = "is an attribute of a holder, or an entry of one of its few-entry dicts"
    ITEM = "is in a list or another container"
    VARIABLE = "is a global or a closed-over variable, which other code may use too"
    LIBRARY = "is inside another library's object"


class _Visit(NamedTuple):
    item: Named
    place: _Place
    library_depth: int = 0


def search(dataset: Any) -> Found:
    found = Found()
    seen: dict[int, Any] = {}
    queue = collections.deque([_Visit(Named(dataset, "", type(dataset)), _Place.ROOT)])
    while queue:
        visit = queue.popleft()
        value = visit.item.value
        kind: type = type(value)
        if id(value) not in seen and not _is_leaf(kind):
            seen[id(value)] = value
            queue += _look_at(visit, found)
    return found


def _look_at(visit: _Visit, found: Found) -> Iterator[_Visit]:
    """Add the object to `found` if it belongs there, and give what is to be looked at next."""
    item, place, depth = visit
    value = item.value
    kind: Any = type(value)
    if _has_position(kind) and place is not _Place.ROOT:
        found.files.append(item)
    elif kind is FieldState:
        # A value that is one thread's, or leased from a pool, is one sample's already.
        entry = value.entries.get(current_worker())
        if entry is not None and entry.current is not None:
            yield _Visit(item._replace(value=entry.current.value), place)
    elif issubclass(kind, (dict, *generators.CONTAINERS)):
        yield from _look_at_container(visit, found)
    elif issubclass(kind, type | types.FunctionType | types.MethodType | functools.partial):
        if kind is types.FunctionType and not code.is_library(value.__module__):
            found.functions.add(value.__code__)
        is_class = issubclass(kind, type)
        for name, member in generators.members(value):
            inside = _Place.ATTRIBUTE if is_class else _Place.VARIABLE
            yield _Visit(Named(member, name or item.name, item.owner), inside)
    elif kind.__module__.partition(".")[0] == "lazyres" and not _is_dataset(kind):
        # `adopt` and `per_worker` keep a handle in a field of an object of their own.
        owner = value._lazyres_inner if issubclass(kind, StandIn) else value
        for member in list((attributes_of(owner) or {}).values()):
            if type(member) is FieldState:
                yield _Visit(item._replace(value=member), place)
    else:
        members = dict(generators.members(value))
        # An object with a lock was written for threads, as a `ZipFile` or a client is.
        is_dataset = place is _Place.ROOT or _is_dataset(kind)
        if not is_dataset and any(map(is_mutex, members.values())):
            return
        if is_dataset or _is_holder(value, place):
            yield from _look_at_holder(item, members, found)
        elif depth < _LIBRARY_DEPTH:
            members.pop("__class__", None)
            for member in members.values():
                yield _Visit(item._replace(value=member), _Place.LIBRARY, depth + 1)


def _look_at_holder(item: Named, members: dict[str, Any], found: Found) -> Iterator[_Visit]:
    kind: Any = type(item.value)
    if not callable(item.value) and not _is_dataset(kind):
        found.records += 1
        if found.records > _MOST_RECORDS:
            return
    found.holders.append(item)
    found.functions.update(_methods_of(kind))
    if has_many_parts(item.value):
        found.concatenations.append(item.value)
        del members["datasets"]
    for name, member in members.items():
        if name == "_modules":
            yield _Visit(Named(member, item.name, kind), _Place.ITEM)
        elif name not in _MODULE_INTERNALS and (name != "_buffers" or member):
            yield _Visit(Named(member, name, kind), _Place.ATTRIBUTE)


def _look_at_container(visit: _Visit, found: Found) -> Iterator[_Visit]:
    item, place, depth = visit
    values = (value for _, value in generators.items(item.value))
    first = list(itertools.islice(values, SMALL_DICT + 1))
    inside: _Place = _Place.ITEM if place in (_Place.ROOT, _Place.ATTRIBUTE) else place
    if len(first) > SMALL_DICT:
        kind: type = type(first[0])
        if not (_is_dataset(kind) or callable(first[0]) or issubclass(kind, io.IOBase)):
            return  # a table of rows
    elif isinstance(item.value, dict) and place is _Place.ATTRIBUTE:
        found.dicts.append(item)
        if len(first) <= _FEW_ENTRIES:
            inside = _Place.ATTRIBUTE
    for value in first + list(values):
        yield _Visit(item._replace(value=value), inside, depth)


def _is_holder(value: Any, place: _Place) -> bool:
    kind: type = type(value)
    if place is _Place.LIBRARY:
        return False
    if callable(value):  # a transform
        return True
    is_users = not code.is_library(kind.__module__) or kind.__module__ in _PLAIN_OBJECTS
    return is_users and place is not _Place.VARIABLE


@functools.cache
def _is_dataset(kind: type) -> bool:
    """A map-style dataset need not be torch's `Dataset`."""
    is_users = not code.is_library(kind.__module__)
    has_items = hasattr(kind, "__getitem__")
    return code.is_dataset(kind) or (is_users and issubclass(kind, Sized) and has_items)


@functools.cache
def _has_position(kind: type) -> bool:
    return hasattr(kind, "seek") and hasattr(kind, "tell") and not _is_dataset(kind)


@functools.cache
def _is_leaf(kind: type) -> bool:
    return not _has_position(kind) and generators.is_leaf(kind)


@functools.cache
def _methods_of(kind: type) -> list[types.CodeType]:
    """Those that a sample may run. Another library's would take long to read, and are left out."""
    return [
        function.__code__
        for base in code.own_bases(kind)
        for name, member in vars(base).items()
        if name not in code.PARENT_ONLY
        for function in code.functions_in(member)
        if not str(function.__module__).startswith("lazyres")
    ]


def attributes_of(holder: Any) -> dict[str, Any] | None:
    """Its real `__dict__`, if it has one."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None
