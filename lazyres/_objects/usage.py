"""How a dataset's code uses its attributes and keys, read from its instructions line by line.

`self.shard = 1` after 0 looks just like `self.count += 1`. But two samples that do the first must
leave 1, and two that do the second must leave 2. Only the code tells them apart, by the order in
which it loads and stores the name.
"""

import collections
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from lazyres._objects import bytecode
from lazyres._objects.bytecode import ATTRIBUTE_LOADS, CONSTANT_LOADS, Instruction

# A sample of a map-style dataset begins in one of these.
_SAMPLE_METHODS = ("__getitem__", "__getitems__", "__call__", "forward")

_DUPLICATES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")  # the first step of `+=` and its kin
_SWAPS = ("SWAP", "ROT_TWO", "ROT_THREE")  # their last step before the store
# An index that is made of only these is the same for every sample.
_FIXED_INDEX = (*CONSTANT_LOADS, "BUILD_SLICE", "BUILD_TUPLE", "UNARY_NEGATIVE")
_OVERWRITING_METHODS = ("clear", "fill", "fill_", "zero_", "copy_")
_DICT_CHANGING_METHODS = ("update", "clear", "pop")


class Role(enum.Enum):
    """What a name is to the code that sets it."""

    SCRATCH = "is set before it is read: `self.label = i`"
    CACHE = "is read, and perhaps set afterwards: `if self.key != key: self.key = key`"
    COUNTER = "is computed from its last value: `self.count += 1`"
    EXTREME = "is the largest or smallest so far: `self.peak = max(self.peak, size)`"
    UNKNOWN = "is set where the code does not name it, or in more than one of these ways"


class Past(NamedTuple):
    """What a sample's code may have done up to the point where it is."""

    mentioned: set[str]
    stored: set[str]
    #: The attributes whose contents it has overwritten in place, and that it will use again.
    buffers: set[str]


class _Use(NamedTuple):
    #: "update" is a load and a store in one line, and "extreme" an update by `max` or `min`.
    action: Literal["load", "store", "update", "extreme"]
    #: An attribute or a string key. `counts[]` is a computed key of the attribute `counts`.
    name: str
    #: The name before the dot or bracket.
    receiver: str | None


class _Line(NamedTuple):
    number: int | None
    instructions: list[Instruction]
    uses: list[_Use]
    #: Its attributes, variables and strings, and those of its lambdas and comprehensions.
    names: list[str]


#: The function and the offset in it of each frame, innermost first.
_Stack = tuple[tuple[CodeType, int], ...]


class CodeUsage:
    """How some functions use names. A function is taken to call each other one that it names."""

    def __init__(self, functions: frozenset[CodeType]) -> None:
        self._functions = functions
        self._by_name: dict[str, list[CodeType]] = collections.defaultdict(list)
        for function in sorted(functions, key=lambda each: (each.co_filename, each.co_firstlineno)):
            self._by_name[function.co_name].append(function)
        self._pasts: dict[_Stack, Past] = {}
        #: Every attribute, global and string in the functions.
        self.names: set[str] = set().union(*map(bytecode.mentions, functions))

    def names_from(self, names: Iterable[str]) -> set[str]:
        """Return these names, and all that the functions with these names mention, at any depth."""
        found = set(names)
        queue = list(found)
        for name in queue:  # the list grows
            for function in self._by_name.get(name, ()):
                new = bytecode.mentions(function) - found
                found |= new
                queue += new
        return found

    @functools.cached_property
    def own_attributes(self) -> set[str]:
        """The names that the functions set on `self`."""
        found = set()
        for function in self._functions:
            for line in _lines(function):
                for use in line.uses:
                    if use.action == "store" and use.receiver in function.co_varnames[:1]:
                        found.add(use.name)
        return found

    @functools.cached_property
    def overwritten(self) -> set[str]:
        """The attributes whose contents the functions replace in place."""
        lines = _lines_of_all(self._functions)
        return {name for line in lines for name in _overwritten_in(line)}

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        """The role of each name that a sample sets. `counts[]` stands for any key of `counts`."""
        runs = [list(self._uses(function, set())) for function in self._named(_SAMPLE_METHODS)]
        # A load of `row.label` says nothing about `self.label`, so the receiver must match too.
        changed = {
            (use.receiver, use.name) for use in itertools.chain(*runs) if use.action != "load"
        }
        runs = [[use for use in run if (use.receiver, use.name) in changed] for run in runs]
        roles = {name: _role(name, runs) for _, name in changed}
        for run in runs:
            roles |= dict.fromkeys(_stored_before_cache_key(run, roles), Role.CACHE)
        return roles

    def _named(self, names: Iterable[str]) -> list[CodeType]:
        return [function for name in names for function in self._by_name.get(name, ())]

    def _uses(self, function: CodeType, visited: set[CodeType]) -> Iterator[_Use]:
        """Yield a function's uses in order, with those of each function that it calls."""
        if function in visited:
            return
        visited.add(function)
        for line in _lines(function):
            yield from line.uses
            for called in self._named(line.names):
                yield from self._uses(called, visited)

    def past(self, frame: FrameType | None) -> Past:
        """Return what the sample that is running `frame` may have done so far."""
        positions = []
        while frame is not None:
            if frame.f_code in self._functions:
                positions.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        stack = tuple(positions)
        if stack not in self._pasts:
            self._pasts[stack] = self._read_past(stack)
        return self._pasts[stack]

    def _read_past(self, stack: _Stack) -> Past:
        earlier_lines: list[_Line] = []
        earlier_names = ["<lambda>"]  # nothing calls one by name, so it may have run at any time
        later_names: list[str] = []
        callee = ""
        for function, offset in stack:
            # In a loop, the lines after this point may have run in an earlier round.
            loop_ends = [loop.stop for loop in bytecode.loops(function) if offset in loop]
            lines = _lines_up_to(function, max(loop_ends, default=offset))
            names = _names_in_lines(lines)
            if loop_ends:
                later_names += names
            elif callee in names:
                names.remove(callee)  # that call has come only as far as its own frame shows
            earlier_lines += lines
            earlier_names += names
            pending = [line for line in _lines(function) if line.instructions[-1].offset > offset]
            later_names += _names_in_lines(pending)
            callee = function.co_name

        mentioned = self.names_from(earlier_names)
        earlier_lines += _lines_of_all(self._named(mentioned))
        stored: set[str] = set()
        overwritten: set[str] = set()
        for line in earlier_lines:
            stored.update(use.name for use in line.uses if use.action != "load")
            stored.update(f"{name}[]" for name in _dicts_changed_in(line))
            overwritten.update(_overwritten_in(line))
        return Past(mentioned, stored, buffers=overwritten & self.names_from(later_names))


#: It is cached because the parts of a `ConcatDataset` mostly have the same code.
usage_of = functools.lru_cache(64)(CodeUsage)


def names_in_with_block(frame: FrameType) -> frozenset[str]:
    """Return what is mentioned in the `with` block that this frame is entering."""
    return _names_in_with_block(frame.f_code, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(256)
def _names_in_with_block(function: CodeType, start: int, line_number: int) -> frozenset[str]:
    # The block ends with the call of `__exit__`, which has the line number of the `with`.
    end = start
    for line in _lines(function):
        for instruction in line.instructions:
            if line.number == line_number and "CALL" in instruction.opname:
                end = instruction.offset
    inside = [each for each in bytecode.instructions(function) if start < each.offset <= end]
    return frozenset(_names_in(inside))


def _role(name: str, runs: list[list[_Use]]) -> Role:
    """Tell a name's role from its uses. Each run has the uses that follow from one entry point."""
    actions_by_run = [[use.action for use in run if use.name == name] for run in runs]
    is_set_first = any(actions[:1] == ["store"] for actions in actions_by_run)
    actions = set(itertools.chain(*actions_by_run))
    if not actions & {"update", "extreme"}:
        return Role.SCRATCH if is_set_first else Role.CACHE
    # A dict of counters must set each new key to 0 first, so there a first store tells nothing.
    if is_set_first and not name.endswith("[]"):
        return Role.UNKNOWN
    return Role.EXTREME if "extreme" in actions else Role.COUNTER


def _stored_before_cache_key(run: list[_Use], roles: dict[str, Role]) -> Iterator[str]:
    """Yield the names that are set between the test of a cache's key and the key's store.

    In `if self.key != key: self.rows = load(key); self.key = key`, `rows` is set before it is read,
    and belongs to the cache all the same.
    """
    tested_keys: set[str] = set()
    stored_keys: set[str] = set()
    for use in run:
        role = roles[use.name]
        if role is Role.CACHE and use.action == "store":
            tested_keys.discard(use.name)
            stored_keys.add(use.name)
        elif role is Role.CACHE and use.name not in stored_keys:
            tested_keys.add(use.name)
        elif tested_keys and role is Role.SCRATCH and use.action == "store":
            rest = run[run.index(use) :]
            if any(later.name in tested_keys and later.action == "store" for later in rest):
                yield use.name


@functools.lru_cache(1024)
def _lines(function: CodeType) -> list[_Line]:
    return [_line(number, run) for number, run in bytecode.instructions_by_line(function)]


def _line(number: int | None, instructions: list[Instruction]) -> _Line:
    names = _names_in(instructions)
    return _Line(number, instructions, _uses_in(instructions, names), names)


def _lines_of_all(functions: Iterable[CodeType]) -> list[_Line]:
    return [line for function in functions for line in _lines(function)]


def _lines_up_to(function: CodeType, offset: int) -> list[_Line]:
    """Return the lines that begin by this offset. The last one is cut off there."""
    *whole, last = (line for line in _lines(function) if line.instructions[0].offset <= offset)
    begun = [instruction for instruction in last.instructions if instruction.offset <= offset]
    return [*whole, _line(last.number, begun)]


def _names_in(instructions: list[Instruction]) -> list[str]:
    return [name for each in instructions for name in bytecode.mentions_in_argument(each.argval)]


def _names_in_lines(lines: list[_Line]) -> list[str]:
    return [name for line in lines for name in line.names]


def _uses_in(instructions: list[Instruction], names: list[str]) -> list[_Use]:
    """Return the loads and stores of attributes and keys in one line, which mentions `names`."""
    candidates = (_use_at(instructions, position) for position in range(1, len(instructions)))
    uses = [use for use in candidates if use is not None]
    update: Literal["update", "extreme"] = "update"
    if "max" in names or "min" in names:
        update = "extreme"
    if uses and uses[-1].action == "store" and uses[-1]._replace(action="load") in uses:
        return [uses[-1]._replace(action=update)]  # as in `self.count = self.count + 1`
    if all(use.action == "load" for use in uses):
        updated = _dict_updated_in(instructions)
        if updated is not None:
            uses.append(_Use(update, f"{updated}[]", None))
    return uses


def _use_at(instructions: list[Instruction], position: int) -> _Use | None:
    name = instructions[position].argval
    if type(name) is not str:
        return None
    operation = instructions[position].opname
    before = instructions[position - 1]
    following = instructions[position + 1].opname if position + 1 < len(instructions) else ""
    if operation == "LOAD_ATTR" and before.opname in _DUPLICATES:  # `self.name += 1`
        return _Use("update", name, _receiver(instructions[position - 2]))
    if operation == "LOAD_CONST" and following in _DUPLICATES:  # `sizes["name"] += 1`
        return _Use("update", name, _receiver(before))
    if operation == "STORE_ATTR" and before.opname not in _SWAPS:  # `self.name = 1`
        return _Use("store", name, _receiver(before))
    if operation == "LOAD_CONST" and following == "STORE_SUBSCR":  # `sizes["name"] = 1`
        return _Use("store", name, _receiver(before))
    if operation not in (*ATTRIBUTE_LOADS, "LOAD_CONST"):
        return None
    if before.argval == "get" and position > 1:  # `sizes.get("name")`
        return _Use("load", name, _receiver(instructions[position - 2]))
    return _Use("load", name, _receiver(before))


def _receiver(instruction: Instruction) -> str | None:
    """Return the name that an instruction loads. Of two variables, the second is the receiver."""
    names = bytecode.mentions_in_argument(instruction.argval)
    return names[-1] if names else None


def _dict_updated_in(instructions: list[Instruction]) -> str | None:
    """Return the attribute of which a line updates a computed key, if there is one."""
    attributes: list[str] = [each.argval for each in instructions if each.opname == "LOAD_ATTR"]
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname != "STORE_SUBSCR":
            continue
        if before.opname in _SWAPS:  # `self.counts[key] += 1`
            return attributes[0] if attributes else None
        # `self.counts[key] = self.counts.get(key, 0) + 1`
        repeated = [name for name in attributes if attributes.count(name) > 1]
        return repeated[-1] if repeated else None
    return None


def _attribute_loads(line: _Line) -> Iterator[tuple[str, list[Instruction]]]:
    """Yield each attribute that a line loads, with the rest of the line if there is any."""
    for position, instruction in enumerate(line.instructions[:-1]):
        if instruction.opname == "LOAD_ATTR":
            yield instruction.argval, line.instructions[position + 1 :]


def _overwritten_in(line: _Line) -> Iterator[str]:
    """Yield the attributes whose contents a line replaces: `self.row[:] = x`, `self.row.clear()`.

    `self.rows[i] = x` does not count, since each sample has its own `i`.
    """
    for name, rest in _attribute_loads(line):
        is_cleared = rest[0].opname in ATTRIBUTE_LOADS and rest[0].argval in _OVERWRITING_METHODS
        after_index = next((each.opname for each in rest if each.opname not in _FIXED_INDEX), None)
        if is_cleared or after_index in ("STORE_SUBSCR", "STORE_SLICE"):
            yield name


def _dicts_changed_in(line: _Line) -> Iterator[str]:
    """Yield the attributes of which a line may set any key: `self.a.update(b)`, `self.a[k] = x`."""
    for name, rest in _attribute_loads(line):
        if len(rest) < 2:
            continue
        is_stored = rest[0].opname not in _FIXED_INDEX and rest[1].opname == "STORE_SUBSCR"
        if is_stored or rest[0].argval in _DICT_CHANGING_METHODS:
            yield name
