"""The places where samples keep state: an attribute, a dict's entry, a file's position.

How a dataset's code uses its attributes and keys.

`self.shard = 1` after 0 looks just like `self.count += 1`, but two samples that do the first must
leave 1, and two that do the second must leave 2. Only the code tells them apart, by the order in
which it loads and stores the name.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from lazyres._fields.state import FieldState
from lazyres._objects import bytecode
from lazyres._objects.bytecode import Use

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__", "forward")


class Role(enum.Enum):
    SCRATCH = "is set before it is read: `self.label = i`"
    CACHE = "is read, and perhaps set afterwards: `if self.key != key: self.key = key`"
    COUNTER = "is computed from its last value: `self.count += 1`"
    EXTREME = "is the largest or smallest so far: `self.peak = max(self.peak, size)`"
    UNKNOWN = "is set where the code does not name it, or in more than one of these ways"


class Past(NamedTuple):
    """What a sample's code may have done so far."""

    mentioned: set[str]
    stored: set[str]
    #: The attributes whose contents it has overwritten in place, and that it will use again.
    buffers: set[str]


class Code:
    """Some functions, which call each other by name."""

    def __init__(self, functions: frozenset[CodeType]) -> None:
        self._by_name: dict[str, list[CodeType]] = defaultdict(list)
        for function in sorted(functions, key=lambda each: (each.co_filename, each.co_firstlineno)):
            self._by_name[function.co_name].append(function)
        self._functions = functions
        self._pasts: dict[tuple[tuple[CodeType, int], ...], Past] = {}
        #: Every attribute, global and string in them.
        self.names: set[str] = set().union(*map(bytecode.names, functions))

    def names_from(self, names: Iterable[str]) -> set[str]:
        """These names, and all that the functions of these names mention, at any depth."""
        found = set(names)
        queue = list(found)
        for name in queue:
            for function in self._by_name.get(name, ()):
                new = bytecode.names(function) - found
                found |= new
                queue += new
        return found

    @functools.cached_property
    def own_attributes(self) -> set[str]:
        """The names that they set on `self`."""
        return {
            use.name
            for function in self._functions
            for line in bytecode.lines(function)
            for use in line.uses
            if use.action == "store" and (use.receiver,) == function.co_varnames[:1]
        }

    @functools.cached_property
    def overwritten(self) -> set[str]:
        lines = itertools.chain(*map(bytecode.lines, self._functions))
        return {name for line in lines for name in bytecode.overwritten_in(line)}

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        """Of each name that a sample's code sets. `counts[]` stands for any key of `counts`."""
        entry_points = [each for name in _ENTRY_POINTS for each in self._by_name.get(name, ())]
        runs = [list(self._uses(function, set())) for function in entry_points]
        # `row.label` is another variable than `self.label`.
        set_ones = {(use.receiver, use.name) for run in runs for use in run if use.action != "load"}
        runs = [[use for use in run if (use.receiver, use.name) in set_ones] for run in runs]
        roles = {name: _role(name, runs) for _, name in set_ones}
        for run in runs:
            roles |= dict.fromkeys(_set_ahead_of_a_key(run, roles), Role.CACHE)
        return roles

    def _uses(self, function: CodeType, visited: set[CodeType]) -> Iterator[Use]:
        """In order, with those of each called function at its call."""
        if function not in visited:
            visited.add(function)
            for line in bytecode.lines(function):
                yield from line.uses
                for name in line.names:
                    for called in self._by_name.get(name, ()):
                        yield from self._uses(called, visited)

    def past(self, frame: FrameType | None) -> Past:
        """Of the sample that is running `frame`."""
        stack = []
        while frame is not None:
            if frame.f_code in self._functions:
                stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        if tuple(stack) not in self._pasts:
            self._pasts[tuple(stack)] = self._past(stack)
        return self._pasts[tuple(stack)]

    def _past(self, stack: list[tuple[CodeType, int]]) -> Past:
        lines = []
        names = ["<lambda>"]  # nothing calls one by its name, so it may have run at any time
        later_names: list[str] = []
        running = ""
        for function, offset in stack:
            before, is_in_loop = bytecode.lines_before(function, offset)
            lines += before
            after = [line for line in bytecode.lines(function) if line.steps[-1].offset > offset]
            later_names += [name for line in after for name in line.names]
            own_names = [name for line in before for name in line.names]
            if running in own_names and not is_in_loop:
                own_names.remove(running)  # that call has come only as far as its own frame
            names += own_names
            if is_in_loop:
                later_names += own_names
            running = function.co_name
        mentioned = self.names_from(names)
        for name in mentioned:
            lines += itertools.chain(*map(bytecode.lines, self._by_name.get(name, ())))
        stored = {use.name for line in lines for use in line.uses if use.action != "load"}
        stored |= {f"{name}[]" for line in lines for name in bytecode.dicts_changed_in(line)}
        overwritten = {name for line in lines for name in bytecode.overwritten_in(line)}
        return Past(mentioned, stored, overwritten & self.names_from(later_names))


#: The parts of a `ConcatDataset` mostly have the same code.
code_of = functools.lru_cache(64)(Code)


def _role(name: str, runs: list[list[Use]]) -> Role:
    own_runs = [[use for use in run if use.name == name] for run in runs]
    is_set_first = any(run[0].action == "store" for run in own_runs if run)
    actions = {use.action for run in own_runs for use in run}
    if not actions & {"update", "extreme"}:
        return Role.SCRATCH if is_set_first else Role.CACHE
    if is_set_first and not name.endswith("[]"):  # a dict's new key must first be set to 0
        return Role.UNKNOWN
    return Role.EXTREME if "extreme" in actions else Role.COUNTER


def _set_ahead_of_a_key(run: list[Use], roles: dict[str, Role]) -> Iterator[str]:
    """As `rows` is in `if self.key != key: self.rows = load(key); self.key = key`."""
    open_keys: set[str] = set()
    settled_keys: set[str] = set()
    for use in run:
        if roles[use.name] is Role.CACHE and use.action == "store":
            open_keys.discard(use.name)
            settled_keys.add(use.name)
        elif roles[use.name] is Role.CACHE and use.name not in settled_keys:
            open_keys.add(use.name)
        elif open_keys and roles[use.name] is Role.SCRATCH and use.action == "store":
            later = run[run.index(use) :]
            if any(each.name in open_keys and each.action == "store" for each in later):
                yield use.name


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
