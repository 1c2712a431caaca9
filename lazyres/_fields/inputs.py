"""A field's *inputs*: the attributes that its factory reads, such as `self.path`.

A new worker builds from the attributes as they are then, so this process's value must follow them
too. They are found in the factory's bytecode, because catching assignments instead would slow down
every attribute of the class. None of the user's code is run to read them.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from lazyres._fields.factory import Opener
from lazyres._fields.field import LOADING_METHODS, Field, is_loading
from lazyres._fields.state import Input, assignment_key
from lazyres._objects import bytecode
from lazyres._objects.code import captured_by
from lazyres._objects.walk import instance_dict

# Inputs of these types are compared by value, and all others by identity.
_COMPARED_TYPES = (str, bytes, int, float, tuple, list, dict, os.PathLike)
_LOG_FUNCTION = re.compile(r"print|.*log.*\.(debug|info|warning)", re.IGNORECASE)
_STATEMENT_ENDS = ("POP_TOP", "STORE_", "RETURN_", "YIELD_")
# An expression such as `self.a.b["c"]` is followed through this many instructions.
_MAX_INSTRUCTIONS = 15

#: Where a value is kept: the id of the object that has the attribute or item, and its key.
_Slot = tuple[int, object]
_Getter = Callable[[Any], Any]


def inputs_of(field: Field, owner: object) -> tuple[Input, ...]:
    """Return what the field's factory reads, with the values that those attributes have."""
    search = _InputSearch(owner)
    search.visit_function(field.factory, field.name)
    return search.inputs()


def are_identical(inputs: Iterable[Input]) -> bool:
    """Whether each input still is the very same object."""
    for get, key, value in inputs:  # noqa: SIM110, as a generator would triple the cost
        if get(key) is not value:
            return False
    return True


def have_changed(inputs: Iterable[Input]) -> bool:
    """Whether an input has another value. Assigning an equal one is no change."""
    return not all(_are_equal(get(key), value) for get, key, value in inputs)


def changed_by_sample(owner: object, inputs: Iterable[Input]) -> bool:
    """Whether a sample runs, and only inputs that its code assigns have changed.

    A sample does that to pick its shard, and then does the same in each worker.
    """
    if not is_loading(owner):
        return False
    search = _InputSearch(owner)
    for name in LOADING_METHODS:
        search.visit_member(getattr(type(owner), name, None), name)
    assigned = {key for method in search.functions for key in _keys_assigned_in(method.__code__)}
    return not have_changed((get, key, value) for get, key, value in inputs if key not in assigned)


def _are_equal(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(new) is not type(old) or not issubclass(type(new), _COMPARED_TYPES):
        return False
    try:
        return bool(new == old)
    except Exception:  # as for lists of arrays
        return False


class _InputSearch:
    """Follows a factory's expressions through the owner's methods, properties and other fields."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        #: The functions that have been visited.
        self.functions: set[FunctionType] = set()
        self._read: dict[_Slot, Input] = {}
        self._written: set[_Slot] = set()

    def inputs(self) -> tuple[Input, ...]:
        # What the factory sets itself, such as a count of its calls, is no input.
        return tuple(found for slot, found in self._read.items() if slot not in self._written)

    def visit_member(self, member: Any, name: str) -> None:
        """Visit the code behind the attribute `name` of the owner's class."""
        if issubclass(type(member), Field):
            # Assigning to that other field changes its value too.
            get = instance_dict(self._owner).get
            key = assignment_key(name)
            self._read[id(self._owner), key] = (get, key, get(key))
            self.visit_function(member.factory, name)
        elif type(member) is property and member.fget is not None:
            self.visit_function(member.fget, name)
        elif type(member) is FunctionType:
            self.visit_function(member, name)

    def visit_function(self, function: Callable[..., Any], name: str) -> None:
        """Visit a function that takes the owner, and stands behind the owner's attribute `name`."""
        if isinstance(function, Opener):
            for argument in function.computed_arguments():
                self.visit_function(argument, name)
            return
        if type(function) is functools.partial and not function.args:
            function = function.func
        function = inspect.unwrap(function)
        if type(function) is not FunctionType or function in self.functions:
            return
        self.functions.add(function)
        code = function.__code__
        captured = captured_by(function)
        owner_variable = code.co_varnames[0] if code.co_argcount else None
        for expression in _expressions_in(code):
            if expression.variable != owner_variable:
                self._follow_captured(captured.get(expression.variable), expression)
            elif expression.steps:
                self._read.update(self._follow(self._owner, expression))
            else:
                self._visit_callees(code, captured, name)
        if "super" in code.co_names:
            for member in _class_members(type(self._owner), name):
                self.visit_member(member, name)

    def _visit_callees(self, code: CodeType, captured: dict[str, Any], name: str) -> None:
        """Visit what the code may pass the owner to, as in `open_db(self)` and `len(self)`."""
        if "len" in code.co_names:
            self.visit_member(getattr(type(self._owner), "__len__", None), "__len__")
        for callee in captured.values():
            if type(callee) is FunctionType:
                self.visit_function(callee, name)

    def _follow_captured(self, start: object, expression: _Expression) -> None:
        """Follow an expression that starts at a global or at a variable of the closure.

        It counts only if it ends in text or a path, as in `per_worker(lambda: connect(self.url))`.
        """
        found = self._follow(start, expression)
        values = [value for _, _, value in found.values()]
        if values and issubclass(type(values[-1]), str | os.PathLike):
            self._read.update(found)

    def _follow(self, holder: Any, expression: _Expression) -> dict[_Slot, Input]:
        """Return an input for each step of the expression, as far as its steps can be read."""
        found: dict[_Slot, Input] = {}
        for number, step in enumerate(expression.steps, 1):
            if expression.is_written and number == len(expression.steps):
                self._written.add((id(holder), step.key))
                break
            get = self._getter(holder, step)
            if get is None:
                break
            value = get(step.key)
            found[id(holder), step.key] = (get, step.key, value)
            attributes = instance_dict(value)
            if "_val" in attributes:  # OmegaConf keeps each setting in a node, and changes that
                found[id(value), "_val"] = (attributes.get, "_val", attributes["_val"])
            holder = value
        return found

    def _getter(self, holder: Any, step: _InputStep) -> _Getter | None:
        """Return a quick function that gives the step's value for its key, if there is one.

        For a method, property or field of the owner there is none, and its code is visited.
        """
        kind = type(holder)
        if not step.is_attribute:
            return _dict_getter(holder) if issubclass(kind, dict) else None
        if issubclass(kind, type | ModuleType):
            return None
        member = next(_class_members(kind, step.key), None)
        if type(member) is MemberDescriptorType:
            return self._slot_getter(holder)
        if type(member) is functools.cached_property:
            return instance_dict(holder).get
        if not hasattr(type(member), "__get__"):
            return _plain_attribute_getter(holder, step.key, has_default=member is not None)
        if holder is self._owner:
            self.visit_member(member, step.key)
        return None

    def _slot_getter(self, holder: object) -> _Getter | None:
        if holder is not self._owner:
            return lambda name: getattr(holder, name, None)
        # A strong reference would let the owner's own field keep it alive.
        if not type(holder).__weakrefoffset__:
            return None
        owner = weakref.ref(holder)
        return lambda name: getattr(owner(), name, None)


def _plain_attribute_getter(holder: object, key: str, has_default: bool) -> _Getter | None:
    """Return the getter of an attribute that has no descriptor. Its class may have a default."""
    kind = type(holder)
    attributes = instance_dict(holder)
    if key in attributes:
        return attributes.get
    if has_default:
        return lambda name: attributes.get(name, getattr(kind, name, None))
    if hasattr(kind, "__getattr__"):
        # That of a configuration looks into the object itself, or into a dict that it has.
        candidates: list[Any] = [holder, *attributes.values()]
        for entries in candidates:
            if issubclass(type(entries), dict) and dict.__contains__(entries, key):
                return _dict_getter(entries)
    return attributes.get if kind.__dictoffset__ else None


def _dict_getter(entries: dict[Any, Any]) -> _Getter:
    """Return `dict.get` bound to these entries. A subclass's own `get` would be the user's code."""
    get: _Getter = dict.get.__get__(entries)
    return get


def _class_members(kind: type, name: str) -> Iterator[Any]:
    """Yield what the class and each of its bases define under this name."""
    return (vars(base)[name] for base in kind.__mro__ if name in vars(base))


class _InputStep(NamedTuple):
    """`.key`, or else `[key]`."""

    key: Any
    is_attribute: bool


_GET = _InputStep("get", is_attribute=True)


class _Expression(NamedTuple):
    """A variable and the steps that follow it, as in `self.config["path"]`."""

    variable: str
    steps: tuple[_InputStep, ...]
    #: Whether the last step is assigned, and not read.
    is_written: bool


@functools.lru_cache(maxsize=1024)
def _expressions_in(code: CodeType) -> list[_Expression]:
    """Return the expressions of some code and of its inner functions, except those that it logs.

    A count of samples that a factory only logs would have the value built again for each sample.
    """
    instructions = bytecode.instructions(code)
    expressions = []
    in_log_call = False
    for position, instruction in enumerate(instructions):
        operation = instruction.opname
        if in_log_call:
            in_log_call = operation != "POP_TOP"  # which ends the statement
        elif "LOAD_FAST" in operation or operation in ("LOAD_DEREF", "LOAD_GLOBAL"):
            variable = bytecode.variables_of(instruction)[-1]  # of two, the second ends up on top
            following = instructions[position + 1 : position + 1 + _MAX_INSTRUCTIONS]
            expression = _read_expression(variable, iter(following))
            expressions.append(expression)
            in_log_call = _is_log_call(expression, instructions[position:])
    for inner in bytecode.inner_functions(code):
        expressions += _expressions_in(inner)
    return expressions


def _read_expression(variable: str, following: Iterator[bytecode.Instruction]) -> _Expression:
    steps: list[_InputStep] = []
    for instruction in following:
        if instruction.opname == "STORE_ATTR":
            steps.append(_InputStep(instruction.argval, is_attribute=True))
            return _Expression(variable, tuple(steps), is_written=True)
        if instruction.opname in bytecode.ATTRIBUTE_LOADS:
            steps.append(_InputStep(instruction.argval, is_attribute=True))
        elif instruction.opname not in bytecode.CONSTANT_LOADS:
            break
        elif len(steps) > 1 and steps[-1] == _GET:  # `self.a.get("b")` counts as `self.a["b"]`
            steps[-1] = _InputStep(instruction.argval, is_attribute=False)
            break
        elif bytecode.is_subscript(next(following, instruction)):
            steps.append(_InputStep(instruction.argval, is_attribute=False))
        else:
            break
    return _Expression(variable, tuple(steps), is_written=False)


def _is_log_call(expression: _Expression, instructions: list[bytecode.Instruction]) -> bool:
    """Whether the statement that starts with this expression and these instructions only logs."""
    name = ".".join([expression.variable, *(str(step.key) for step in expression.steps)])
    if not _LOG_FUNCTION.fullmatch(name):
        return False
    # `self.catalog.info` and `say = print` match too, but only a log call's result is dropped.
    for instruction in instructions:
        if instruction.opname.startswith(_STATEMENT_ENDS):
            return instruction.opname == "POP_TOP"
    return False


@functools.lru_cache(maxsize=1024)
def _keys_assigned_in(code: CodeType) -> list[object]:
    """Return the attributes and items that some code assigns, as the keys of inputs."""
    keys: list[object] = []
    for previous, instruction in itertools.pairwise(bytecode.instructions(code)):
        if instruction.opname == "STORE_ATTR":
            keys += [instruction.argval, assignment_key(instruction.argval)]
        elif instruction.opname == "STORE_SUBSCR":
            keys.append(previous.argval)
    return keys
