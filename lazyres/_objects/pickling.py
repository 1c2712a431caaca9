"""Sending classes and functions that a spawned worker cannot import, such as a notebook's.

`Script` knows what such a worker will find in `__main__`, and `ByValuePickler` sends the rest as
code. `lazyres.DataLoader` uses it for a whole dataset, through `WorkerPickle`. `ByValue` uses
it for one part of a pickle that somebody else makes, such as the stock loader.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import functools
import inspect
import io
import os
import pickle
import sys
import tokenize
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from lazyres._objects.walk import Node, is_opaque, referents, walk
from lazyres._os.private.multiprocessing import extra_reducers, is_pickling_for_worker
from lazyres._os.private.python import thread_frames
from lazyres._stored import stored

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

#: A class or a function.
Definition = type | types.FunctionType

#: The second is the name under which a spawned worker imports the script.
MAIN_MODULES = ("__main__", "__mp_main__")
#: The rows of a longer container are much alike, so only its first few are searched for lambdas.
LONGEST_SEARCHED = 256
_ROWS_SEARCHED = 16
# The search for lambdas delays the start of each worker.
_OBJECTS_SEARCHED = 20_000

# In the parent: the classes that were sent by value, by id. In a worker: its copies, with the ids.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[type, int] = {}
_is_inside_by_value = ContextVar("lazyres_by_value", default=False)


def is_definition(value: object) -> bool:
    return issubclass(type(value), Definition)


def outermost_name(definition: Definition) -> str:
    """Return the global through which pickle finds a definition: "A" for the class `A.B`."""
    return definition.__qualname__.partition(".")[0]


@dataclasses.dataclass(frozen=True)
class Script:
    """The `__main__` module, as a spawned worker will find it."""

    #: False in a notebook, a REPL or `python -c`.
    is_imported: bool = False
    #: Whether an import stops at `if __name__ == "__main__":` before the lines that are running.
    is_guarded: bool = False
    #: The classes and functions that an import is certain to define.
    top_level: frozenset[str] = frozenset()
    #: The classes and functions that exist only under the guard.
    hidden: frozenset[str] = frozenset()
    # A cache of `_is_on_path`. It ends with this object, since `sys.path` may change later.
    _on_path: dict[str, bool] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_caller(cls) -> Script:
        file = _imported_script()
        if file is None:
            return cls()
        try:
            with tokenize.open(file) as source:
                tree = ast.parse(source.read())
        except (OSError, SyntaxError, ValueError):  # it is compiled, or was edited since it started
            return cls(is_imported=True)
        guarded = _guarded_lines(tree)
        definitions = list(_definitions_in(tree))
        unguarded = {node.name for node in definitions if node.lineno not in guarded}
        return cls(
            is_imported=True,
            # With no line running, as in a rank of mp.spawn, the import has ended before this call.
            is_guarded=guarded.issuperset(_running_lines(file)),
            top_level=frozenset(node.name for node in definitions if node in tree.body),
            hidden=frozenset(node.name for node in definitions) - unguarded,
        )

    @property
    def would_run_again(self) -> bool:
        """Whether a worker's import of the script would rerun the lines that are running now."""
        return self.is_imported and not self.is_guarded

    def obstacle(self, definition: Definition) -> str | None:
        """Say why a worker could not import a definition that pickle finds in this process."""
        module = str(definition.__module__)
        if module in MAIN_MODULES:
            if not self.is_imported:
                return "is defined in a notebook, or in another __main__ that workers do not import"
            if outermost_name(definition) in self.hidden:
                return 'is defined under `if __name__ == "__main__":`, which workers skip'
        elif module in sys.modules:
            package = module.partition(".")[0]
            if package not in self._on_path:
                self._on_path[package] = _is_on_path(package)
            if not self._on_path[package]:
                return f"is from the module {module}, which cannot be found through sys.path"
        return None

    def must_send(self, definition: Definition) -> bool:
        """Whether a definition reaches a worker only by value."""
        if "<" in definition.__qualname__:  # a lambda, or local to a function
            return True
        return definition.__module__ == "__main__" and self.obstacle(definition) is not None


def _imported_script() -> str | None:
    """Return the file that multiprocessing imports as a worker's `__main__`, if there is one."""
    main = vars(sys.modules["__main__"])
    name = getattr(main.get("__spec__"), "name", "")
    if name.rpartition(".")[2] == "__main__":  # it does not import a package's __main__.py
        return None
    file: str | None = main.get("__file__")
    return file if file and os.path.isfile(file) else None


def _guarded_lines(tree: ast.Module) -> set[int]:
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.If):
            test = ast.unparse(node.test)
            if "__name__ == '__main__'" in test or "'__main__' == __name__" in test:
                last_line = node.body[-1].end_lineno or 0
                lines.update(range(node.lineno, last_line + 1))
    return lines


def _definitions_in(node: ast.AST) -> Iterator[ast.ClassDef | ast.FunctionDef]:
    """Yield the statements that define a global class or function, also under `if` or `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _definitions_in(child)


def _running_lines(file: str) -> Iterator[int]:
    """Yield the lines of a module's top level that any thread is executing."""
    for innermost in (inspect.currentframe(), *thread_frames().values()):
        for frame, line in traceback.walk_stack(innermost):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__file__") == file:
                yield line


def _is_on_path(package: str) -> bool:
    # importlib.util.find_spec would answer from sys.modules.
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if finder.find_spec(package, None):
                return True
    return False


@functools.cache
def _top_level_names() -> frozenset[str]:
    return Script.of_caller().top_level


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles lambdas, local definitions and those of `__main__` as code.

    Args:
        for_worker: Whether tensors and connections are handed over, as multiprocessing does it.
        prefer_main: Whether the receiver uses the definitions in its own `__main__`, where it has
            them. Their globals, which may be huge, are then not sent.
    """

    def __init__(self, file: IO[bytes], *, for_worker: bool, prefer_main: bool = False) -> None:
        if for_worker:  # the base class reads the table in its `__init__`
            tables = extra_reducers(), cloudpickle.Pickler.dispatch_table
            self.dispatch_table = collections.ChainMap(*tables)
        super().__init__(file)
        self._prefer_main = prefer_main
        #: The classes that went by value, by id.
        self.classes: dict[int, type] = {}

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Generator:
            # Its own pickle has a temporary tensor, whose shared memory is gone before it is sent.
            return _make_generator, (value.device, value.get_state().numpy())
        if self._prefer_main and _is_in_main(value):
            return _reduce_from_main(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[id(value)] = value
        return reduced


def _make_generator(device: torch.device, state: NDArray[np.uint8]) -> torch.Generator:
    import torch

    generator = torch.Generator(device)
    generator.set_state(torch.tensor(state, device="cpu"))
    return generator


def _is_in_main(value: Any) -> bool:
    if not is_definition(value) or value.__module__ != "__main__":
        return False
    return _find_in_main(value.__qualname__) is value


def _find_in_main(qualified_name: str) -> object:
    found: object = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


def _reduce_from_main(definition: Definition) -> Any:
    """Send a definition by name, and also by value unless the worker is certain to have it."""
    if outermost_name(definition) in _top_level_names():
        return NotImplemented
    file = io.BytesIO()
    try:
        _dump(definition, ByValuePickler(file, for_worker=True))
    except Exception:  # the worker's import may still define it
        return NotImplemented
    return _load_from_main, (definition.__qualname__, file.getvalue())


def _load_from_main(qualified_name: str, by_value: bytes) -> object:
    found = _find_in_main(qualified_name)
    return _load(pickle.Unpickler(io.BytesIO(by_value))) if found is None else found


class Reduced:
    """Unpickles as `function(*arguments())`. `arguments` is called as this is pickled."""

    def __init__(self, function: Callable[..., object], arguments: Callable[[], tuple[Any, ...]]):
        self.function = function
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments()


class WorkerPickle(NamedTuple):
    """A value for a spawned worker, with the definitions that the worker cannot import."""

    data: bytes
    #: The objects that `data` only refers to. They must reach the worker in another way.
    left_out: list[object]

    @classmethod
    def of(cls, value: object, is_left_out: Callable[[Any], bool]) -> WorkerPickle:
        file = io.BytesIO()
        pickler = _PartialPickler(file, is_left_out)
        _dump(value, pickler)
        return cls(file.getvalue(), pickler.left_out)

    def load(self) -> Any:
        return _load(_PartialUnpickler(self))


class _PartialPickler(ByValuePickler):
    """Does without `persistent_id`, which would be called for every string and number too."""

    def __init__(self, file: IO[bytes], is_left_out: Callable[[Any], bool]) -> None:
        has_script = hasattr(sys.modules["__main__"], "__file__")
        super().__init__(file, for_worker=True, prefer_main=has_script)
        self._is_left_out = is_left_out
        self.left_out: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if not self._is_left_out(value):
            return super().reducer_override(value)
        self.left_out.append(value)
        return _left_out_object, (len(self.left_out) - 1,)


def _left_out_object(index: int) -> object:
    raise NotImplementedError("only a name, which `_PartialUnpickler` looks for")


class _PartialUnpickler(pickle.Unpickler):
    def __init__(self, pickled: WorkerPickle) -> None:
        super().__init__(io.BytesIO(pickled.data))
        self._left_out = pickled.left_out

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._left_out.__getitem__ if found is _left_out_object else found


def _dump(value: object, pickler: ByValuePickler) -> None:
    """Pickle a value for a worker, followed by the ids of the classes that went by value."""
    pickler.dump(value)
    _sent_classes.update(pickler.classes)
    pickler.dump(dict(pickler.classes))  # the memo is kept, so this only refers to them


def _load(unpickler: pickle.Unpickler) -> object:
    """Load what `_dump` wrote. Samples and errors of its classes can then go back to the parent."""
    value = unpickler.load()
    for parent_id, kind in unpickler.load().items():
        name = kind.__qualname__
        if "<locals>" in name or kind.__module__ != "__main__":
            _received_classes[kind] = parent_id
        elif "." not in name:
            # A class of `__main__` can go back by name, unless the script has another of that name.
            in_main = vars(sys.modules["__main__"]).setdefault(name, kind)
            if in_main is not kind:
                _received_classes[kind] = parent_id
    return value


def reduce_class(kind: type) -> Any:
    """In a worker, reduce the copy of a class to the parent's original. For `reducer_override`."""
    if kind in _received_classes:
        return _sent_class, (_received_classes[kind],)
    return NotImplemented


def _sent_class(class_id: int) -> type:
    return _sent_classes[class_id]


class ByValue:
    """Unpickles as `value`, also from an ordinary pickle, by means of an inner pickle of its own.

    All that a lambda has captured would be copied into the inner pickle, so that
    `lambda: connect(self.url)` would bring a second dataset. The objects for which `is_outside`
    holds therefore travel beside it, in the outer pickle.
    """

    def __init__(self, value: object, is_outside: Callable[[Any], bool]) -> None:
        file = io.BytesIO()
        pickler = _InnerPickler(file, is_outside)
        pickler.dump(value)
        self._arguments = file.getvalue(), pickler.outside

    def __reduce__(self) -> tuple[Any, ...]:
        return load_by_value, self._arguments


class _InnerPickler(ByValuePickler):
    def __init__(self, file: IO[bytes], is_outside: Callable[[Any], bool]) -> None:
        for_worker = is_pickling_for_worker()
        # A worker uses the script's own classes, since a sample of a copy could not come back.
        super().__init__(file, for_worker=for_worker, prefer_main=for_worker)
        self._is_outside = is_outside
        self.outside: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if not self._is_outside(value):
            return None
        self.outside.append(value)
        return len(self.outside) - 1


class LookupUnpickler(pickle.Unpickler):
    """Gets each object that was left out of a pickle from `look_up(persistent_id)`."""

    def __init__(self, data: bytes, look_up: Callable[[Any], object]) -> None:
        super().__init__(io.BytesIO(data))
        self._look_up = look_up

    def persistent_load(self, persistent_id: Any) -> object:
        return self._look_up(persistent_id)


@stored
def load_by_value(data: bytes, outside: list[object]) -> Any:
    return LookupUnpickler(data, outside.__getitem__).load()


def with_lambdas(state: object, owner: object) -> object:
    """Return what to pickle for a worker in the place of `owner`'s state, which may hold lambdas.

    Only the objects that lead to a lambda go into the inner pickle. So a list of rows or a random
    generator that two datasets share is still one object in the worker.
    """
    if _is_inside_by_value.get():
        return state
    search = _LambdaSearch(state, owner)
    if not search.leads_to_lambda:
        return state
    token = _is_inside_by_value.set(True)
    try:
        return ByValue(state, search.is_outside)
    finally:
        _is_inside_by_value.reset(token)


class _LambdaSearch:
    """Finds the objects near the top of `state` that lead to a function which must go by value."""

    def __init__(self, state: object, owner: object) -> None:
        self._seen = {id(owner): owner}
        # All of these hold ids.
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        self.leads_to_lambda: set[int] = set()
        nodes = walk(Node(state), self._expand, max_objects=_OBJECTS_SEARCHED, visited=self._seen)
        pending = [id(node.value) for node in nodes if _is_lambda(node.value)]
        while pending:
            object_id = pending.pop()
            if object_id not in self.leads_to_lambda:
                self.leads_to_lambda.add(object_id)
                pending += self._holders[object_id]

    def is_outside(self, value: Any) -> bool:
        if issubclass(type(value), type):  # `lazyres.DataLoader` must see each class that it sends
            return bool(value.__module__ != "builtins")
        # `check`'s own pickler must meet each storage, to keep it out of shared memory.
        if type(value).__name__ == "UntypedStorage":
            return True
        return id(value) in self._seen and id(value) not in self.leads_to_lambda

    def _expand(self, node: Node) -> Iterator[Node]:
        if type(node.value) is types.FunctionType and not _is_lambda(node.value):
            return  # it goes by name, without what it holds
        for child in referents(node.value, LONGEST_SEARCHED, _ROWS_SEARCHED):
            if not issubclass(type(child), type) and not is_opaque(type(child)):
                self._holders[id(child)].append(id(node.value))
                yield Node(child)


def _is_lambda(value: object) -> bool:
    """True also of any other function that a worker may be unable to import."""
    if type(value) is not types.FunctionType:
        return False
    if "<" in value.__qualname__:
        return True
    return value.__module__ == "__main__" and outermost_name(value) not in _top_level_names()
