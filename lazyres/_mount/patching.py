"""Putting a function in another's place, wherever a module or class has taken a reference to it."""

import contextlib
import functools
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lazyres._mount.folder import MARK, locate

Function = Callable[..., Any]
#: For each original, what takes its place.
Patches = dict[Function, Function]

# The import system uses these, and the originals are pickled by their names in them.
_LEFT_ALONE = ("posix", "nt", "_io")


def diverted(original: Function, mounted: Function, keyword: str, position: int = 0) -> Function:
    """`original`, but `mounted(place, *the_rest)` if the path among its arguments is in a mount."""
    # No globals for other paths: a finalizer may remove a file after Python has cleared them.
    fspath, mark, raw_mark = os.fspath, MARK, MARK.encode()

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        path: Any = args[position] if len(args) > position else kwargs.get(keyword)
        if type(path) is not str and hasattr(path, "__fspath__"):
            path = fspath(path)
        found = mark in path if isinstance(path, str) else type(path) is bytes and raw_mark in path
        if not found or (place := locate(path)) is None:
            return original(*args, **kwargs)
        kwargs.pop(keyword, None)
        return mounted(place, *args[:position], *args[position + 1 :], **kwargs)

    vars(call)["__prepare_scriptable__"] = lambda: original  # what TorchScript compiles instead
    return call


class Builtin(staticmethod):  # type: ignore[type-arg]
    """Stands for a function written in C, which a class can hold without making it a method."""

    def __init__(self, function: Function, module: str, name: str) -> None:
        super().__init__(function)
        vars(self).update(__module__=module, __name__=name, __qualname__=name)

    def __get__(self, *_: object) -> Any:
        return self

    def __reduce__(self) -> str:
        return self.__name__


def replace(patches: Patches) -> None:
    """Put each patch wherever its original is: `from os import stat`, and early bindings.

    pathlib and glob keep such functions in classes, differently in each version of Python, and
    datasets in defaults: `def __init__(self, loader=cv2.imread)`.
    """
    by_id = {id(original): patch for original, patch in patches.items()}
    for holder, namespace in _namespaces():
        for name, value in namespace.copy().items():
            kind = type(value)
            function = value.__func__ if kind is staticmethod or kind is classmethod else value
            if id(function) in by_id:
                patch = by_id[id(function)]
                _assign(holder, name, patch if function is value else kind(patch))
            elif type(function) is types.FunctionType and (
                function.__defaults__ or function.__kwdefaults__
            ):
                _replace_defaults(function, by_id)
    for name, functions in vars(os).items():
        if name.startswith("supports_") and isinstance(functions, set):
            functions |= {patch for original, patch in patches.items() if original in functions}


def _assign(holder: Any, name: str, value: object) -> None:
    if not issubclass(type(holder), type):
        object.__getattribute__(holder, "__dict__")[name] = value
        return
    with contextlib.suppress(TypeError):  # a class that is written in C
        type.__setattr__(holder, name, value)


def _replace_defaults(function: types.FunctionType, by_id: dict[int, Function]) -> None:
    if (defaults := function.__defaults__) and not by_id.keys().isdisjoint(map(id, defaults)):
        function.__defaults__ = tuple(by_id.get(id(value), value) for value in defaults)
    if named := function.__kwdefaults__:
        named.update({name: by_id.get(id(value), value) for name, value in named.items()})


def _namespaces() -> Iterator[tuple[Any, Any]]:
    """Of all modules and classes. It runs none of their code: a lazy module would load."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and name not in _LEFT_ALONE:
            yield module, object.__getattribute__(module, "__dict__")
    classes, seen = [object], set()
    while classes:
        if id(kind := classes.pop()) not in seen:
            seen.add(id(kind))
            classes += type.__subclasses__(kind)
            yield kind, type.__getattribute__(kind, "__dict__")


class AfterImport:
    """An entry of `sys.meta_path` that patches a module before its importer looks into it."""

    def __init__(self, patchers: Mapping[str, Callable[[Any], Patches]]) -> None:
        self._patchers = patchers

    def find_spec(self, name: str, *arguments: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._patchers:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (
            finder.find_spec(name, *arguments) for finder in later if hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, found), None)
        if spec is not None and (execute := getattr(spec.loader, "exec_module", None)):
            spec.loader.exec_module = functools.partial(self._execute, execute)
        return spec  # type: ignore[no-any-return]

    def _execute(self, execute: Callable[[Any], None], module: types.ModuleType) -> None:
        execute(module)
        patcher = self._patchers.get(module.__name__)  # one loader may serve many modules
        if patcher and (patches := patcher(module)):
            replace(patches)
