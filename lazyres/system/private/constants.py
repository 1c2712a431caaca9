"""Which constants a function's bytecode passes on, and under which names."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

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
