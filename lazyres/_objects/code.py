"""The code of a class: whose it is, which methods a worker may run, and what they name."""

import contextlib
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from lazyres._objects.bases import FieldBase
from lazyres._objects.bytecode import inner_functions, names_in
from lazyres._os.private.python import CACHED_FUNCTION

T = TypeVar("T")

#: The methods through which a worker enters a dataset, a transform or a sampler.
ENTRY_METHODS = (
    "__getitem__",
    "__getitems__",
    "__iter__",
    "__next__",
    "__len__",
    "__call__",
    "forward",
)
#: A worker does not run these, so what only they name is of no concern to it.
PARENT_ONLY = {"__init__", "__post_init__", "__new__", "__del__"}

_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,  # lazyres, also in an editable install
    "<frozen ",
)
# A function's `__wrapped__` may lead back to itself.
_MAX_DECORATORS = 8


def cached_per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class for as long as that class lives.

    `functools.cache` would keep alive the subclass that `adopt` makes for each object.
    """
    results: dict[int, T] = {}

    @functools.wraps(function)
    def cached(kind: type) -> T:
        try:
            return results[id(kind)]
        except KeyError:
            pass
        result = function(kind)
        results[id(kind)] = result
        weakref.finalize(kind, results.pop, id(kind), None).atexit = False
        return result

    return cached


def package_of(namespace: dict[str, Any]) -> str:
    """Return the top-level package of the module that has these globals."""
    return str(namespace.get("__name__")).partition(".")[0]


def package_of_class(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def packages_of(kind: type) -> list[str]:
    """Return the top-level package of the class, and then that of each of its bases."""
    return [package_of_class(base) for base in kind.__mro__]


def is_subclass(kind: type, module: str, name: str) -> bool:
    """Test for a library's class without importing it: until then, it has no subclasses."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_dataset(kind: type) -> bool:
    """Whether the class derives from torch's `Dataset`."""
    # `issubclass` would run the code of a DataPipe's metaclass.
    return getattr(sys.modules.get("torch.utils.data"), "Dataset", None) in kind.__mro__


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_PREFIXES) or "-packages" + os.sep in file


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed or built in, and so not the user's to edit."""
    if not module:
        return True
    if module in ("__main__", "__mp_main__"):
        return False
    # A lazy module's `__getattr__` could import it.
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if file:
        return is_library_file(file)
    return module in sys.builtin_module_names


def is_lazyres_function(function: FunctionType) -> bool:
    """True also of a wrapper that has taken on the name and module of the user's method."""
    return package_of(function.__globals__) == "lazyres"


def own_bases(kind: type) -> list[type]:
    """Return the classes in the MRO that are the user's, or datasets from an installed package."""
    return [base for base in kind.__mro__ if _is_own_class(base)]


def _is_own_class(kind: type) -> bool:
    if not is_library(str(kind.__module__)):
        return True
    return is_dataset(kind) and package_of_class(kind) not in ("torch", "lazyres")


def methods(kind: type, *, installed: bool = False) -> list[FunctionType]:
    """Return the functions of `own_bases(kind)` that a worker may run.

    Those behind properties, fields and decorators are among them. With `installed`, so are those
    of other installed classes: a dataset need not derive from torch's.
    """
    if installed:
        bases = [base for base in kind.__mro__ if package_of_class(base) not in ("torch", "typing")]
    else:
        bases = own_bases(kind)
    found: list[FunctionType] = []
    for base in bases:
        for name, member in vars(base).items():
            if name not in PARENT_ONLY:
                found += functions_in(member)
    return [function for function in found if not is_lazyres_function(function)]


def methods_reached(kind: type, entries: Iterable[str]) -> list[FunctionType]:
    """Return the methods with these names, and all of the same class that they name in turn."""
    found = []
    names = list(entries)
    for name in names:  # the list grows
        for base in kind.__mro__:
            for function in functions_in(vars(base).get(name)):
                found.append(function)
                names += names_in(function.__code__).attributes - {*names, *PARENT_ONLY}
    return found


def attributes_named(kind: type, entries: Iterable[str]) -> set[str]:
    """Return the attributes that the `methods_reached` from these entries name."""
    functions = methods_reached(kind, entries)
    return {name for function in functions for name in names_in(function.__code__).attributes}


def functions_in(member: Any) -> Iterator[FunctionType]:
    """Yield the plain functions behind a method, a property or a field, decorators included."""
    for _ in range(_MAX_DECORATORS + 1):
        if member is None:
            return
        if type(member) is FunctionType:
            yield member
        member = _wrapped_by(member)


def _wrapped_by(member: Any) -> object:
    kind = type(member)
    if issubclass(kind, FieldBase):
        return member.factory
    if kind is property:
        return member.fget
    if kind in (staticmethod, classmethod, MethodType):
        return member.__func__
    if kind in (functools.cached_property, functools.partial):
        return member.func
    if kind in (FunctionType, CACHED_FUNCTION):
        return vars(member).get("__wrapped__")
    return None


def variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals, closure variables and defaults of a function, each with a dotted name."""
    module = function.__globals__.get("__name__")
    names = names_in(function.__code__)
    for name in sorted(names.globals & function.__globals__.keys()):
        value = function.__globals__[name]
        if type(value) is ModuleType and not is_library(value.__name__):  # as in `config.db`
            for attribute in sorted(names.attributes & vars(value).keys()):
                yield f"{value.__name__}.{attribute}", vars(value)[attribute]
        else:
            yield f"{module}.{name}", value
    for name, value in closure_and_defaults(function).items():
        yield f"{module}.{function.__qualname__}.{name}", value


def closure_and_defaults(function: FunctionType) -> dict[str, Any]:
    """Return the values that a function carries with it, by name."""
    code = function.__code__
    found = _closure(function)
    # Defaults belong to the last parameters.
    parameters = code.co_varnames[: code.co_argcount]
    found.update(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    found.update(function.__kwdefaults__ or {})
    return found


def captured_by(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function may name in any way, and its closure's variables."""
    module = function.__globals__
    named = {name: module[name] for name in _co_names(function.__code__) if name in module}
    return named | _closure(function)


def _co_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in inner_functions(code):
        yield from _co_names(inner)


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            found[name] = cell.cell_contents
    return found
