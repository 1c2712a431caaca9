"""The slots of one dataset, and which of them have changed since the last look."""

from __future__ import annotations

import io
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from lazyres.loading import code, generators
from lazyres.loading.isolation.search import (
    SMALL_DICT,
    Found,
    attributes_of,
    methods_of,
    search,
)
from lazyres.loading.isolation.slots import MISSING, Member, Namespace, Position, Slot
from lazyres.loading.isolation.usage import Code, Role, names_in_block

#: The namespaces and slots that exist, by the id of what they stand for. The parts of a
#: `ConcatDataset` often share a transform, and must agree on what it last held.
Known = weakref.WeakValueDictionary[object, Any]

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
        self.is_stale = False
        self._holders = [holder.value for holder in found.holders]
        methods = [methods_of(kind) for kind in dict.fromkeys(map(type, self._holders))]
        self._code = Code(itertools.chain(found.functions, *methods))
        # Code that never seeks reads a file in order, and each sample wants the next part.
        seeks = self._code.mentions("seek")
        self._files = [file for file in found.files if seeks or isinstance(file.value, io.IOBase)]
        self.namespaces = list(self._namespaces_in(found))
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
                    role = self.role_of(name, kind) or Role.UNKNOWN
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

    def role_of(self, name: str, owner: type) -> Role | None:
        """The owner's own methods come first, since another class may use the same name."""
        role = _own_role(name, owner) or self._code.role_of(name)
        # albumentations reads `params` first when it replays. That must not end the overlap.
        return Role.SCRATCH if role is Role.CACHE and _is_librarys(owner) else role

    def slots(self) -> Iterator[Slot]:
        yield from self.polled
        for namespace in self.namespaces:
            if namespace.slots:
                yield from namespace.slots.values()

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
            if by_sample:
                slot = namespace.slot_for(key, old, self.role_of)
            else:
                slot = namespace.slots.get(key)
            if slot is not None:
                slot.current = new
                yield Change(slot, old)
            elif not generators.is_leaf(type(new)) or len(namespace.entries) > SMALL_DICT:
                self.is_stale = True  # it may be an open file, or the dict is no longer small

    def has_empty_cache(self) -> bool:
        """Whether an attribute waits to be filled, as in `if self.file is None:`."""
        for holder in self._holders:
            kind: type = type(holder)
            if _is_librarys(kind):
                continue
            for name, value in list((attributes_of(holder) or {}).items()):
                is_empty = value is None or value is False
                if is_empty and _own_role(name, kind) is Role.CACHE:
                    return True
        return False

    def used_in_block(self, frame: FrameType, slots: Iterable[Slot]) -> str | None:
        """The label of a file, or of one of `slots`, that the frame's `with` block uses."""
        names = self._code.names_from(names_in_block(frame))
        for slot in slots:
            if slot.name in names:
                return slot.label
        if self._files and "fileno" not in names:  # `os.pread` needs no position
            variables = {id(value) for name, value in frame.f_locals.items() if name in names}
            for file, name, owner in self._files:
                if name in names or id(file) in variables:
                    return f"{owner.__name__}.{name}"
        return None

    @property
    def has_files(self) -> bool:
        return bool(self._files)


def _own_role(name: str, owner: type) -> Role | None:
    return Code(methods_of(owner)).role_of(name)


def _is_librarys(kind: type) -> bool:
    return code.is_library(kind.__module__) and not code.is_dataset(kind)


def _views(dicts: list[dict[Any, Any]]) -> list[Iterable[Any]]:
    """With a mark after each dict's keys, at which another length shows as a difference."""
    return [view for each in dicts for view in (dict.keys(each), (MISSING,), dict.values(each))]


def _mode(file: object) -> str:
    mode = getattr(file, "mode", "") if isinstance(file, io.IOBase) else ""
    return mode if isinstance(mode, str) and "+" not in mode else ""
