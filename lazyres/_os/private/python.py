"""What lazyres knows of CPython's insides.

What the locks of `threading` and `multiprocessing` show of who holds them.

The globals that `warnings.catch_warnings` replaces.
"""

import ctypes
import dis
import functools
import importlib
import inspect
import io
import random
import re
import struct
import sys
import warnings
from _multiprocessing import SemLock  # type: ignore[import-not-found]
from _thread import LockType, RLock
from types import CodeType, FrameType
from typing import Any

_module: Any = warnings


def warning_state() -> tuple[Any, ...]:
    return _module.filters, _module.showwarning, _module._showwarnmsg_impl


def set_warning_state(*state: Any) -> None:
    _module.filters, _module.showwarning, _module._showwarnmsg_impl = state
    _module._filters_mutated()


def is_taken(value: Any) -> bool:
    """Whether this is a lock, as written in C, that a thread would now have to wait for."""
    if type(value) is SemLock:
        return bool(value._is_zero())
    return type(value) in (LockType, RLock) and repr(value).startswith("<locked")


def held_elsewhere(lock: Any) -> bool:
    """Whether this is a lock or semaphore between processes, of which this one holds no part."""
    return type(lock) is SemLock and lock._count() <= 0


def is_mutex(lock: Any) -> bool:
    return type(lock) in (LockType, RLock) or (type(lock) is SemLock and lock.maxvalue == 1)


def owner(lock: Any) -> int | None:
    """The `get_ident()` of the thread that holds an RLock. No other kind tells."""
    found = re.search(r"owner=(\d+)", repr(lock)) if type(lock) is RLock else None
    return int(found[1]) if found else None


_RANDOM_LAYOUT = "i624I"  # the position, then the words of the Mersenne Twister
_HEAP_TYPE, _BASE_TYPE = 1 << 9, 1 << 10

#: The type of a function under `functools.cache` or `lru_cache`.
CACHED_FUNCTION: Any = type(functools.cache(len))


def global_random() -> random.Random:
    """The generator behind the functions of `random`."""
    generator: random.Random = vars(random)["_inst"]
    return generator


def random_memory() -> "ctypes.Array[ctypes.c_char] | None":
    """A live view of that generator's state, never to be written. None if its layout is unknown."""
    if sys.implementation.name != "cpython" or type(vars(random).get("_inst")) is not random.Random:
        return None
    probe, header = random.Random(1), object.__basicsize__
    view = ctypes.c_char * (random.Random.__mro__[1].__basicsize__ - header)
    *words, position = probe.getstate()[1]
    expected = struct.pack(_RANDOM_LAYOUT, position, *words)
    if not view.from_address(id(probe) + header).raw.startswith(expected):
        return None
    return view.from_address(id(global_random()) + header)


def thread_frames() -> dict[int, FrameType]:
    """The innermost frame of every thread, by `threading.get_ident()`."""
    return sys._current_frames()


def operands(frame: FrameType) -> tuple[list[Any], set[str]]:
    """The objects in the call or `with` that a frame is at, and the attributes that were not found.

    A function written in C has no frame, so this is the only trace of one that blocks. No code is
    run to find them: `self.locks[key].acquire()` gives `self`, the locks and the key, and
    "acquire". A `with` statement always leaves "__enter__" to be found.
    """
    position = frame.f_lasti
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= position]
    if len(steps) < 2:
        return [], set()
    last, needed, missing = steps.pop(), 1, {"__enter__"}
    if steps[-1].opname == "LOAD_SPECIAL":
        del steps[-5:]  # from Python 3.14, these look up a `with`'s methods
    elif "CALL" in last.opname:  # Python 3.11 calls some functions a step early, in PRECALL
        needed, missing = 1 - _pushed(last) + (last.opname == "PRECALL"), set()
    elif last.opname not in ("SETUP_WITH", "BEFORE_WITH"):
        return [], set()
    start = len(steps)
    while needed > 0 and start:  # back to the step that pushed the first operand
        start -= 1
        needed -= _pushed(steps[start])
        if needed == 1 and steps[start].opname == "STORE_FAST_LOAD_FAST":
            break  # its store belongs to the statement before
    variables, value = {**frame.f_globals, **frame.f_locals}, None
    found: list[Any] = []
    for step in steps[start:]:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if (value := inspect.getattr_static(value, step.argval, None)) is None:
                missing.add(step.argval)
        elif re.search("LOAD_(FAST|DEREF|GLOBAL|NAME)", step.opname):
            # From Python 3.13, one step may load two variables.
            *first, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            found += map(variables.get, [] if "STORE" in step.opname else first)
            value = variables.get(name)
        else:
            value = None
        found.append(value)
    return [value for value in found if value is not None], missing


def _pushed(step: dis.Instruction) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=False)


def result_goes_to_with(package: str) -> bool:
    """Whether the call into `package` that is running stands in `with call():`.

    It may get there through functions that only return it, as `Path.open` does. A generator's
    `with` does not count, since it may yield what it has opened.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(package):
        frame = frame.f_back
    while frame and (steps := _steps_after(frame.f_code, frame.f_lasti))[:1] == ["RETURN_VALUE"]:
        frame = frame.f_back
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    return steps[:1] in (["SETUP_WITH"], ["BEFORE_WITH"]) or steps == ["COPY", "LOAD_SPECIAL"]


@functools.lru_cache(256)
def _steps_after(code: CodeType, position: int) -> list[str]:
    names = (step.opname for step in dis.get_instructions(code) if step.offset > position)
    return [name for name in names if name != "EXTENDED_ARG"][:2]


def names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals and the attributes that some code names, also in its lambdas and the like."""
    steps = list(dis.get_instructions(code))
    of_attribute = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
    variables = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in of_attribute}
    for inner in [names_in(const) for const in code.co_consts if isinstance(const, CodeType)]:
        variables, attributes = variables | inner[0], attributes | inner[1]
    return variables, attributes


def can_subclass(kind: type) -> bool:
    """Whether an instance of `kind` can be moved to a subclass, by assigning its `__class__`."""
    return kind.__flags__ & (_HEAP_TYPE | _BASE_TYPE) == _HEAP_TYPE | _BASE_TYPE


def buffer_size(file: "io.BufferedReader[Any]") -> int | None:
    """A reader shows it only in `__sizeof__`. None if that fails on a reader of a known size."""
    probe = io.BufferedReader(io.BytesIO(), 123)
    known, size = (reader.__sizeof__() - type(reader).__basicsize__ for reader in (probe, file))
    return size if known == 123 else None


def native_copy() -> Any:
    """What `shutil.copy2` and `Path.copy` copy a file with. None before Python 3.12."""
    return getattr(importlib.import_module("_winapi"), "CopyFile2", None)
