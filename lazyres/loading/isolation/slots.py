"""The places where samples keep state: an attribute, a dict's entry, a file's position."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

from lazyres.core.state import FieldState
from lazyres.loading.isolation.usage import Role

#: The value of an attribute or an entry that does not exist.
MISSING: Any = object()


class Slot:
    """One such place. `name` is what the user's code calls it, and `label` what a message does."""

    def __init__(self, name: str, label: str, role: Role, value: Any) -> None:
        self.name = name
        self.label = label
        self.role = role
        #: What it held before any sample changed it.
        self.original = value
        #: What it held when it was last looked at or written.
        self.current = value
        #: What a new sample starts with, and what the training loop sees.
        self.shared = value
        self.changes = 0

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
        super().__init__(name, label, Role.UNKNOWN, self.read())

    def read(self) -> Any:
        try:
            return self._file.tell()
        except (OSError, ValueError, RuntimeError):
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
        if namespace.name is None:
            super().__init__(str(key), f"{namespace.owner.__name__}.{key}", role, value)
        else:
            label = f"{namespace.owner.__name__}.{namespace.name}[{key!r}]"
            super().__init__(namespace.name, label, role, value)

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
        self.slots: dict[Hashable, Entry] = {}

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

    def slot_for(
        self, key: Hashable, old: Any, role_of: Callable[[str, type], Role | None]
    ) -> Entry | None:
        """For a key that a sample has changed. None if it has added an entry to a cache."""
        if key not in self.slots:
            role = role_of(key, self.owner) if type(key) is str else None
            is_new = old is MISSING or (old is None and type(key) is not str)
            if self.name is not None and role is None and is_new:
                return None
            self.slots[key] = Entry(self, key, role or Role.UNKNOWN, old)
        return self.slots[key]

    def forget_removed(self, views: list[dict[Slot, Any]]) -> None:
        """A cache that evicts would otherwise leave a slot behind for each key that it had."""
        for key, slot in list(self.slots.items()):
            is_gone = slot.shared is MISSING and slot.current is MISSING
            if is_gone and all(view.get(slot, slot.original) is MISSING for view in views):
                del self.slots[key]
