"""The places where samples keep state: an attribute, a dict's entry, a file's position."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from lazyres.core.state import FieldState
from lazyres.loading.isolation.usage import Code, Role

#: The value of an attribute or an entry that does not exist.
MISSING: Any = object()


class Slot:
    """One such place. The user's code calls it `name`, and reaches it through `attribute`."""

    def __init__(self, name: str, label: str, role: Role, value: Any) -> None:
        self.name = name
        self.attribute = name
        self.label = label
        self.role = role
        #: What it held when it was last looked at or written.
        self.current = value
        #: What a new sample starts with, and what the training loop sees.
        self.shared = value
        self.changes = 0
        #: Whether a sample may rely on it without having changed it.
        self.is_watched = True
        #: Whether the samples that were waiting at its first change have been told its old value.
        self.is_in_views = False

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def holds(self, value: Any) -> bool:
        return value is self.current


class Member(Slot):
    """An attribute in `__slots__`."""

    def __init__(self, holder: object, descriptor: Any, role: Role) -> None:
        self._holder = holder
        self._descriptor = descriptor
        name = descriptor.__name__
        super().__init__(name, f"{type(holder).__name__}.{name}", role, self.read())

    def read(self) -> Any:
        try:
            return self._descriptor.__get__(self._holder)
        except AttributeError:
            return MISSING

    def write(self, value: Any) -> None:
        if value is MISSING:
            self._descriptor.__delete__(self._holder)
        else:
            self._descriptor.__set__(self._holder, value)
        self.current = value


class Position(Slot):
    """Of an open file. It is MISSING if the file is closed or cannot tell."""

    def __init__(self, file: Any, name: str, label: str) -> None:
        self._file = file
        super().__init__(name, label, Role.SCRATCH, self.read())

    def read(self) -> Any:
        try:
            return self._file.tell()
        except Exception:
            return MISSING

    def write(self, value: Any) -> None:
        if value is not MISSING and self.read() is not MISSING:
            self._file.seek(value)
        self.current = self.read()

    def holds(self, value: Any) -> bool:
        return bool(value == self.current)


class Entry(Slot):
    """An attribute in a `__dict__`, or an entry of a small dict."""

    def __init__(self, namespace: Namespace, key: Hashable, role: Role, value: Any) -> None:
        self._entries = namespace.entries
        self._copy = namespace.copy
        self._key = key
        attribute = namespace.name or str(key)
        name = key if type(key) is str else attribute
        super().__init__(name, f"{namespace.owner.__name__}.{attribute}", role, value)
        self.attribute = attribute

    def read(self) -> Any:
        return dict.get(self._entries, self._key, MISSING)

    def write(self, value: Any) -> None:
        if value is MISSING:
            self._entries.pop(self._key, None)
            self._copy.pop(self._key, None)
        else:
            self._entries[self._key] = value
            self._copy[self._key] = value
        self.current = value


class Namespace:
    """An object's `__dict__`, or with `name` one of its small dicts.

    Most keys never change, so a key gets a `Slot` only once a sample has changed it.
    """

    def __init__(self, entries: dict[Any, Any], owner: type, name: str | None) -> None:
        self.entries = entries
        self.owner = owner
        self.name = name
        #: The entries as they were when they were last looked at.
        self.copy = dict(dict.items(entries))
        #: A slot lives as long as a sample that has changed it, or as long as it is in `watched`.
        self.slots: WeakValueDictionary[Hashable, Entry] = WeakValueDictionary()
        self.watched: dict[Hashable, Entry] = {}

    def differences(self) -> list[tuple[Hashable, Any, Any]]:
        """Each key that has changed since the last look, with its old value and its new one."""
        entries, copy = self.entries, self.copy
        if len(entries) == len(copy):
            same_values = all(map(operator.is_, dict.values(entries), copy.values()))
            if same_values and all(map(operator.is_, dict.keys(entries), copy)):
                return []
        now = dict(dict.items(entries))
        pairs = ((key, copy.get(key, MISSING), now.get(key, MISSING)) for key in copy | now)
        changed = [(key, old, new) for key, old, new in pairs if old is not new]
        copy.clear()  # in place, since `Watch` has views of it
        copy.update(now)
        # A field keeps its values here, for all samples.
        return [change for change in changed if type(change[2]) is not FieldState]

    def slot_for(self, key: Hashable, old: Any, new: Any, code: Code) -> Entry:
        """For a key that a sample has changed."""
        slot = self.slots.get(key)
        if slot is None:
            slot = self.slots[key] = Entry(self, key, self._role_of(key, code), old)
        # A cache's keys come and go, and samples that kept all of its values would fill the memory.
        is_replaced = type(key) is str and old is not MISSING and new is not MISSING
        if self.name is None or key in code.names or is_replaced:
            self.watched[key] = slot
        elif new is MISSING:
            self.watched.pop(key, None)
        slot.is_watched = key in self.watched
        return slot

    def _role_of(self, key: Hashable, code: Code) -> Role:
        if self.name is None:
            return role_of_attribute(str(key), self.owner, code)
        if type(key) is str and key in code.roles:
            return code.roles[key]
        if isinstance(self.entries, collections.Counter):
            return Role.COUNTER
        return code.roles.get(f"{self.name}[]", Role.SCRATCH)


def role_of_attribute(name: str, owner: type, code: Code) -> Role:
    if isinstance(inspect.getattr_static(owner, name, None), functools.cached_property):
        return Role.CACHE
    return code.roles.get(name, Role.UNKNOWN)
