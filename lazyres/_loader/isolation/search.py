"""Finding where a dataset and its transforms can keep state. None of their code is run."""

import dataclasses
import enum
import functools
import io
import types
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset

from lazyres._loader.generators import is_leaf
from lazyres._objects import code
from lazyres._objects.bases import StandIn, ValueKeeper, owner_of
from lazyres._objects.code import cached_per_class
from lazyres._objects.walk import (
    Node,
    attributes,
    children,
    container_type,
    is_lazyres_object,
    length,
    stored_attributes,
    values,
    walk,
)
from lazyres._os.private.python import is_mutex
from lazyres._runtime.waits import notice_part

#: Each entry is compared at the end of every turn. A larger dict is taken for a table or a cache.
SMALL_DICT = 64
# The dicts inside a dict of more entries than this are taken for its rows.
_FEW_ENTRIES = 16
# As deep as a file lies in another library's object: `tar.fileobj`, `reader.container.file`.
_LIBRARY_DEPTH = 2
# Further objects of the user's classes are taken for the rows of a table.
_MOST_RECORDS = 64
# A `ConcatDataset` of so few parts is searched whole.
_FEW_PARTS = 8
# torchvision's transforms are modules, each with a dozen dicts that no sample changes.
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"_modules", "_buffers"}
# The modules of `SimpleNamespace` and `argparse.Namespace`, whose attributes are the user's.
_NAMESPACE_MODULES = ("types", "argparse")
_CODE_CLASSES = (
    type,
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    functools.partial,
)


class _FoundIn(enum.Enum):
    """Where the search has met an object."""

    ROOT = "It is what samples are read from, whatever its class."
    ATTRIBUTE = "It is an attribute of a holder, or an entry of a holder's dict of few entries."
    ITEM = "It is in a list or another container."
    VARIABLE = "It is a global or a closure variable, which other code may use too."
    LIBRARY = "It is inside another library's object."


class NamedObject(NamedTuple):
    """An object that the search has met."""

    value: Any
    #: The attribute or variable through which the user's code reaches the value.
    name: str
    #: The class of the object that has this attribute.
    owner: type
    location: _FoundIn
    #: How many objects of other libraries it lies in.
    library_depth: int = 0


@dataclasses.dataclass
class DatasetState:
    """The objects in which the samples of a dataset can keep state."""

    #: Datasets, transforms, and the objects of the user's own classes in them.
    holders: list[NamedObject] = dataclasses.field(default_factory=list)
    dicts: list[NamedObject] = dataclasses.field(default_factory=list)
    #: Whatever has `seek` and `tell`.
    files: list[NamedObject] = dataclasses.field(default_factory=list)
    #: The methods of the holders and the functions that those name, unless they are a library's.
    functions: set[types.CodeType] = dataclasses.field(default_factory=set)
    #: Each `ConcatDataset` with many parts. Those parts have not been searched.
    concatenations: list[ConcatDataset[Any]] = dataclasses.field(default_factory=list)

    def follow_parts(self) -> list[object]:
        """Make the concatenations report which part a sample reads. Return their lists of parts.

        There may be thousands of parts, each with transforms and generators of its own. A sample
        can change only those of the parts that it reads, so no others need be seeded or watched.
        """
        for concatenation in self.concatenations:
            if type(concatenation.datasets) is not _ReportingParts:
                concatenation.datasets = _ReportingParts(concatenation.datasets)
        return [concatenation.datasets for concatenation in self.concatenations]


class _ReportingParts(list[Any]):
    """Takes the place of `ConcatDataset.datasets`. Its pickle and its copies are plain lists."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if not isinstance(index, slice):
            notice_part(part)
        return part

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def find_state(dataset: object) -> DatasetState:
    search = _StateSearch()
    root = NamedObject(dataset, "", type(dataset), _FoundIn.ROOT)
    for _ in walk(root, search.look_at):
        pass
    return search.found


class _StateSearch:
    """Each `_look_at` method adds an object to `found` if it belongs there, and gives its parts."""

    def __init__(self) -> None:
        self.found = DatasetState()
        #: How many holders are neither datasets nor transforms.
        self._records = 0

    def look_at(self, visit: NamedObject) -> Iterator[NamedObject]:
        kind = type(visit.value)
        if _has_position(kind) and visit.location is not _FoundIn.ROOT:
            self.found.files.append(visit)
        elif is_leaf(kind):
            return
        elif container_type(visit.value):
            yield from self._look_at_container(visit)
        elif issubclass(kind, _CODE_CLASSES):
            yield from self._look_at_code(visit)
        elif is_lazyres_object(kind):
            for value in _shared_field_values(visit.value):
                yield NamedObject(value, visit.name, visit.owner, visit.location)
        else:
            yield from self._look_at_instance(visit)

    def _look_at_container(self, visit: NamedObject) -> Iterator[NamedObject]:
        container, name, owner, location, library_depth = visit
        is_attribute = location is _FoundIn.ATTRIBUTE
        if is_attribute or location is _FoundIn.ROOT:
            location = _FoundIn.ITEM
        if length(container) > SMALL_DICT:
            if _is_row(next(values(container))):
                return
        elif is_attribute and isinstance(container, dict):
            self.found.dicts.append(visit)
            if length(container) <= _FEW_ENTRIES:
                location = _FoundIn.ATTRIBUTE
        for item in list(values(container)):
            yield NamedObject(item, name, owner, location, library_depth)

    def _look_at_code(self, visit: NamedObject) -> Iterator[NamedObject]:
        value = visit.value
        if type(value) is types.FunctionType and not code.is_library(value.__module__):
            self.found.functions.add(value.__code__)
        location = _FoundIn.ATTRIBUTE if issubclass(type(value), type) else _FoundIn.VARIABLE
        for child in children(Node(value, visit.name)):
            # The user's code reaches the object behind a bound method by the method's name.
            name = visit.name if child.key == "__self__" else child.name
            yield NamedObject(child.value, name, visit.owner, location)

    def _look_at_instance(self, visit: NamedObject) -> Iterator[NamedObject]:
        members = attributes(visit.value)
        is_dataset = visit.location is _FoundIn.ROOT or _is_dataset(type(visit.value))
        # An object with a lock was written for threads, as a `ZipFile` or a client is.
        if not is_dataset and any(map(is_mutex, members.values())):
            return
        if is_dataset or _is_holder(visit):
            yield from self._look_at_holder(visit, members)
        elif visit.library_depth < _LIBRARY_DEPTH:
            depth = visit.library_depth + 1
            for member in members.values():
                yield NamedObject(member, visit.name, visit.owner, _FoundIn.LIBRARY, depth)

    def _look_at_holder(self, visit: NamedObject, members: dict[str, Any]) -> Iterator[NamedObject]:
        holder = visit.value
        kind = type(holder)
        if not callable(holder) and not _is_dataset(kind):
            self._records += 1
            if self._records > _MOST_RECORDS:
                return
        self.found.holders.append(visit)
        self.found.functions.update(_method_code(kind))
        if ConcatDataset in kind.__mro__ and _are_many_parts(members.get("datasets")):
            self.found.concatenations.append(holder)
            del members["datasets"]
        for name, member in members.items():
            if name in _MODULE_INTERNALS or (name == "_buffers" and not member):
                continue
            if name == "_modules":  # a module's submodules, which no sample replaces
                yield NamedObject(member, visit.name, kind, _FoundIn.ITEM)
            else:
                yield NamedObject(member, name, kind, _FoundIn.ATTRIBUTE)
        yield NamedObject(kind, "__class__", kind, _FoundIn.ATTRIBUTE)


def _shared_field_values(ours: Any) -> list[object]:
    """Return the values in one of lazyres's objects that all samples use.

    A value that is one thread's, or leased from a pool, is one sample's already.
    """
    if issubclass(type(ours), ValueKeeper):
        return [ours.shared_value()]
    # `adopt` and `per_worker` keep a handle in a field of an object of their own.
    owner = owner_of(ours) if issubclass(type(ours), StandIn) else ours
    stored = stored_attributes(owner).values()
    return [state for state in stored if issubclass(type(state), ValueKeeper)]


def _is_holder(visit: NamedObject) -> bool:
    """Whether an object that is no dataset has attributes that the user's samples may set."""
    if visit.location is _FoundIn.LIBRARY:
        return False
    if callable(visit.value):  # a transform
        return True
    if visit.location is _FoundIn.VARIABLE:
        return False
    module = type(visit.value).__module__
    return module in _NAMESPACE_MODULES or not code.is_library(module)


def _is_row(item: object) -> bool:
    """Whether a long container that starts with this item is a table of data."""
    kind = type(item)
    return not (_is_dataset(kind) or callable(item) or issubclass(kind, io.IOBase))


def _are_many_parts(datasets: Any) -> bool:
    return type(datasets) in (list, _ReportingParts) and len(datasets) > _FEW_PARTS


@cached_per_class
def _is_dataset(kind: type) -> bool:
    """A map-style dataset need not derive from torch's `Dataset`."""
    if code.is_dataset(kind):
        return True
    is_users = not code.is_library(kind.__module__)
    return is_users and issubclass(kind, Sized) and hasattr(kind, "__getitem__")


@cached_per_class
def _has_position(kind: type) -> bool:
    return hasattr(kind, "seek") and hasattr(kind, "tell") and not _is_dataset(kind)


@cached_per_class
def _method_code(kind: type) -> list[types.CodeType]:
    return [method.__code__ for method in code.methods(kind)]
