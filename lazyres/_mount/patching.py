"""Putting a function in another's place, wherever a module or class has taken a reference to it."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from lazyres._mount.folder import ROOT_PREFIX, locate
from lazyres._objects.code import is_subclass

Function: TypeAlias = Callable[..., Any]
#: For each original function, the patch that takes its place.
Patches: TypeAlias = dict[Function, Function]
#: Gives the patches for a module that has been imported.
Patcher: TypeAlias = Callable[[ModuleType], Patches]

# The import system uses these modules, and the originals are pickled by their names in them.
_UNPATCHED_MODULES = ("posix", "nt", "_io")

#: The patches that have been applied so far. An original that comes back gets the same one again.
_applied: Patches = {}


def diverted(original: Function, on_mount: Function, keyword: str, position: int = 0) -> Function:
    """A patch that calls `original`, unless the path among its arguments lies in a mount.

    That path is the argument at `position`, or the one named `keyword`. For a mounted path, the
    patch calls `on_mount` with a `MountedPath` first, and then the other arguments.
    """
    # A finalizer may remove a file after Python has cleared this module's globals. So for an
    # ordinary path the patch uses none.
    fspath = os.fspath
    prefix = ROOT_PREFIX
    prefix_bytes = ROOT_PREFIX.encode()

    @functools.wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        path: Any = args[position] if len(args) > position else kwargs.get(keyword)
        if type(path) is not str and hasattr(path, "__fspath__"):
            path = fspath(path)
        if isinstance(path, str):
            may_be_mounted = prefix in path
        else:
            may_be_mounted = type(path) is bytes and prefix_bytes in path
        mounted = locate(path) if may_be_mounted else None
        if mounted is None:
            return original(*args, **kwargs)
        kwargs.pop(keyword, None)
        return on_mount(mounted, *args[:position], *args[position + 1 :], **kwargs)

    # TorchScript cannot compile the patch. It compiles what this returns instead.
    vars(patch)["__prepare_scriptable__"] = lambda: original
    return patch


class BuiltinPatch(staticmethod):  # type: ignore[type-arg]
    """A patch for a function that is written in C.

    A class may hold such a function without making it a method, as pathlib does. A plain Python
    function in its place would be passed `self`.
    """

    def __init__(self, patch: Function, module: str, name: str) -> None:
        super().__init__(patch)
        vars(self).update(__module__=module, __name__=name, __qualname__=name)

    def __get__(self, *_: object) -> Any:
        return self

    def __reduce__(self) -> str:
        return self.__name__


def stand_in_class(original: type, construct: Function, module: str) -> type:
    """A patch for a class in C that cannot be changed. To `isinstance` it is still that class."""

    class StandIn(type):
        def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
            if not bases:
                return super().__new__(cls, name, bases, namespace)
            real_bases = tuple(original if isinstance(base, cls) else base for base in bases)
            return type(name, real_bases, namespace)  # a subclass derives from the original

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    namespace = {"__module__": module, "__doc__": original.__doc__}
    stand_in: type = StandIn(original.__name__, (), namespace)
    return stand_in


def apply_patches(offered: Patches) -> bool:
    """Put each patch wherever its original is. Returns whether any function lacked its patch.

    Modules hold originals after `from os import stat`. pathlib and glob keep them in classes,
    differently in each version of Python. Datasets keep them in default arguments, as in
    `def __init__(self, loader=cv2.imread)`.
    """
    patches = {
        original: _applied.setdefault(original, patch)
        for original, patch in offered.items()
        if _needs_patch(original)
    }
    if not patches:
        return False
    by_id = {id(original): patch for original, patch in patches.items()}
    for holder, namespace in _modules_and_classes():
        for name, value in namespace.copy().items():  # in one step, as other threads may add names
            kind = type(value)
            is_wrapped = kind is staticmethod or kind is classmethod
            function = value.__func__ if is_wrapped else value
            if id(function) in by_id:
                patch = by_id[id(function)]
                _assign(holder, name, kind(patch) if is_wrapped else patch)
            elif type(function) is FunctionType:
                _patch_defaults(function, by_id)

    # `shutil` looks a function up in `os.supports_fd` and its kin, to learn which arguments it has.
    for name, functions in vars(os).items():
        if name.startswith("supports_") and isinstance(functions, set):
            functions |= {patch for original, patch in patches.items() if original in functions}
    return True


def _needs_patch(function: Function) -> bool:
    """A test's mock is left alone. Its end puts the original back, which a later call patches."""
    is_mock = is_subclass(type(function), "unittest.mock", "NonCallableMock")
    return not is_mock and function not in _applied.values()


def _assign(holder: Any, name: str, value: object) -> None:
    """`setattr` on a module or a class, without running any of its code."""
    if issubclass(type(holder), type):
        with contextlib.suppress(TypeError):  # a class that is written in C
            type.__setattr__(holder, name, value)
    else:
        object.__getattribute__(holder, "__dict__")[name] = value


def _patch_defaults(function: FunctionType, by_id: dict[int, Function]) -> None:
    defaults = function.__defaults__
    if defaults and not by_id.keys().isdisjoint(map(id, defaults)):
        function.__defaults__ = tuple(by_id.get(id(value), value) for value in defaults)
    keyword_defaults = function.__kwdefaults__ or {}
    for name, value in keyword_defaults.items():
        keyword_defaults[name] = by_id.get(id(value), value)


def _modules_and_classes() -> Iterator[tuple[object, dict[str, Any]]]:
    """Each module and class with its namespace. `vars` would make a lazy module load."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and name not in _UNPATCHED_MODULES:
            yield module, object.__getattribute__(module, "__dict__")

    pending: list[type] = [object]
    seen = set()
    while pending:
        kind = pending.pop()
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
            yield kind, type.__getattribute__(kind, "__dict__")


class PatchAfterImport:
    """An entry of `sys.meta_path` that patches a module before its importer looks into it."""

    def __init__(self, patchers: Mapping[str, Patcher]) -> None:
        self._patchers = patchers

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self._patchers:
            return None
        spec = self._ask_later_finders(fullname, path, target)
        loader: Any = None if spec is None else spec.loader
        if hasattr(loader, "exec_module"):
            loader.exec_module = functools.partial(self._execute_and_patch, loader.exec_module)
        return spec

    def _ask_later_finders(self, name: str, *arguments: Any) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, *arguments) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None

    def _execute_and_patch(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        patcher = self._patchers.get(module.__name__)  # one loader may serve many modules
        if patcher is not None:
            apply_patches(patcher(module))
