"""The attributes that a factory reads, such as `self.path`, so that its value can follow them.

A new worker builds from the attributes as they are then, so this process must too. They are found
in the factory's code: to catch assignments instead would slow down every attribute of the class.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from lazyres._fields.assignments import LOADING, assignment_key, is_loading
from lazyres._fields.factory import Opener, captured_by
from lazyres._fields.field import Field
from lazyres._runtime.scopes import Input

_COMPARED = (str, bytes, int, float, tuple, list, dict, os.PathLike)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")  # the second from Python 3.14
_LOGGING = re.compile(r"print|.*log.*\.(debug|info|warning)", re.IGNORECASE)


def inputs_of(field: Field, owner: object) -> tuple[Input, ...]:
    """What the field's factory reads, with the values that those attributes have now."""
    search = _Search(owner)
    search.read_function(field.factory, field.name)
    return search.inputs()


def are_identical(inputs: Iterable[Input]) -> bool:
    for get, key, value in inputs:  # noqa: SIM110, as a generator would triple the cost
        if get(key) is not value:
            return False
    return True


def have_changed(inputs: Iterable[Input]) -> bool:
    """Assigning an equal value is no change."""
    return not all(_are_equal(get(key), value) for get, key, value in inputs)


def samples_change(owner: object, inputs: Iterable[Input]) -> bool:
    """Whether a sample has changed them itself, as it does in each worker, to pick a shard."""
    if not is_loading(owner):
        return False
    search = _Search(owner)
    for name in LOADING:
        search.read_member(getattr(type(owner), name, None), name)
    assigned = {key for function in search.seen for key in _assigned_in(function.__code__)}
    return not have_changed(each for each in inputs if each[1] not in assigned)


@functools.lru_cache(maxsize=1024)
def _assigned_in(code: CodeType) -> list[object]:
    keys: list[object] = []
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "STORE_ATTR":
            keys += [each.argval, assignment_key(each.argval)]
        elif each.opname == "STORE_SUBSCR":
            keys.append(before.argval)
    return keys


def _are_equal(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(new) is not type(old) or not issubclass(type(new), _COMPARED):
        return False
    try:
        return bool(new == old)
    except Exception:  # as for lists of arrays
        return False


class _Step(NamedTuple):
    """`.key`, or else `[key]`."""

    key: Any
    is_attribute: bool


_GET = _Step("get", is_attribute=True)


class _Path(NamedTuple):
    """An expression such as `self.config["path"]`."""

    variable: str
    steps: tuple[_Step, ...]
    is_written: bool


@functools.lru_cache(maxsize=1024)
def _paths_in(code: CodeType) -> list[_Path]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    paths = []
    # A count of samples that a factory only logs would have the value built again for each sample.
    is_logging = False
    for position, each in enumerate(instructions):
        if is_logging:
            is_logging = each.opname != "POP_TOP"  # which ends the statement
        elif "LOAD_FAST" in each.opname or each.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            # From Python 3.13 one instruction may name two variables. The second is on top.
            variable = each.argval[-1] if isinstance(each.argval, tuple) else each.argval
            path = _path_from(variable, iter(instructions[position + 1 : position + 16]))
            paths.append(path)
            is_logging = _is_log_call(path, instructions[position:])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            paths += _paths_in(constant)
    return paths


def _is_log_call(path: _Path, instructions: list[dis.Instruction]) -> bool:
    name = ".".join([path.variable, *(str(step.key) for step in path.steps)])
    if not _LOGGING.fullmatch(name):
        return False
    # Unlike `self.catalog.info`, or `say = print`, a call's result is dropped.
    ends = ("POP_TOP", "STORE_", "RETURN_", "YIELD_")
    end = next((each.opname for each in instructions if each.opname.startswith(ends)), None)
    return end == "POP_TOP"


def _path_from(variable: str, following: Iterator[dis.Instruction]) -> _Path:
    steps = []
    for each in following:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            steps.append(_Step(each.argval, is_attribute=True))
        elif each.opname in _CONSTANTS and steps[1:] and steps[-1] == _GET:
            steps[-1] = _Step(each.argval, is_attribute=False)
            break
        elif each.opname in _CONSTANTS and _is_subscript(next(following, each)):
            steps.append(_Step(each.argval, is_attribute=False))
        else:
            break
        if each.opname == "STORE_ATTR":
            return _Path(variable, tuple(steps), is_written=True)
    return _Path(variable, tuple(steps), is_written=False)


def _is_subscript(instruction: dis.Instruction) -> bool:
    if instruction.opname == "BINARY_OP":  # from Python 3.14
        return instruction.argrepr == "[]"
    return instruction.opname == "BINARY_SUBSCR"


class _Search:
    """Follows a factory's expressions through the owner's methods, properties and other fields."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self.seen: set[FunctionType] = set()
        # Both by the id of the object that has the attribute or item, and its key.
        self._read: dict[tuple[int, object], Input] = {}
        self._written: set[tuple[int, object]] = set()

    def inputs(self) -> tuple[Input, ...]:
        """What the factory sets itself, such as a count of its calls, is no input."""
        return tuple(found for place, found in self._read.items() if place not in self._written)

    def read_function(self, function: Callable[..., Any], name: str) -> None:
        """`function` takes the owner, and stands behind the owner's attribute `name`."""
        if isinstance(function, Opener):
            for argument in function.computed_arguments():
                self.read_function(argument, name)
            return
        if type(function) is functools.partial and not function.args:
            function = function.func
        function = inspect.unwrap(function)
        if type(function) is not FunctionType or function in self.seen:
            return
        self.seen.add(function)
        code, captured = function.__code__, captured_by(function)
        for path in _paths_in(code):
            if code.co_argcount == 0 or path.variable != code.co_varnames[0]:
                self._read_outside(captured.get(path.variable), path)
            elif path.steps:
                self._read.update(self._follow(self._owner, path))
            else:  # the owner is passed on, as in `open_db(self)`
                if "len" in code.co_names:
                    self.read_member(getattr(type(self._owner), "__len__", None), "__len__")
                for helper in captured.values():
                    if type(helper) is FunctionType:
                        self.read_function(helper, name)
        if "super" in code.co_names:
            for member in _members(type(self._owner), name):
                self.read_member(member, name)

    def _read_outside(self, variable: object, path: _Path) -> None:
        """Of other objects only text counts, as in `per_worker(lambda: connect(self.url))`."""
        found = self._follow(variable, path)
        values = [value for _, _, value in found.values()]
        if values and issubclass(type(values[-1]), str | os.PathLike):
            self._read.update(found)

    def _follow(self, holder: Any, path: _Path) -> dict[tuple[int, object], Input]:
        found = {}
        for count, step in enumerate(path.steps, 1):
            if path.is_written and count == len(path.steps):
                self._written.add((id(holder), step.key))
                break
            get = self._getter(holder, step)
            if get is None:
                break
            value = get(step.key)
            found[id(holder), step.key] = (get, step.key, value)
            holder = value
            if "_val" in _attributes_of(holder):  # OmegaConf keeps each value in such a node
                get = _attributes_of(holder).get
                found[id(holder), "_val"] = (get, "_val", get("_val"))
        return found

    def _getter(self, holder: Any, step: _Step) -> Callable[[Any], Any] | None:
        """A quick function that gives the step's value for its key, and runs no user's code."""
        kind = type(holder)
        if not step.is_attribute:
            return _raw_get(holder) if issubclass(kind, dict) else None
        if issubclass(kind, type | ModuleType):
            return None
        attributes = _attributes_of(holder)
        member = next(_members(kind, step.key), None)
        if type(member) is MemberDescriptorType:
            return self._slot_getter(holder)
        if type(member) is functools.cached_property:
            return attributes.get
        if not hasattr(type(member), "__get__"):
            if step.key in attributes:
                return attributes.get
            if member is not None:  # a default in the class
                return lambda name: attributes.get(name, getattr(kind, name, None))
            # A configuration's `__getattr__` looks into the object itself, or a dict that it has.
            for entries in (holder, *attributes.values()) if hasattr(kind, "__getattr__") else ():
                if issubclass(type(entries), dict) and dict.__contains__(entries, step.key):
                    return _raw_get(entries)
            return attributes.get if kind.__dictoffset__ else None
        if holder is self._owner:
            self.read_member(member, step.key)
        return None

    def _slot_getter(self, holder: object) -> Callable[[str], Any] | None:
        if holder is not self._owner:
            return lambda name: getattr(holder, name, None)
        if not type(holder).__weakrefoffset__:  # its own field would keep it alive
            return None
        owner = weakref.ref(holder)
        return lambda name: getattr(owner(), name, None)

    def read_member(self, member: Any, name: str) -> None:
        if issubclass(type(member), Field):
            get, key = _attributes_of(self._owner).get, assignment_key(name)
            self._read[id(self._owner), key] = (get, key, get(key))
            self.read_function(member.factory, name)
        elif type(member) is property and member.fget is not None:
            self.read_function(member.fget, name)
        elif type(member) is FunctionType:
            self.read_function(member, name)


def _raw_get(entries: dict[Any, Any]) -> Callable[[Any], Any]:
    """Not a subclass's own `get`."""
    get: Callable[[Any], Any] = dict.get.__get__(entries)
    return get


def _members(kind: type, name: str) -> Iterator[Any]:
    return (vars(base)[name] for base in kind.__mro__ if name in vars(base))


def _attributes_of(holder: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes
