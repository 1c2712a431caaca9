"""The slots of a dataset, and which of them have changed since the last look.

A slot is one place where samples keep state: an attribute, a dict's entry or a file's position.
"""

from __future__ import annotations

import collections
import functools
import inspect
import io
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType, MemberDescriptorType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from lazyres._fields.state import FieldState
from lazyres._loader.generators import is_leaf
from lazyres._loader.isolation.search import SMALL_DICT, DatasetState, NamedObject, find_state
from lazyres._objects.usage import CodeUsage, Role, names_in_with_block, usage_of
from lazyres._objects.walk import instance_dict, slots_of

#: The slots and watched dicts that exist, by the id of what they stand for. The parts of a
#: `ConcatDataset` often share a transform, and must agree on what it last held.
SlotRegistry = WeakValueDictionary[Hashable, Any]
#: A slot that has changed, and its old value.
SlotChange = tuple["Slot", Any]

# The value of an attribute or an entry that does not exist.
_MISSING: Any = object()
# What code may overwrite in place. The contents are too large to compare at each turn.
_BUFFER_CLASSES = (list, set, collections.deque, bytearray, np.ndarray, torch.Tensor)

_flatten = itertools.chain.from_iterable


class DatasetSlots:
    """The slots of a dataset and its transforms, or of one part of a long `ConcatDataset`."""

    def __init__(self, dataset: object, registry: SlotRegistry) -> None:
        self._dataset = dataset
        self._registry = registry
        #: `Isolation`'s count of runs outside a turn, when it last looked for their changes.
        self.outside_runs_seen = -1
        self.search()

    def search(self) -> None:
        """Find the slots anew, since the dataset may hold other objects than it did."""
        state = find_state(self._dataset)
        state.follow_parts()  # has each long `ConcatDataset` report which part a sample reads
        #: Whether `search` is due.
        self.is_stale = False
        self.usage = usage_of(frozenset(state.functions))
        # The registry knows the holders by their ids, so they must stay alive.
        self._holders = [holder.value for holder in state.holders]
        self._dicts = list(self._watched_dicts(state))
        #: The label of each list or array that the code overwrites in place, by its attribute.
        self.buffers = self._find_buffers()
        #: The slots that are in no dict, and so are each read at every look.
        self.polled = list(self._member_slots())
        if "seek" in self.usage.names:
            self._files = state.files
            self.polled += self._position_slots()
        else:
            # The code reads its files in order, and each sample wants the next part. So no position
            # is put back. Real files are still listed, for `used_in_with_block`.
            self._files = [file for file in state.files if isinstance(file.value, io.IOBase)]
        # Views follow their dicts, so one pass in C compares all entries with their copies.
        self._entry_views = _views(watched.entries for watched in self._dicts)
        self._copy_views = _views(watched.copy for watched in self._dicts)

    def watched_slots(self) -> Iterator[Slot]:
        yield from self.polled
        for watched in self._dicts:
            if watched.kept_slots:
                yield from watched.kept_slots.values()

    def is_unchanged(self) -> bool:
        """True if `changes` is sure to find nothing. This runs at the end of every turn."""
        return not self.polled and not self.is_stale and self._entries_are_unchanged()

    def changes(self, by_sample: bool, also: Iterable[Slot] = ()) -> list[SlotChange]:
        """Return the slots that have changed since the last look, among these and `also`.

        A dict's key that has no slot yet gets one only if the change is `by_sample`.
        """
        changes = []
        for slot in itertools.chain(self.polled, also):
            value = slot.read()
            if not slot.holds(value):
                changes.append((slot, slot.current))
                slot.current = value
        if not self._entries_are_unchanged():
            for watched in self._dicts:
                changes += self._changes_in(watched, by_sample)
        return changes

    def used_in_with_block(self, frame: FrameType, slots: Iterable[Slot]) -> str | None:
        """Return the label of a file, or of one of `slots`, that the frame's `waiting()` uses.

        Such a block runs while other samples' values are in place.
        """
        names = self.usage.names_from(names_in_with_block(frame))
        for slot in slots:
            if slot.attribute in names:
                return slot.label
        # The block may set an attribute that has no slot yet. But code with a cache may well do
        # that only once, as it fills the cache.
        roles = self.usage.roles
        if Role.CACHE not in roles.values():
            for name in sorted(names & self.usage.own_attributes):
                if roles.get(name) is Role.SCRATCH:
                    return f"self.{name}"
        if self._files and "fileno" not in names:  # `os.pread` needs no position
            local_ids = {id(value) for name, value in frame.f_locals.items() if name in names}
            for file in self._files:
                if file.name in names or id(file.value) in local_ids:
                    return _label(file.owner, file.name)
        return None

    def _entries_are_unchanged(self) -> bool:
        return all(map(operator.is_, _flatten(self._entry_views), _flatten(self._copy_views)))

    def _changes_in(self, watched: _WatchedDict, by_sample: bool) -> Iterator[SlotChange]:
        for key, old, new in watched.differences():
            slot: Slot | None
            if by_sample:
                slot = watched.slot_for(key, old, new, self.usage)
            else:
                slot = watched.slots.get(key)
            if slot is not None:
                slot.current = new
                yield slot, old
            elif not is_leaf(type(new)):
                self.is_stale = True  # the training loop may have set another transform
            if watched.name is not None and len(watched.entries) > SMALL_DICT:
                self.is_stale = True  # the next search drops the dict, which has become a cache

    def _watched_dicts(self, state: DatasetState) -> Iterator[_WatchedDict]:
        for holder in self._holders:
            entries = instance_dict(holder)
            if type(holder).__dictoffset__ and type(entries) is dict:
                yield self._registry.setdefault(id(entries), _WatchedDict(entries, type(holder)))
        for small in state.dicts:
            watched = _WatchedDict(small.value, small.owner, small.name)
            yield self._registry.setdefault(id(small.value), watched)

    def _member_slots(self) -> Iterator[Slot]:
        for holder in self._holders:
            for name, descriptor in slots_of(type(holder)).items():
                role = _role_of_attribute(name, type(holder), self.usage)
                slot = _MemberSlot(holder, descriptor, role)
                yield self._registry.setdefault((id(holder), name), slot)

    def _position_slots(self) -> Iterator[Slot]:
        for file in self._files:
            if not _is_log(file.value):
                yield self._registry.setdefault(id(file.value), PositionSlot(file))

    def _find_buffers(self) -> dict[str, str]:
        buffers = {}
        for watched in self._dicts:
            for name in self.usage.overwritten:
                of_class = inspect.getattr_static(watched.owner, name, None)
                if issubclass(type(watched.entries.get(name, of_class)), _BUFFER_CLASSES):
                    buffers[name] = _label(watched.owner, name)
        return buffers


class Slot:
    """One place where samples keep state."""

    def __init__(self, name: str, attribute: str, owner: type, role: Role, value: Any) -> None:
        #: What the user's code calls the slot: an attribute, or a dict's key.
        self.name = name
        #: The attribute through which the code reaches it.
        self.attribute = attribute
        self.label = _label(owner, attribute)
        self.role = role
        #: What it held when it was last read or written.
        self.current = value
        #: What a new sample starts with, and what the training loop sees.
        self.shared = value
        self.change_count = 0
        #: Whether a sample may rely on its value without having changed it.
        self.is_watched = True
        #: Whether the samples that were waiting at its first change have been given its old value.
        self.waiters_have_old_value = False

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def holds(self, value: Any) -> bool:
        """Whether `value` is the same as `current`."""
        return value is self.current


class PositionSlot(Slot):
    """The position in an open file. It is `_MISSING` if the file is closed or cannot tell."""

    def __init__(self, file: NamedObject) -> None:
        self._file = file.value
        super().__init__(file.name, file.name, file.owner, Role.SCRATCH, self.read())

    def read(self) -> Any:
        try:
            return self._file.tell()
        except Exception:
            return _MISSING

    def write(self, value: Any) -> None:
        if value is not _MISSING and self.read() is not _MISSING:
            self._file.seek(value)
        self.current = self.read()

    def holds(self, value: Any) -> bool:
        return bool(value == self.current)


class _MemberSlot(Slot):
    """An attribute in `__slots__`."""

    def __init__(self, holder: object, descriptor: MemberDescriptorType, role: Role) -> None:
        self._holder = holder
        self._descriptor = descriptor
        name = descriptor.__name__
        super().__init__(name, name, type(holder), role, self.read())

    def read(self) -> Any:
        try:
            return self._descriptor.__get__(self._holder)
        except AttributeError:
            return _MISSING

    def write(self, value: Any) -> None:
        if value is _MISSING:
            self._descriptor.__delete__(self._holder)
        else:
            self._descriptor.__set__(self._holder, value)
        self.current = value


class _EntrySlot(Slot):
    """An attribute in a `__dict__`, or an entry of a small dict."""

    def __init__(self, watched: _WatchedDict, key: Hashable, role: Role, value: Any) -> None:
        self._entries = watched.entries
        self._copy = watched.copy
        self._key = key
        attribute = watched.name or str(key)
        name = key if type(key) is str else attribute
        super().__init__(name, attribute, watched.owner, role, value)

    def read(self) -> Any:
        return dict.get(self._entries, self._key, _MISSING)

    def write(self, value: Any) -> None:
        if value is _MISSING:
            self._entries.pop(self._key, None)
            self._copy.pop(self._key, None)
        else:
            self._entries[self._key] = value
            self._copy[self._key] = value
        self.current = value


class _WatchedDict:
    """An object's `__dict__`, or with a `name` the small dict in that attribute.

    Most keys never change, so a key gets a slot only once a sample has changed it.
    """

    def __init__(self, entries: dict[Any, Any], owner: type, name: str | None = None) -> None:
        self.entries = entries
        self.owner = owner
        self.name = name
        #: The entries as they were at the last look.
        self.copy = dict(dict.items(entries))
        #: A slot lives as long as a sample that has changed it, unless it is in `kept_slots`.
        self.slots: WeakValueDictionary[Hashable, _EntrySlot] = WeakValueDictionary()
        self.kept_slots: dict[Hashable, _EntrySlot] = {}

    def differences(self) -> list[tuple[Hashable, Any, Any]]:
        """Return each key that has changed since the last look, with its old and its new value."""
        entries = self.entries
        copy = self.copy
        if len(entries) == len(copy):
            has_same_values = all(map(operator.is_, dict.values(entries), copy.values()))
            if has_same_values and all(map(operator.is_, dict.keys(entries), copy)):
                return []
        now = dict(dict.items(entries))
        changed = []
        for key in copy | now:
            old = copy.get(key, _MISSING)
            new = now.get(key, _MISSING)
            # A field keeps its state in its owner's `__dict__`, for all samples.
            if old is not new and type(new) is not FieldState:
                changed.append((key, old, new))
        copy.clear()  # in place, since `DatasetSlots` has views of it
        copy.update(now)
        return changed

    def slot_for(self, key: Hashable, old: Any, new: Any, usage: CodeUsage) -> _EntrySlot:
        """Return the slot of a key that a sample has changed from `old` to `new`."""
        slot = self.slots.get(key)
        if slot is None:
            slot = _EntrySlot(self, key, self._role_of(key, usage), old)
            self.slots[key] = slot
        # A cache's keys come and go, and samples that kept all of its values would fill the memory.
        # So a slot is kept only for an attribute, a key in the code, or a text key that stays.
        is_replaced = type(key) is str and old is not _MISSING and new is not _MISSING
        if self.name is None or key in usage.names or is_replaced:
            self.kept_slots[key] = slot
        elif new is _MISSING:
            self.kept_slots.pop(key, None)
        slot.is_watched = key in self.kept_slots
        return slot

    def _role_of(self, key: Hashable, usage: CodeUsage) -> Role:
        if self.name is None:
            return _role_of_attribute(str(key), self.owner, usage)
        if type(key) is str and key in usage.roles:
            return usage.roles[key]
        if isinstance(self.entries, collections.Counter):
            return Role.COUNTER
        any_computed_key = f"{self.name}[]"
        return usage.roles.get(any_computed_key, Role.SCRATCH)


def _role_of_attribute(name: str, owner: type, usage: CodeUsage) -> Role:
    if isinstance(inspect.getattr_static(owner, name, None), functools.cached_property):
        return Role.CACHE
    return usage.roles.get(name, Role.UNKNOWN)


def _label(owner: type, attribute: str) -> str:
    return f"{owner.__name__}.{attribute}"


def _views(dicts: Iterable[dict[Any, Any]]) -> list[Iterable[Any]]:
    """Return live views of the dicts' keys and values.

    A mark follows each dict's keys, so that a dict of another length differs at that mark.
    """
    views: list[Iterable[Any]] = []
    for entries in dicts:
        views += [dict.keys(entries), (_MISSING,), dict.values(entries)]
    return views


def _is_log(file: object) -> bool:
    """Whether the file is only written to, so that every sample wants its end."""
    mode = getattr(file, "mode", None) if isinstance(file, io.IOBase) else None
    if not isinstance(mode, str) or "+" in mode:
        return False
    return "r" not in mode
