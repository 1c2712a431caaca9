"""Refusing an edit of a row that can only be lost, since each lookup gives a new copy.

Rows stay plain dicts, lists and arrays, so they cannot notice an edit themselves. Instead the code
that asks for a row is read, once for each place.

Following a row through its user's bytecode, to find an edit that nothing can ever read.

It follows every path from where the row arrives. An instruction that it does not know counts as
keeping the row, so a new Python can make it miss an edit, but not refuse good code.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_MAX_STATES, _MAX_DEPTH = 5000, 4

_EDITS_GIVING_NONE = {
    *("append", "extend", "insert", "remove", "clear", "update", "reverse", "discard", "fill"),
    *("__setitem__", "__delitem__"),
}
# These are reads as well, and count as edits only if their result is dropped.
_EDITS_GIVING_RESULT = {"pop", "popitem", "setdefault", "sort", "add"}
_METHODS_GIVING_PART = {"get", "setdefault", "values", "items"}

# How many of its operands lie above the object that it changes.
_STORES = {"STORE_ATTR": 0, "DELETE_ATTR": 0, "STORE_SUBSCR": 1, "DELETE_SUBSCR": 1}
_STORES["STORE_SLICE"] = 2
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
# The rest are beginnings of instructions' names.
_CALLS = ("CALL", "PRECALL")
_COMPUTING = (*_CALLS, "BINARY_", "INPLACE_", "UNARY_", "BUILD_", "FORMAT_", "CONVERT_VALUE")
_TESTING = ("COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL")
_GOING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_ENDING = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_WITHOUT_OPERANDS = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "RETURN_CONST"),
    *("NOP", "NOT_TAKEN", "EXTENDED_ARG", "KW_NAMES", *_GOING),
)


class _Value(NamedTuple):
    """The row, a part of it, or something that was computed from them."""

    #: 0 for the row, 1 for `row["box"]`, and so on.
    depth: int = 0
    is_part: bool = True
    #: For a part that is an attribute.
    attribute: str = ""

    def part(self, attribute: str = "") -> _Value:
        if not self.is_part:
            return self
        return _Value(min(self.depth + 1, _MAX_DEPTH), True, attribute)


class _State(NamedTuple):
    """Before an instruction. On the stack, None is whatever has nothing to do with the row."""

    position: int
    stack: tuple[_Value | None, ...]
    variables: frozenset[tuple[str, _Value]]


def loses_edit_of_result(code: CodeType, offset: int) -> bool:
    """Whether what the subscript or call at `offset` gives is edited, and then only dropped."""
    flow = _Flow(code, follows_globals=False)
    position = flow.position_at(offset)
    instruction = flow.instructions[position]
    if not _is_subscript(instruction) and not instruction.opname.startswith("CALL"):
        return False
    return flow.loses_edit(_State(position + 1, (_Value(),), frozenset()))


def loop_variables_losing_edits(code: CodeType, offset: int) -> list[str]:
    """The variables of the `for` loop at `offset` whose values are edited, and then dropped."""
    flow = _Flow(code, follows_globals=True)
    loop = flow.position_at(offset)
    if flow.instructions[loop].opname != "FOR_ITER":
        return []
    names = []
    for position, instruction in enumerate(flow.instructions[loop + 1 :], loop + 1):
        if not instruction.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG")):
            break
        if instruction.opname in ("STORE_FAST", "STORE_NAME"):
            start = _State(position + 1, (), frozenset([(instruction.argval, _Value())]))
            if _Flow(code, follows_globals=True).loses_edit(start):
                names.append(instruction.argval)
    return names


class _Flow:
    def __init__(self, code: CodeType, follows_globals: bool) -> None:
        self.instructions = list(_simple_instructions(code))
        self._positions: dict[int, int] = {}
        for position, instruction in enumerate(self.instructions):
            self._positions.setdefault(instruction.offset, position)
        # A later cell of a notebook may read a global. But of a loop's rows it gets only the last.
        self._assignments = ("STORE_FAST", "STORE_NAME") if follows_globals else ("STORE_FAST",)
        self._reads_by_name = not {"locals", "eval", "exec"}.isdisjoint(code.co_names)
        #: The states that edit, with the depth of what they edit, and those that use the row.
        self._edits: dict[_State, int] = {}
        self._uses: set[_State] = set()
        #: The least depth of a part that other code has got, and may keep.
        self._kept_depth = _MAX_DEPTH + 1

    def position_at(self, offset: int) -> int:
        """A running frame's offset may lie in the cache that follows its instruction."""
        return self._positions[max(start for start in self._positions if start <= offset)]

    def loses_edit(self, start: _State) -> bool:
        following: dict[_State, list[_State]] = {}
        waiting = [start]
        while waiting:
            state = waiting.pop()
            if state not in following:
                following[state] = self._following(state)
                waiting += following[state]
            if len(following) > _MAX_STATES or self._reads_by_name:
                return False
        return any(
            depth < self._kept_depth and self._uses.isdisjoint(_reachable(state, following))
            for state, depth in self._edits.items()
        )

    def _following(self, state: _State) -> list[_State]:
        if not state.variables and not any(state.stack):
            return []
        instruction = self.instructions[state.position]
        following = [self._run(state, jumps=False)]
        if instruction.opname.startswith((*_GOING, *_ENDING)):
            following = []
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            following.append(self._run(state, jumps=True))
        if state in self._edits:  # an `except` block may read the row too
            following += [_State(position, (), state.variables) for position in self._handlers()]
        return following

    def _handlers(self) -> Iterator[int]:
        for position, instruction in enumerate(self.instructions):
            if instruction.opname == "PUSH_EXC_INFO":
                yield position
            elif instruction.opname == "SETUP_FINALLY":  # Python 3.10
                yield self._positions[instruction.argval]

    def _run(self, state: _State, jumps: bool) -> _State:
        instruction = self.instructions[state.position]
        name, variables = instruction.opname, dict(state.variables)
        count = instruction.arg or 0
        stack = _Stack(state.stack)
        if name.startswith("LOAD_FAST") or name == "LOAD_NAME":
            stack.append(variables.get(instruction.argval))
        elif name in self._assignments:
            variables.pop(instruction.argval, None)
            (value,) = stack.take(1)
            if value and value.is_part:
                variables[instruction.argval] = value
            else:
                self._keep(state, [value])
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            taken = stack.take(2 if name == "DUP_TOP_TWO" else max(count, 1))
            stack += taken + (taken[:1] if name == "COPY" else taken)
        elif name == "SWAP":
            first, *middle, last = stack.take(count)
            stack += [last, *middle, first]
        elif name in _ROTATIONS:
            *others, last = stack.take(_ROTATIONS[name])
            stack += [last, *others]
        else:
            growth = dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
            operands = stack.take(_operand_count(name, growth))
            results = self._results(state, operands, growth)
            stack += results + [None] * (len(operands) + growth - len(results))
        while stack and stack[0] is None:
            del stack[0]
        position = self._positions[instruction.argval] if jumps else state.position + 1
        return _State(position, tuple(stack), frozenset(variables.items()))

    def _results(
        self, state: _State, operands: list[_Value | None], growth: int
    ) -> list[_Value | None]:
        """Note what an instruction does with the row, and give what it leaves on the stack."""
        if not any(operands):
            return []
        instruction = self.instructions[state.position]
        name, first = instruction.opname, operands[0]
        if name in _STORES:
            target = operands[-1 - _STORES[name]]
            if target and target.is_part:
                self._edits[state] = target.depth
                return []
        elif name.startswith("POP_JUMP"):
            self._uses.add(state)
            return []
        elif first and name in ("POP_TOP", "POP_ITER", "END_FOR") and first.is_part:
            return []
        elif first and name in ("LOAD_ATTR", "LOAD_METHOD"):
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
        self._keep(state, operands)
        return []

    def _computed(self, state: _State, operands: list[_Value | None]) -> _Value | None:
        instruction = self.instructions[state.position]
        name, first = instruction.opname, operands[0]
        if name == "CALL_FUNCTION_EX" and first is None:  # Python 3.11 and 3.12 start with a NULL
            first, operands = operands[1], operands[1:]
        depth = min(value.depth for value in operands if value)
        if first and first.is_part:
            if _is_subscript(instruction) and not any(operands[1:]):
                return first.part()
            if _is_in_place(instruction):
                self._edits[state] = first.depth
                return first
            if name.startswith("CALL") and first.attribute:
                if self._is_editing_call(state, first.attribute):
                    self._edits[state] = first.depth - 1
                    return None
                if first.attribute in _METHODS_GIVING_PART and not any(operands[1:]):
                    return _Value(first.depth)
                depth = min(depth, first.depth - 1)  # a method gets its object
        if name.startswith(_TESTING):
            depth = _MAX_DEPTH + 1  # the answer holds no part of the row
        return _Value(depth, is_part=False)

    def _is_editing_call(self, state: _State, method: str) -> bool:
        after = self.instructions[state.position + 1].opname
        if method in _EDITS_GIVING_NONE:
            return after in ("POP_TOP", "RETURN_VALUE")
        is_torchs = method.endswith("_") and not method.startswith("_")  # such as `mul_`
        return after == "POP_TOP" and (method in _EDITS_GIVING_RESULT or is_torchs)

    def _keep(self, state: _State, values: list[_Value | None]) -> None:
        for value in values:
            if value:
                self._uses.add(state)
                self._kept_depth = min(self._kept_depth, value.depth)


class _Stack(list[_Value | None]):
    def take(self, count: int) -> list[_Value | None]:
        """The top values, in their order. Those below the row's are not recorded."""
        taken = [self.pop() if self else None for _ in range(count)]
        return taken[::-1]


def _operand_count(name: str, growth: int) -> int:
    if name.startswith(_WITHOUT_OPERANDS):
        return 0
    if name.startswith(("STORE_", "DELETE_", "POP_", "END_FOR")):  # these give no result
        return -growth
    if name.startswith("BUILD_"):
        return 1 - growth
    if name == "FOR_ITER":
        return 1
    return max(1 - growth, 1)


def _simple_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Since Python 3.13 one instruction may stand for two, as STORE_FAST_LOAD_FAST does."""
    for instruction in dis.get_instructions(code):
        if instruction.opname.count("_FAST") == 2:
            verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, instruction.argval, strict=True):
                yield instruction._replace(opname=f"{verb}_FAST", argval=variable)
        else:
            yield instruction


def _is_subscript(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr == "[]"
    return instruction.opname in ("BINARY_SUBSCR", "BINARY_SLICE")


def _is_in_place(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")
    return instruction.opname.startswith("INPLACE_")


def _reachable(start: _State, following: dict[_State, list[_State]]) -> set[_State]:
    reached, waiting = {start}, [start]
    while waiting:
        new = set(following[waiting.pop()]) - reached
        reached |= new
        waiting += new
    return reached


_harmless: dict[int, CodeType] = {}
#: For a lookup's offset: the code that last made one there and loses no edit. Lookups compare that
#: with their caller's themselves, since calling `check_lookup` would cost them a tenth.
harmless_at = _harmless.get

# Code of these modules only hands a row on to its caller.
_FORWARDERS = {
    __name__,
    "lazyres._fields.per_worker",
    "collections.abc",
    "tqdm.std",
    "tqdm.notebook",
}
_NEVER_EDITED = (str, bytes, int, float, bool, type(None))

_loses_edit_of_result = functools.lru_cache(4096)(loses_edit_of_result)
_variables_losing_edits = functools.lru_cache(4096)(loop_variables_losing_edits)


def check_lookup(caller: FrameType, row: object) -> None:
    """Raise if `caller`, which has just looked `row` up, is going to edit it and drop it."""
    frame = _users_frame(caller)
    if harmless_at(frame.f_lasti) is frame.f_code:
        return
    if not _loses_edit_of_result(frame.f_code, frame.f_lasti):
        _harmless[frame.f_lasti] = frame.f_code
    elif type(row) not in _NEVER_EDITED:
        raise _lost_edit(frame)


def checked_loop(rows: Iterator[Any]) -> Iterator[Any]:
    """The same rows. Asking for the second raises, if the loop edits each row and drops it."""
    return itertools.chain(_first_row(rows), rows)


def _first_row(rows: Iterator[Any]) -> Iterator[Any]:
    for row in itertools.islice(rows, 1):
        yield row
        if type(row) in _NEVER_EDITED:
            return
        # Only now can we see which variable has the row, as in `for a, b in zip(rows, others)`.
        frame = _users_frame(sys._getframe())
        for name in _variables_losing_edits(frame.f_code, frame.f_lasti):
            if frame.f_locals.get(name) is row:
                raise _lost_edit(frame)


def _users_frame(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__") in _FORWARDERS and frame.f_back:
        frame = frame.f_back
    return frame


def _lost_edit(frame: FrameType) -> TypeError:
    return TypeError(
        f"{frame.f_code.co_filename}, line {frame.f_lineno}, takes a row of lazyres.share or "
        "pickle_dict, edits it and drops it. Each row is a new copy, so the edit would be lost. "
        "Edit the data before it is shared or saved, or keep the copies, as in "
        'rows = lazyres.share([{**row, "label": 1} for row in rows]). To edit a large list '
        "inside a row, take copy.deepcopy(rows[i])."
    )
