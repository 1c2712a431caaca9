"""Which attributes and keys a function loads and stores, line by line, from its instructions.

Which constants a function's bytecode passes on, and under which names.
"""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# The names of the keywords or keys are on top of the stack, and their values below them.
_WITH_NAMES = ("CALL_FUNCTION_KW", "CALL_KW", "BUILD_CONST_KEY_MAP")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")


def named_constants(code: CodeType, variables: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """`("a", "b")` for each of `f(a="b")`, `{"a": "b"}`, `a = "b"`, `x.a = "b"` and `x["a"] = "b"`.

    One of the `variables` counts as a constant, and a computed value is None. Each constant also
    comes once with an empty name.
    """
    variables = dict(variables)
    stack: dict[int, Any] = {}  # by depth
    depth = 0
    depth_after_jump: dict[int, int] = {}
    for each in dis.get_instructions(code):
        depth = depth_after_jump.get(each.offset, depth)
        if each.opcode in _JUMPS:
            depth_after_jump[each.argval] = depth + _effect(each, jump=True)
            depth += _effect(each, jump=False)
        elif each.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            yield from _pairs(code, each, stack, depth)
            if each.opname in ("STORE_FAST", "STORE_DEREF"):
                variables[each.argval] = stack.get(depth)
            depth += _effect(each, jump=False)
            if each.opname == "LOAD_CONST":
                stack[depth] = each.argval
            elif each.opname.startswith(_VARIABLES):
                # From Python 3.13 one instruction may load two.
                names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
                for below, name in enumerate(reversed(names)):
                    stack[depth - below] = variables.get(name)
            else:
                stack[depth] = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from named_constants(constant, variables)
        else:
            yield "", constant


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _pairs(
    code: CodeType, instruction: dis.Instruction, stack: dict[int, Any], top: int
) -> Iterator[tuple[Any, Any]]:
    operation, number = instruction.opname, instruction.arg or 0
    if operation == "KW_NAMES":  # Python 3.11 and 3.12
        for below, name in enumerate(reversed(code.co_consts[number])):
            yield name, stack.get(top - below)
    elif operation in _WITH_NAMES:
        for below, name in enumerate(reversed(stack.get(top) or ()), 1):
            yield name, stack.get(top - below)
    elif operation in ("BUILD_MAP", "MAP_ADD"):
        for pair in range(number if operation == "BUILD_MAP" else 1):
            yield stack.get(top - 2 * pair - 1), stack.get(top - 2 * pair)
    elif operation in ("STORE_FAST", "STORE_DEREF"):
        yield instruction.argval, stack.get(top)
    elif operation == "STORE_ATTR":
        yield instruction.argval, stack.get(top - 1)
    elif operation == "STORE_SUBSCR":
        yield stack.get(top), stack.get(top - 2)


_DUPLICATES = ("COPY", "DUP_TOP", "DUP_TOP_TWO")  # the first step of `+=` and its kin
_SWAPS = ("SWAP", "ROT_TWO", "ROT_THREE")  # the last step before their store
_OVERWRITING = ("clear", "fill", "fill_", "zero_", "copy_")
_DICT_CHANGES = ("update", "clear", "pop")
_FIXED_INDEX = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_SLICE", "BUILD_TUPLE", "UNARY_NEGATIVE")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")


class Use(NamedTuple):
    #: "update" is a load and a store in one line, and "extreme" an update by `max` or `min`.
    action: Literal["load", "store", "update", "extreme"]
    #: An attribute or a string key. `counts[]` is a computed key of the attribute `counts`.
    name: str
    #: The name before the dot or bracket.
    receiver: object


class Line(NamedTuple):
    """A run of instructions that come from one line."""

    number: int | None
    steps: list[dis.Instruction]
    uses: list[Use]
    #: Its attributes, variables and strings, and those of its lambdas and comprehensions.
    names: list[str]


@functools.lru_cache(4096)
def names(function: CodeType) -> frozenset[str]:
    """Its globals, attributes, keywords and strings. Unlike `dis`, this costs next to nothing."""
    found = {*function.co_names, *function.co_freevars}
    for constant in function.co_consts:
        found.update(_names_in(constant))
    return frozenset(found)


def _names_in(argument: object) -> list[str]:
    if isinstance(argument, CodeType):
        return list(names(argument))
    parts = argument if type(argument) is tuple else (argument,)
    return [part for part in parts if type(part) is str]


@functools.lru_cache(1024)
def lines(function: CodeType) -> list[Line]:
    starts = dict(dis.findlinestarts(function))
    runs: list[tuple[int | None, list[dis.Instruction]]] = []
    for step in dis.get_instructions(function):
        if not runs or starts.get(step.offset, runs[-1][0]) != runs[-1][0]:
            runs.append((starts.get(step.offset), []))
        if step.opname != "EXTENDED_ARG":
            runs[-1][1].append(step)
    return [_line(number, steps) for number, steps in runs if steps]


def _line(number: int | None, steps: list[dis.Instruction]) -> Line:
    mentioned = [name for step in steps for name in _names_in(step.argval)]
    return Line(number, steps, _uses(steps, mentioned), mentioned)


def lines_before(function: CodeType, offset: int) -> tuple[list[Line], bool]:
    """What may have run before this instruction, and whether that is in a loop."""
    end = offset
    for line in lines(function):
        for step in line.steps:
            if step.opcode in dis.hasjrel + dis.hasjabs and step.argval <= offset < step.offset:
                end = max(end, step.offset)
    begun = [line for line in lines(function) if line.steps[0].offset <= end]
    last = begun.pop()
    begun.append(_line(last.number, [step for step in last.steps if step.offset <= end]))
    return begun, end > offset


def overwritten_in(line: Line) -> list[str]:
    """The attributes whose contents it replaces: `self.row[:] = x`, `self.boxes.clear()`.

    `self.rows[i] = x` does not count, since each sample has its own `i`.
    """
    found = []
    for position, step in enumerate(line.steps):
        if step.opname != "LOAD_ATTR":
            continue
        rest = line.steps[position + 1 :]
        after_index = next((each for each in rest if each.opname not in _FIXED_INDEX), None)
        is_cleared = bool(rest) and rest[0].opname in _LOADS[:2] and rest[0].argval in _OVERWRITING
        is_stored = after_index is not None and after_index.opname in (
            "STORE_SUBSCR",
            "STORE_SLICE",
        )
        if is_cleared or is_stored:
            found.append(step.argval)
    return found


def dicts_changed_in(line: Line) -> list[str]:
    """The attributes whose keys it may set unnamed: `self.a.update(b=x)`, `self.a[name] = x`."""
    found = []
    for position, step in enumerate(line.steps[:-2]):
        following, third = line.steps[position + 1 : position + 3]
        is_stored = following.opname not in _FIXED_INDEX and third.opname == "STORE_SUBSCR"
        if step.opname == "LOAD_ATTR" and (is_stored or following.argval in _DICT_CHANGES):
            found.append(step.argval)
    return found


def names_in_block(frame: FrameType) -> frozenset[str]:
    """What the `with` block mentions that this frame is entering."""
    return _names_in_block(frame.f_code, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(256)
def _names_in_block(function: CodeType, start: int, number: int) -> frozenset[str]:
    # The block ends with the call of `__exit__`, which has the line number of its `with`.
    own_steps = [step for line in lines(function) if line.number == number for step in line.steps]
    end = max((step.offset for step in own_steps if "CALL" in step.opname), default=start)
    steps = itertools.chain.from_iterable(line.steps for line in lines(function))
    inside = [step for step in steps if start < step.offset <= end]
    return frozenset(name for step in inside for name in _names_in(step.argval))


def _uses(steps: list[dis.Instruction], mentioned: list[str]) -> list[Use]:
    found = [_use_at(steps, position) for position in range(1, len(steps))]
    uses = [use for use in found if use is not None]
    update: Literal["update", "extreme"] = "extreme" if {"max", "min"} & {*mentioned} else "update"
    if uses and uses[-1].action == "store" and uses[-1]._replace(action="load") in uses:
        return [uses[-1]._replace(action=update)]  # as in `self.count = self.count + 1`
    attributes = [step.argval for step in steps if step.opname == "LOAD_ATTR"]
    for before, step in itertools.pairwise(steps):
        if step.opname == "STORE_SUBSCR" and all(use.action == "load" for use in uses):
            # `self.counts[key] += 1`, or `self.counts[key] = self.counts.get(key, 0) + 1`
            twice = [name for name in attributes if attributes.count(name) > 1]
            updated = attributes[:1] if before.opname in _SWAPS else twice[-1:]
            return uses + [Use(update, f"{name}[]", None) for name in updated]
    return uses


def _use_at(steps: list[dis.Instruction], position: int) -> Use | None:
    before, step = steps[position - 1], steps[position]
    following = steps[position + 1].opname if position + 1 < len(steps) else ""
    name = step.argval
    if type(name) is not str:
        return None
    if step.opname == "LOAD_ATTR" and before.opname in _DUPLICATES:
        return Use("update", name, _variable(steps[position - 2]))
    if step.opname == "LOAD_CONST" and following in _DUPLICATES:
        return Use("update", name, _variable(before))
    if step.opname == "STORE_ATTR" and before.opname not in _SWAPS:
        return Use("store", name, _variable(before))
    if step.opname == "LOAD_CONST" and following == "STORE_SUBSCR":
        return Use("store", name, _variable(before))
    if step.opname in _LOADS:
        # In `self.sizes.get("name")`, the receiver stands before the method.
        is_get = before.argval == "get" and position > 1
        return Use("load", name, _variable(steps[position - 2] if is_get else before))
    return None


def _variable(step: dis.Instruction) -> str | None:
    """From Python 3.13 one instruction may load two variables. The second is the receiver."""
    found = _names_in(step.argval)
    return found[-1] if found else None
