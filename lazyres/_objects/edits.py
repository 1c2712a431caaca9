"""Following a row through a function's bytecode, to find an edit that nothing can ever read.

A row is a value that the function has just got, and that nobody else has. Every path from there
is followed. An unknown instruction counts as keeping the row, so a new Python can make the search
miss an edit, but never make it refuse good code.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from lazyres._objects import bytecode
from lazyres._objects.bytecode import Instruction

# The search gives up after this many states, since it delays the user's first lookup.
_MAX_STATES = 5000
# Deeper parts count as this deep, or a loop such as `node = node["next"]` would have no last state.
_MAX_DEPTH = 4
_NO_PART = _MAX_DEPTH + 1

_EDITS_RETURNING_NONE = {
    *("append", "extend", "insert", "remove", "clear", "update", "reverse", "discard", "fill"),
    *("__setitem__", "__delitem__"),
}
# These may be reads as well, and count as edits only if their result is dropped.
_EDITS_RETURNING_RESULT = {"pop", "popitem", "setdefault", "sort", "add"}
_METHODS_RETURNING_PART = {"get", "setdefault", "values", "items"}

# For each instruction that changes an object: how many operands lie above that object.
_STORES = {
    "STORE_ATTR": 0,
    "DELETE_ATTR": 0,
    "STORE_SUBSCR": 1,
    "DELETE_SUBSCR": 1,
    "STORE_SLICE": 2,
}
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
# The rest are prefixes of instructions' names.
_COMPUTING = ("CALL", "PRECALL", "BINARY", "INPLACE", "UNARY", "BUILD", "FORMAT", "CONVERT_VALUE")
_TESTING = ("COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL")
_ALWAYS_JUMPING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_LEAVING = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_WITHOUT_OPERANDS = (
    *bytecode.CONSTANT_LOADS,
    *_ALWAYS_JUMPING,
    *("LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "RETURN_CONST", "NOP", "NOT_TAKEN", "KW_NAMES"),
)
_WITHOUT_RESULT = ("STORE_", "DELETE_", "POP_", "END_FOR")


@functools.lru_cache(4096)
def loses_edit_of_result(code: CodeType, offset: int) -> bool:
    """Whether the result of the subscript or call at `offset` is edited, and then only dropped."""
    function = _Function(code)
    position = function.position_at(offset)
    instruction = function.instructions[position]
    if not bytecode.is_subscript(instruction) and not instruction.opname.startswith("CALL"):
        return False
    # A row in a global counts as kept, since a later cell of a notebook may read it.
    flow = _Flow(function, assignments=("STORE_FAST",))
    return flow.loses_edit(_State(position + 1, stack=(_Value(),), variables=frozenset()))


@functools.lru_cache(4096)
def loop_variables_losing_edits(code: CodeType, offset: int) -> list[str]:
    """Return the variables of the `for` at `offset` whose values are edited, and then dropped."""
    function = _Function(code)
    loop = function.position_at(offset)
    if function.instructions[loop].opname != "FOR_ITER":
        return []
    # Globals are followed too: a later cell of a notebook could read only the loop's last row.
    assignments = ("STORE_FAST", "STORE_NAME")
    names = []
    for position in range(loop + 1, len(function.instructions)):
        instruction = function.instructions[position]
        if not instruction.opname.startswith(("STORE_", "UNPACK_")):
            break  # the loop's body starts here
        if instruction.opname in assignments:
            variables = frozenset([(instruction.argval, _Value())])
            if _Flow(function, assignments).loses_edit(_State(position + 1, (), variables)):
                names.append(instruction.argval)
    return names


class _Function:
    """A function's instructions. A position is an index among them, and an offset is in bytes."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = list(_single_instructions(code))
        self.reads_variables_by_name = not {"locals", "eval", "exec"}.isdisjoint(code.co_names)
        self._positions: dict[int, int] = {}
        for position, instruction in enumerate(self.instructions):
            self._positions.setdefault(instruction.offset, position)

    def position_at(self, offset: int) -> int:
        # A running frame's offset may lie in the cache that follows its instruction.
        return self._positions[max(start for start in self._positions if start <= offset)]

    def jump_target(self, instruction: Instruction) -> int:
        return self._positions[instruction.argval]

    def exception_handlers(self) -> Iterator[int]:
        for position, instruction in enumerate(self.instructions):
            if instruction.opname == "PUSH_EXC_INFO":
                yield position
            elif instruction.opname == "SETUP_FINALLY":  # Python 3.10
                yield self.jump_target(instruction)


class _Value(NamedTuple):
    """The row, a part of it, or something that was computed from them."""

    #: 0 for the row, 1 for `row["box"]`, and so on. A computed value may hold parts this deep.
    depth: int = 0
    is_part: bool = True
    #: The name of a part that is an attribute.
    attribute: str = ""

    def part(self, attribute: str = "") -> _Value:
        if not self.is_part:
            return self
        return _Value(min(self.depth + 1, _MAX_DEPTH), True, attribute)


class _State(NamedTuple):
    """Where the row is before an instruction. On the stack, None is any unrelated value."""

    position: int
    stack: tuple[_Value | None, ...]
    variables: frozenset[tuple[str, _Value]]


class _Stack(list[_Value | None]):
    def take(self, count: int) -> list[_Value | None]:
        """Pop values, and return them with the topmost last."""
        # The unrelated values at the bottom are not recorded, so the list may run out.
        taken = [self.pop() if self else None for _ in range(count)]
        return taken[::-1]


class _Flow:
    """One search. It follows the row into a variable at the instructions in `assignments`."""

    def __init__(self, function: _Function, assignments: tuple[str, ...]) -> None:
        self._function = function
        self._assignments = assignments
        #: The states that edit, each with the depth of the part that it edits.
        self._edits: dict[_State, int] = {}
        #: The states that read the row or hand it on.
        self._uses: set[_State] = set()
        #: The least depth of a part that other code has got, and may keep.
        self._kept_depth = _NO_PART

    def loses_edit(self, start: _State) -> bool:
        """Whether some edit is followed by no use, and changes no part that others may keep."""
        if self._function.reads_variables_by_name:
            return False
        successors: dict[_State, list[_State]] = {}
        pending = [start]
        while pending:
            state = pending.pop()
            if state not in successors:
                successors[state] = self._successors(state)
                pending += successors[state]
            if len(successors) > _MAX_STATES:
                return False
        for edit, depth in self._edits.items():
            if depth < self._kept_depth and self._uses.isdisjoint(_reachable(edit, successors)):
                return True
        return False

    def _successors(self, state: _State) -> list[_State]:
        if not state.variables and not any(state.stack):
            return []  # the row is gone
        instruction = self._function.instructions[state.position]
        successors = []
        next_state = self._run(state, jumps=False)  # also of a `return`, which uses its value
        if not instruction.opname.startswith((*_ALWAYS_JUMPING, *_LEAVING)):
            successors.append(next_state)
        if bytecode.is_jump(instruction):
            successors.append(self._run(state, jumps=True))
        if state in self._edits:  # an `except` block may read the edited row too
            for handler in self._function.exception_handlers():
                successors.append(_State(handler, (), state.variables))
        return successors

    def _run(self, state: _State, jumps: bool) -> _State:
        """Return the state after the instruction."""
        instruction = self._function.instructions[state.position]
        name = instruction.opname
        variables = dict(state.variables)
        stack = _Stack(state.stack)
        if name.startswith("LOAD_FAST") or name == "LOAD_NAME":
            stack.append(variables.get(instruction.argval))
        elif name in self._assignments:
            variables.pop(instruction.argval, None)
            (value,) = stack.take(1)
            if value and value.is_part:
                variables[instruction.argval] = value
            else:
                self._record_kept(state, [value])
        elif not _rearrange(stack, instruction):
            growth = bytecode.stack_effect(instruction, jumps)
            operands = stack.take(_operand_count(name, growth))
            results = self._results(state, operands, growth)
            unrelated_results = len(operands) + growth - len(results)
            stack += results + [None] * unrelated_results
        while stack and stack[0] is None:
            del stack[0]
        position = self._function.jump_target(instruction) if jumps else state.position + 1
        return _State(position, tuple(stack), frozenset(variables.items()))

    def _results(
        self, state: _State, operands: list[_Value | None], growth: int
    ) -> list[_Value | None]:
        """Record what an instruction does with the row, and return what it leaves on the stack."""
        if not any(operands):
            return []
        instruction = self._function.instructions[state.position]
        name = instruction.opname
        first = operands[0]
        if name in _STORES:
            target = operands[-1 - _STORES[name]]
            if target and target.is_part:
                self._edits[state] = target.depth
                return []
        elif name.startswith("POP_JUMP"):
            self._uses.add(state)
            return []
        elif first and first.is_part and name in ("POP_TOP", "POP_ITER", "END_FOR"):
            return []
        elif first and name in bytecode.ATTRIBUTE_LOADS:
            return [first.part(instruction.argval)]
        elif first and name == "GET_ITER":
            self._uses.add(state)
            return [first]
        elif first and name == "FOR_ITER":
            return [first, first.part()] if growth > 0 else []
        elif first and name == "UNPACK_SEQUENCE":
            return [first.part()] * (1 + growth)
        elif name.startswith((*_COMPUTING, *_TESTING)):
            return [self._computed(state, operands)]
        self._record_kept(state, operands)
        return []

    def _computed(self, state: _State, operands: list[_Value | None]) -> _Value | None:
        """Return the result of a call or an operator, and record it if that is an edit."""
        instruction = self._function.instructions[state.position]
        name = instruction.opname
        if name.startswith(_TESTING):
            return _Value(_NO_PART, is_part=False)
        if name == "CALL_FUNCTION_EX" and operands[0] is None:
            operands = operands[1:]  # Python 3.11 and 3.12 start with a NULL
        first, *arguments = operands
        depth = min(value.depth for value in operands if value)
        if first and first.is_part:
            if bytecode.is_subscript(instruction) and not any(arguments):
                return first.part()
            if _is_in_place(instruction):
                self._edits[state] = first.depth
                return first
            if name.startswith("CALL") and first.attribute:
                receiver_depth = first.depth - 1
                if self._is_editing_call(state, first.attribute):
                    self._edits[state] = receiver_depth
                    return None
                if first.attribute in _METHODS_RETURNING_PART and not any(arguments):
                    return _Value(first.depth)
                depth = min(depth, receiver_depth)  # the method's result may hold its object
        return _Value(depth, is_part=False)

    def _is_editing_call(self, state: _State, method: str) -> bool:
        following = self._function.instructions[state.position + 1].opname
        if method in _EDITS_RETURNING_NONE:
            return following in ("POP_TOP", "RETURN_VALUE")  # a lambda returns the None
        edits_tensor = method.endswith("_") and not method.startswith("_")  # such as `mul_`
        return following == "POP_TOP" and (method in _EDITS_RETURNING_RESULT or edits_tensor)

    def _record_kept(self, state: _State, values: list[_Value | None]) -> None:
        for value in values:
            if value:
                self._uses.add(state)
                self._kept_depth = min(self._kept_depth, value.depth)


def _rearrange(stack: _Stack, instruction: Instruction) -> bool:
    """Run an instruction that only copies or reorders values. Return False for any other."""
    name = instruction.opname
    if name in ("COPY", "DUP_TOP"):
        taken = stack.take(instruction.arg or 1)
        stack += [*taken, taken[0]]
    elif name == "DUP_TOP_TWO":
        stack += stack.take(2) * 2
    elif name == "SWAP":
        first, *middle, last = stack.take(instruction.argval)
        stack += [last, *middle, first]
    elif name in _ROTATIONS:
        *others, last = stack.take(_ROTATIONS[name])
        stack += [last, *others]
    else:
        return False
    return True


def _operand_count(name: str, growth: int) -> int:
    """Return how many values an instruction takes, given by how many it grows the stack."""
    if name.startswith(_WITHOUT_OPERANDS):
        return 0
    if name.startswith(_WITHOUT_RESULT):
        return -growth
    if name.startswith("BUILD_"):
        return 1 - growth
    if name == "FOR_ITER":
        return 1
    return max(1 - growth, 1)


def _single_instructions(code: CodeType) -> Iterator[Instruction]:
    """Yield the instructions, and split those that stand for two, such as STORE_FAST_LOAD_FAST."""
    for instruction in bytecode.instructions(code):
        if instruction.opname.count("_FAST") == 2:  # from Python 3.13
            verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, instruction.argval, strict=True):
                yield instruction._replace(opname=f"{verb}_FAST", argval=variable)
        else:
            yield instruction


def _is_in_place(instruction: Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")
    return instruction.opname.startswith("INPLACE_")


def _reachable(start: _State, successors: dict[_State, list[_State]]) -> set[_State]:
    reached = {start}
    pending = [start]
    while pending:
        new = set(successors[pending.pop()]) - reached
        reached |= new
        pending += new
    return reached
