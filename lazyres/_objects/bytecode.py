"""Decoding a function's instructions, alike under every version of Python.

On top of that stand the simplest questions about code: which names and constants it has.
"""

import dis
import functools
from collections.abc import Iterator
from dis import Instruction as Instruction
from types import CodeType
from typing import Any, NamedTuple

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")  # the second until Python 3.11
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")  # the second from Python 3.14

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_VARIABLE_STORES = ("STORE_FAST", "STORE_DEREF")
# These are prefixes: newer Pythons have several kinds of LOAD_FAST.
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
# These find a tuple of keywords or keys on top of the stack, and the values below it.
_TAKING_NAMES = ("CALL_FUNCTION_KW", "CALL_KW", "BUILD_CONST_KEY_MAP")


def instructions(code: CodeType) -> list[Instruction]:
    """Return the instructions without the EXTENDED_ARG prefixes that long functions have.

    An instruction takes the offset of its prefix, because that is where jumps and lines lead.
    """
    found = []
    prefix_offset = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            if prefix_offset is None:
                prefix_offset = instruction.offset
        elif prefix_offset is None:
            found.append(instruction)
        else:
            found.append(instruction._replace(offset=prefix_offset))
            prefix_offset = None
    return found


def instructions_by_line(code: CodeType) -> list[tuple[int | None, list[Instruction]]]:
    """Return each run of instructions that comes from one line, with the line's number."""
    numbers_by_offset = dict(dis.findlinestarts(code))
    runs: list[tuple[int | None, list[Instruction]]] = []
    number = None
    for instruction in instructions(code):
        previous = number
        number = numbers_by_offset.get(instruction.offset, previous)
        if not runs or number != previous:
            runs.append((number, []))
        runs[-1][1].append(instruction)
    return runs


def inner_functions(code: CodeType) -> list[CodeType]:
    """Return the lambdas, comprehensions and functions that are defined directly in `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def is_jump(instruction: Instruction) -> bool:
    return instruction.opcode in _JUMPS


def is_subscript(instruction: Instruction) -> bool:
    """Whether the instruction reads `x[key]` or `x[start:stop]`."""
    if instruction.opname == "BINARY_OP":  # from Python 3.14
        return instruction.argrepr == "[]"
    return instruction.opname in ("BINARY_SUBSCR", "BINARY_SLICE")


def stack_effect(instruction: Instruction, jumps: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)


def variables_of(instruction: Instruction) -> tuple[str, ...]:
    """Return the names in a load or store of variables. From Python 3.13 there may be two."""
    if isinstance(instruction.argval, tuple):
        return instruction.argval
    return (instruction.argval,)


@functools.lru_cache(1024)
def loops(code: CodeType) -> list[range]:
    """Return the offsets in each loop: from the target of a backward jump up to that jump."""
    jumps = filter(is_jump, instructions(code))
    return [range(jump.argval, jump.offset) for jump in jumps if jump.argval < jump.offset]


def assigned_names(code: CodeType) -> set[str]:
    """Return the attributes and the globals that code assigns to, outside its inner functions."""
    stores = ("STORE_ATTR", "STORE_GLOBAL")
    return {each.argval for each in instructions(code) if each.opname in stores}


class CodeNames(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(4096)
def names_in(code: CodeType) -> CodeNames:
    """Return the globals and the attributes that code names, also in its inner functions."""
    variables: set[str] = set()
    attributes: set[str] = set()
    for instruction in instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            variables.add(instruction.argval)
        elif instruction.opname in (*ATTRIBUTE_LOADS, "STORE_ATTR"):
            attributes.add(instruction.argval)
    for inner in map(names_in, inner_functions(code)):
        variables |= inner.globals
        attributes |= inner.attributes
    return CodeNames(frozenset(variables), frozenset(attributes))


@functools.lru_cache(4096)
def mentions(code: CodeType) -> frozenset[str]:
    """Return all the globals, attributes, keywords and strings in code and its inner functions.

    This decodes no instructions, and so costs far less than `names_in`.
    """
    found = {*code.co_names, *code.co_freevars}
    for constant in code.co_consts:
        found.update(mentions_in_argument(constant))
    return frozenset(found)


def mentions_in_argument(argument: object) -> list[str]:
    """Return the names and strings in a constant, or in the argument of an instruction."""
    if isinstance(argument, CodeType):
        return list(mentions(argument))
    parts = argument if type(argument) is tuple else (argument,)
    return [part for part in parts if type(part) is str]


def named_constants(code: CodeType, variables: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the constants that code passes on, each with the name that it gets there.

    That is `("a", "b")` for `f(a="b")`, `{"a": "b"}`, `a = "b"`, `x.a = "b"` and `x["a"] = "b"`.
    One of the `variables` counts as a constant, and a computed value is None. Each constant also
    comes once with an empty name.
    """
    stack = _ConstantStack(code, variables)
    for instruction in instructions(code):
        yield from stack.run(instruction)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from named_constants(constant, stack.variables)
        else:
            yield "", constant


class _ConstantStack:
    """Imitates the interpreter's stack. It knows constants, and has None for all other values."""

    def __init__(self, code: CodeType, variables: dict[str, Any]) -> None:
        self.variables = dict(variables)
        self._code = code
        self._value_at_depth: dict[int, Any] = {}
        self._depth = 0
        self._depth_at_jump_target: dict[int, int] = {}

    def run(self, instruction: Instruction) -> list[tuple[Any, Any]]:
        """Follow the next instruction. Return the names that it gives values, with the values."""
        self._depth = self._depth_at_jump_target.get(instruction.offset, self._depth)
        if is_jump(instruction):
            depth_at_target = self._depth + stack_effect(instruction, jumps=True)
            self._depth_at_jump_target[instruction.argval] = depth_at_target
            self._depth += stack_effect(instruction)
            return []
        if instruction.opname in ("NOP", "NOT_TAKEN"):
            return []
        named = self._named_values(instruction)
        if instruction.opname in _VARIABLE_STORES:
            self.variables[instruction.argval] = self._peek(0)
        self._depth += stack_effect(instruction)
        for below_top, value in enumerate(reversed(self._results(instruction))):
            self._value_at_depth[self._depth - below_top] = value
        return named

    def _peek(self, below_top: int) -> Any:
        return self._value_at_depth.get(self._depth - below_top)

    def _results(self, instruction: Instruction) -> list[Any]:
        """Return what is on top of the stack after the instruction, the topmost last."""
        if instruction.opname == "LOAD_CONST":
            return [instruction.argval]
        if instruction.opname.startswith(_VARIABLE_LOADS):
            return [self.variables.get(name) for name in variables_of(instruction)]
        return [None]

    def _named_values(self, instruction: Instruction) -> list[tuple[Any, Any]]:
        operation = instruction.opname
        number = instruction.arg or 0
        if operation == "KW_NAMES":  # Python 3.11 and 3.12
            return self._with_values(self._code.co_consts[number], last_below_top=0)
        if operation in _TAKING_NAMES:
            return self._with_values(self._peek(0) or (), last_below_top=1)
        if operation == "BUILD_MAP":
            return [(self._peek(2 * pair + 1), self._peek(2 * pair)) for pair in range(number)]
        if operation == "MAP_ADD":
            return [(self._peek(1), self._peek(0))]
        if operation in _VARIABLE_STORES:
            return [(instruction.argval, self._peek(0))]
        if operation == "STORE_ATTR":
            return [(instruction.argval, self._peek(1))]
        if operation == "STORE_SUBSCR":
            return [(self._peek(0), self._peek(2))]
        return []

    def _with_values(self, names: tuple[Any, ...], last_below_top: int) -> list[tuple[Any, Any]]:
        """Pair names with their values, which lie in a row on the stack."""
        numbered = enumerate(reversed(names), last_below_top)
        return [(name, self._peek(below_top)) for below_top, name in numbered]
