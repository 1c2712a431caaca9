"""The slots of one dataset, and which of them have changed since the last look."""

from __future__ import annotations

import collections
import inspect
import io
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from lazyres._loader import generators
from lazyres._loader.generators import follow_parts
from lazyres._loader.isolation.search import SMALL_DICT, Found, attributes_of, search
from lazyres._loader.isolation.slots import (
    MISSING,
    Member,
    Namespace,
    Position,
    Role,
    Slot,
    code_of,
    role_of_attribute,
)
from lazyres._objects.bytecode import names_in_block

#: The namespaces and slots that exist, by the id of what they stand for. The parts of a
#: `ConcatDataset` often share a transform, and must agree on what it last held.
Known = weakref.WeakValueDictionary[object, Any]

_BUFFERS = (list, set, collections.deque, bytearray, np.ndarray, torch.Tensor)
_flatten = itertools.chain.from_iterable


class Change(NamedTuple):
    slot: Slot
    old: Any


class Watch:
    def __init__(self, dataset: Any, known: Known) -> None:
        self._dataset = dataset
        self._known = known
        self.namespaces: list[Namespace] = []
        #: The slots that are in no dict, and so are each read at every look.
        self.polled: list[Slot] = []
        #: For its user: when it last looked for changes from outside a turn.
        self.looked_at = -1
        self.search()

    def search(self) -> None:
        """Find the slots anew, since the dataset may hold other objects than it did."""
        found = search(self._dataset)
        for concatenation in found.concatenations:
            follow_parts(concatenation)
        self.is_stale = False
        self._holders = [holder.value for holder in found.holders]
        self.code = code_of(frozenset(found.functions))
        # Code that never seeks reads a file in order, and each sample wants the next part.
        seeks = "seek" in self.code.names
        self._files = [file for file in found.files if seeks or isinstance(file.value, io.IOBase)]
        self.namespaces = list(self._namespaces_in(found))
        #: Lists and arrays that the code overwrites in place. They are too large to compare.
        self.buffers = {
            name: f"{namespace.owner.__name__}.{name}"
            for namespace in self.namespaces
            for name in self.code.overwritten
            if issubclass(type(_attribute(namespace, name)), _BUFFERS)
        }
        self.polled = [*self._members(), *(self._positions() if seeks else ())]
        # Views follow their dicts, so one pass in C compares all entries with their copies.
        self._entry_views = _views([namespace.entries for namespace in self.namespaces])
        self._copy_views = _views([namespace.copy for namespace in self.namespaces])

    def _namespaces_in(self, found: Found) -> Iterator[Namespace]:
        for holder in self._holders:
            attributes = attributes_of(holder)
            if attributes is not None:
                yield self._namespace(attributes, type(holder), None)
        for entries, name, owner in found.dicts:
            yield self._namespace(entries, owner, name)

    def _namespace(self, entries: dict[Any, Any], owner: type, name: str | None) -> Namespace:
        namespace: Namespace | None = self._known.get(id(entries))
        if namespace is None:
            namespace = self._known[id(entries)] = Namespace(entries, owner, name)
        return namespace

    def _members(self) -> Iterator[Slot]:
        for holder in self._holders:
            kind: type = type(holder)
            for name, descriptor in generators.slots(kind):
                slot = self._known.get((id(holder), name))
                if slot is None:
                    role = role_of_attribute(name, kind, self.code)
                    slot = self._known[id(holder), name] = Member(holder, descriptor, role)
                yield slot

    def _positions(self) -> Iterator[Slot]:
        for file, name, owner in self._files:
            if "w" in _mode(file) or "a" in _mode(file):
                continue  # a log, to whose end every sample writes
            slot = self._known.get(id(file))
            if slot is None:
                slot = self._known[id(file)] = Position(file, name, f"{owner.__name__}.{name}")
            yield slot

    def slots(self) -> Iterator[Slot]:
        yield from self.polled
        for namespace in self.namespaces:
            if namespace.watched:
                yield from namespace.watched.values()

    def changes(self, by_sample: bool, also: Iterable[Slot] = ()) -> list[Change]:
        """The slots that have changed. Only a change `by_sample` gives a key a slot."""
        changes = []
        for slot in itertools.chain(self.polled, also):
            value = slot.read()
            if not slot.holds(value):
                changes.append(Change(slot, slot.current))
                slot.current = value
        if not self._entries_are_unchanged():
            for namespace in self.namespaces:
                changes += self._changes_in(namespace, by_sample)
        return changes

    def is_quiet(self) -> bool:
        """Whether a look would find nothing. It runs at the end of every turn."""
        return not (self.polled or self.is_stale) and self._entries_are_unchanged()

    def _entries_are_unchanged(self) -> bool:
        return all(map(operator.is_, _flatten(self._entry_views), _flatten(self._copy_views)))

    def _changes_in(self, namespace: Namespace, by_sample: bool) -> Iterator[Change]:
        for key, old, new in namespace.differences():
            kind: type = type(new)
            slot: Slot | None
            if by_sample:
                slot = namespace.slot_for(key, old, new, self.code)
            else:
                slot = namespace.slots.get(key)
            if slot is not None:
                slot.current = new
                yield Change(slot, old)
            elif not generators.is_leaf(kind):
                self.is_stale = True  # the training loop may have set another transform
            if namespace.name is not None and len(namespace.entries) > SMALL_DICT:
                self.is_stale = True

    def used_in_block(self, frame: FrameType, slots: Iterable[Slot]) -> str | None:
        """The label of a file, or of one of `slots`, that the frame's `with` block uses."""
        names = self.code.names_from(names_in_block(frame))
        for slot in slots:
            if slot.attribute in names:
                return slot.label
        # The block may set the attribute itself. Beside a cache, that may happen only once.
        roles = self.code.roles
        if Role.CACHE not in roles.values():
            for name in sorted(names & self.code.own_attributes):
                if roles.get(name) is Role.SCRATCH:
                    return f"self.{name}"
        if self._files and "fileno" not in names:  # `os.pread` needs no position
            variables = {id(value) for name, value in frame.f_locals.items() if name in names}
            for file, name, owner in self._files:
                if name in names or id(file) in variables:
                    return f"{owner.__name__}.{name}"
        return None


def _attribute(namespace: Namespace, name: str) -> object:
    return namespace.entries.get(name, inspect.getattr_static(namespace.owner, name, None))


def _views(dicts: list[dict[Any, Any]]) -> list[Iterable[Any]]:
    """With a mark after each dict's keys, at which another length shows as a difference."""
    return [view for each in dicts for view in (dict.keys(each), (MISSING,), dict.values(each))]


def _mode(file: object) -> str:
    mode = getattr(file, "mode", "") if isinstance(file, io.IOBase) else ""
    return mode if isinstance(mode, str) and "+" not in mode else ""
