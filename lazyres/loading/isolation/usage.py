"""How a dataset's code uses a name.

`self.shard = 1` after 0 looks just like `self.count += 1`, but two samples that do the first must
leave 1, and two that do the second must leave 2. Only the code tells them apart. This reads the
order in which it loads and stores the name.
"""

from __future__ import annotations

import dis
import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__", "forward")
_DUPLICATES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")  # the first step of `+=` and its kin
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
_SWAPS = ("SWAP", "ROT_TWO")  # the last step before their store


class Role(enum.Enum):
    SCRATCH = "is set before it is read: `self.label = i`"
    CACHE = "is read, and perhaps set afterwards: `if self.key != key: self.key = key`"
    COUNTER = "is computed from its last value: `self.count += 1`"
    EXTREME = "is the largest or smallest so far: `self.peak = max(self.peak, size)`"
    UNKNOWN = "is set where the code does not name it, or in more than one of these ways"


class _Use(NamedTuple):
    #: "load", "store", or "update" for both in one line.
    action: str
    #: The name before the dot or bracket. `row.label` is another variable than `self.label`.
    receiver: object
    is_extreme: bool = False


class Code:
    """Some functions, which call each other by name."""

    def __init__(self, functions: Iterable[CodeType]) -> None:
        self._by_name: dict[str, list[CodeType]] = defaultdict(list)
        for function in dict.fromkeys(functions):
            self._by_name[function.co_name].append(function)

    def names_from(self, names: Iterable[str]) -> set[str]:
        """These names, and all that the functions of these names mention, at any depth."""
        found = set(names)
        queue = list(found)
        for name in queue:
            for function in self._by_name.get(name, ()):
                new = _names(function) - found
                found |= new
                queue += new
        return found

    def mentions(self, name: str) -> bool:
        functions = itertools.chain.from_iterable(self._by_name.values())
        return any(name in _names(function) for function in functions)

    def role_of(self, name: str) -> Role | None:
        """None if no sample's code is seen to set it."""
        runs = [
            list(self._uses(function, name, set()))
            for entry_point in _ENTRY_POINTS
            for function in self._by_name.get(entry_point, ())
        ]
        all_uses = list(itertools.chain.from_iterable(runs))
        receivers = {use.receiver for use in all_uses if use.action != "load"}
        if not receivers:
            return None
        runs = [[use for use in run if use.receiver in receivers] for run in runs]
        is_set_first = any(run[0].action == "store" for run in runs if run)
        updates = [use for use in all_uses if use.action == "update"]
        if not updates:
            return Role.SCRATCH if is_set_first else Role.CACHE
        if is_set_first:
            return Role.UNKNOWN
        return Role.EXTREME if updates[0].is_extreme else Role.COUNTER

    def _uses(self, function: CodeType, name: str, visited: set[CodeType]) -> Iterator[_Use]:
        """The uses of `name` in order, with those of each called function at its call."""
        if function in visited or name not in self.names_from(_names(function)):
            return
        visited.add(function)
        for line in _lines(function):
            yield from _uses_in_line(line, name)
            for step in line:
                for called in self._functions_named_by(step):
                    yield from self._uses(called, name, visited)

    def _functions_named_by(self, step: dis.Instruction) -> list[CodeType]:
        if isinstance(step.argval, CodeType):  # a lambda or a comprehension
            return [step.argval]
        is_name = step.opcode in dis.hasname or step.opname == "LOAD_DEREF"
        return self._by_name.get(step.argval, []) if is_name else []


def _uses_in_line(line: list[dis.Instruction], name: str) -> list[_Use]:
    uses = []
    for position, step in enumerate(line):
        if position == 0 or type(step.argval) is not str or step.argval != name:
            continue
        before = line[position - 1]
        after = line[min(position + 1, len(line) - 1)]
        if step.opname == "LOAD_ATTR" and before.opname in _DUPLICATES:
            uses.append(_Use("update", _variable(line[position - 2])))
        elif step.opname == "LOAD_CONST" and after.opname in _DUPLICATES:
            uses.append(_Use("update", _variable(before)))
        elif _is_store(before, step, after):
            uses.append(_Use("store", _variable(before)))
        elif step.opname in _LOADS:
            # In `self.sizes.get("name")`, the receiver stands before the method.
            is_get = before.argval == "get" and position > 1
            uses.append(_Use("load", _variable(line[position - 2] if is_get else before)))
    if uses and uses[-1].action == "store" and _Use("load", uses[-1].receiver) in uses:
        is_extreme = any(step.argval in ("max", "min") for step in line)
        return [_Use("update", uses[-1].receiver, is_extreme)]
    return uses


def _is_store(before: dis.Instruction, step: dis.Instruction, after: dis.Instruction) -> bool:
    if step.opname == "STORE_ATTR":
        return before.opname not in _SWAPS
    return step.opname == "LOAD_CONST" and after.opname == "STORE_SUBSCR"


def _variable(step: dis.Instruction) -> object:
    """From Python 3.13 one instruction may load two variables. The second is the receiver."""
    is_pair = type(step.argval) is tuple and "FAST" in step.opname
    return step.argval[-1] if is_pair else step.argval


def names_in_block(frame: FrameType) -> frozenset[str]:
    """What the `with` block mentions that this frame is entering."""
    return _names_in_block(frame.f_code, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(256)
def _names_in_block(function: CodeType, start: int, line: int) -> frozenset[str]:
    # The block ends with the call of `__exit__`, which has the line number of its `with`.
    steps = [(step, number) for step, number in _numbered(function) if step.offset > start]
    exits = [step.offset for step, number in steps if number == line and "CALL" in step.opname]
    names: set[str] = set()
    for step, _ in steps:
        if not exits or step.offset > exits[-1]:
            break
        if isinstance(step.argval, CodeType):
            names |= _names(step.argval)
        elif type(step.argval) is str:
            names.add(step.argval)
        elif "FAST" in step.opname:
            names.update(step.argval)
    return frozenset(names)


@functools.lru_cache(4096)
def _names(function: CodeType) -> frozenset[str]:
    """Its globals, attributes and strings. Unlike `dis`, this costs next to nothing."""
    names = {*function.co_names, *function.co_freevars}
    for constant in function.co_consts:
        if isinstance(constant, CodeType):
            names |= _names(constant)
        elif type(constant) is str:
            names.add(constant)
    return frozenset(names)


@functools.lru_cache(1024)
def _lines(function: CodeType) -> list[list[dis.Instruction]]:
    """Its instructions, in runs that come from one line."""
    runs = itertools.groupby(_numbered(function), key=lambda pair: pair[1])
    return [[step for step, _ in run] for _, run in runs]


def _numbered(function: CodeType) -> Iterator[tuple[dis.Instruction, int | None]]:
    starts = dict(dis.findlinestarts(function))
    number = None
    for step in dis.get_instructions(function):
        number = starts.get(step.offset, number)
        if step.opname != "EXTENDED_ARG":
            yield step, number
