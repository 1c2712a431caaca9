"""Putting lambdas and local functions into any pickle, also one that the stock loader makes.

cloudpickle makes a pickle of its own for them, inside the outer one. Whatever a lambda has captured
would be copied into it: `lambda: connect(self.url)` would bring a second dataset. So such objects
are left out of the inner pickle, and travel beside it in the outer one.

What a spawned worker can import, and what importing the main script would do.

Sending classes and functions that a spawned worker cannot import: a notebook's, a function's.

Everything else is pickled as the stock loader would, shared tensors and locks included.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import functools
import inspect
import io
import operator
import os
import pickle
import sys
import tokenize
import traceback
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

import cloudpickle

from lazyres._objects.bases import DatasetCarrier
from lazyres._objects.walk import Node, is_opaque, referents, walk
from lazyres._os.private.multiprocessing import extra_reducers, is_pickling_for_worker
from lazyres._os.private.python import thread_frames
from lazyres._stored import stored

if TYPE_CHECKING:
    import torch

# In the parent: the local classes that went out, by id. In a worker: its copies, with those ids.
_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received: dict[type, int] = {}


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar[Any] = ChainMap(extra_reducers(), cloudpickle.Pickler.dispatch_table)

    def __init__(self, file: io.BytesIO, prefer_main: bool) -> None:
        super().__init__(file)
        self.prefer_main = prefer_main
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")  # `check` uses this class, and must not import it
        if torch is not None and type(value) is torch.Generator:
            # Its own pickle has a temporary tensor, whose shared memory is gone before it is sent.
            return _generator, (value.device, value.get_state().numpy())
        if self.prefer_main and _is_in_main(value):
            # The worker imports the script again, but not what is under its `__main__` guard.
            if value.__qualname__.partition(".")[0] in defined_by_script():
                return NotImplemented
            try:
                by_value = _dumps(value, prefer_main=False)
            except Exception:
                return NotImplemented
            return _from_main, (value.__qualname__, by_value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes.append(value)
        return reduced


def _generator(device: torch.device, state: Any) -> torch.Generator:
    import torch

    generator = torch.Generator(device)
    generator.set_state(torch.tensor(state, device="cpu"))
    return generator


def _is_in_main(value: Any) -> bool:
    return (
        issubclass(type(value), type | types.FunctionType)
        and value.__module__ == "__main__"
        and _find_in_main(value.__qualname__) is value
    )


@functools.cache
def defined_by_script() -> set[str]:
    try:
        body = ast.parse(inspect.getsource(sys.modules["__main__"])).body
    except (OSError, SyntaxError, TypeError):
        return set()
    return {node.name for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def _find_in_main(name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _from_main(name: str, by_value: bytes) -> Any:
    return _find_in_main(name) or _loads(by_value)


def _dumps(value: Any, prefer_main: bool) -> bytes:
    file = io.BytesIO()
    pickler = WorkerPickler(file, prefer_main)
    pickler.dump(value)
    classes = {id(kind): kind for kind in pickler.classes}
    _sent.update(classes)
    pickler.dump(classes)  # the same memo, so these are references to the classes above
    return file.getvalue()


def _loads(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    # Samples and errors of these classes must find their way back.
    for token, kind in unpickler.load().items():
        if "<locals>" in kind.__qualname__ or kind.__module__ != "__main__":
            _received[kind] = token
        elif "." not in kind.__qualname__:
            vars(sys.modules["__main__"]).setdefault(kind.__qualname__, kind)
            if _find_in_main(kind.__qualname__) is not kind:
                _received[kind] = token
    return value


class Reduced(DatasetCarrier):
    """Unpickles as `function(*arguments())`."""

    def __init__(self, function: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]]):
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments()


def pickled_by_value(dataset: Any, collate: Any, init: Any) -> list[Any]:
    """Objects that unpickle as these three. One pickle holds all, since they may share things."""
    has_script = hasattr(sys.modules["__main__"], "__file__")
    contents = dataset, collate, init
    together = Reduced(_loads, lambda: (_dumps(contents, prefer_main=has_script),))
    return [Reduced(operator.getitem, functools.partial(tuple, (together, i))) for i in range(3)]


def reduce_class(kind: type) -> Any:
    """In a worker: a reference to the parent's original, if this class is a copy of one."""
    return (_sent_class, (_received[kind],)) if kind in _received else NotImplemented


def _sent_class(token: int) -> type:
    return _sent[token]


@dataclasses.dataclass(frozen=True)
class Script:
    """The `__main__` module, as a spawned worker will find it."""

    #: False in a notebook, a REPL or `python -c`.
    is_imported: bool = False
    #: Whether importing it stops short of the call to `check`.
    is_guarded: bool = False
    #: Classes and functions that exist only under the guard.
    hidden: frozenset[str] = frozenset()

    @classmethod
    def of_caller(cls) -> Script:
        main = vars(sys.modules["__main__"])
        file, name = main.get("__file__"), getattr(main.get("__spec__"), "name", "")
        # multiprocessing does not import a package's __main__.py.
        if not file or not os.path.isfile(file) or name.rpartition(".")[2] == "__main__":
            return cls()
        try:
            with tokenize.open(file) as source:
                tree = ast.parse(source.read())
        except (OSError, SyntaxError, ValueError):  # compiled, or edited since it started
            return cls(is_imported=True)
        guards = [node for node in ast.walk(tree) if isinstance(node, ast.If) and _is_guard(node)]
        lines = {n for g in guards for n in range(g.lineno, (g.body[-1].end_lineno or 0) + 1)}
        running = [
            line
            for top in (inspect.currentframe(), *thread_frames().values())
            for frame, line in traceback.walk_stack(top)
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__file__") == file
        ]
        # With no line running, as in a rank of mp.spawn, the import has ended without this call.
        defined = list(_definitions(tree))
        outside = {name for name, line in defined if line not in lines}
        return cls(True, lines.issuperset(running), frozenset(dict(defined).keys() - outside))

    @property
    def would_run_again(self) -> bool:
        return self.is_imported and not self.is_guarded

    def obstacle(self, thing: Any) -> str | None:
        """Why a worker could not import this class or function, though pickle finds it here."""
        module, name = str(thing.__module__), thing.__qualname__
        if module in ("__main__", "__mp_main__"):
            if not self.is_imported:
                return "is defined in a notebook, or in another __main__ that workers do not import"
            if name.partition(".")[0] in self.hidden:
                return 'is defined under `if __name__ == "__main__":`, which workers skip'
        elif module in sys.modules and not can_find(module.partition(".")[0]):
            return f"is from the module {module}, which cannot be found through sys.path"
        return None


def _is_guard(node: ast.If) -> bool:
    test = ast.unparse(node.test)
    return "__name__ == '__main__'" in test or "'__main__' == __name__" in test


def _definitions(node: ast.AST) -> Iterator[tuple[str, int]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield child.name, child.lineno
        else:
            yield from _definitions(child)


@functools.cache
def can_find(package: str) -> bool:
    # importlib.util.find_spec would answer from sys.modules.
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if finder.find_spec(package, None):
                return True
    return False


_OBJECTS = 20_000
# The rows of a longer container are much alike, so the first few stand for all.
_WIDTH = 256
_ROWS = 16

_is_inside = ContextVar("lazyres_by_value", default=False)


class ByValue:
    """Unpickles as `value`. The objects for which `is_outside` holds go by the outer pickle."""

    def __init__(self, value: object, is_outside: Callable[[Any], bool]) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, is_outside)
        pickler.dump(value)
        self._arguments = file.getvalue(), pickler.outside

    def __reduce__(self) -> tuple[Any, ...]:
        return load_by_value, self._arguments


def with_lambdas(state: object, owner: object) -> object:
    """What to pickle for a worker in the place of `owner`'s state, which may hold lambdas.

    Only the objects that lead to a lambda go into the inner pickle. So a list of rows or a random
    generator that two datasets share is still one object in the worker.
    """
    if _is_inside.get():
        return state
    seen, leading = _ways_to_lambdas(state, owner)
    if not leading:
        return state

    def is_outside(value: Any) -> bool:
        if issubclass(type(value), type):  # `lazyres.DataLoader` must see each class that it sends
            return bool(value.__module__ != "builtins")
        is_tensor_data = type(value).__name__ == "UntypedStorage"  # which `check` must not share
        return is_tensor_data or (id(value) in seen and id(value) not in leading)

    token = _is_inside.set(True)
    try:
        return ByValue(state, is_outside)
    finally:
        _is_inside.reset(token)


def _ways_to_lambdas(state: object, owner: object) -> tuple[dict[int, object], set[int]]:
    """The objects near the top of `state` by id, and the ids of those that lead to a lambda."""
    holders = collections.defaultdict(list)
    found = []

    def expand(node: Node) -> Iterator[Node]:
        if type(node.value) is types.FunctionType:
            if _can_import(node.value):
                return
            found.append(id(node.value))
        for child in referents(node.value, _WIDTH, _ROWS):
            if not (issubclass(type(child), type) or is_opaque(type(child))):
                holders[id(child)].append(id(node.value))
                yield Node(child)

    seen = {id(owner): owner}
    for _ in walk(Node(state), expand, max_objects=_OBJECTS, visited=seen):
        pass
    leading: set[int] = set()
    while found:
        if (each := found.pop()) not in leading:
            leading.add(each)
            found += holders[each]
    return seen, leading


def _can_import(function: types.FunctionType) -> bool:
    name = function.__qualname__
    is_guarded = function.__module__ == "__main__" and name.split(".")[0] not in defined_by_script()
    return "<" not in name and not is_guarded


class _Pickler(WorkerPickler):
    def __init__(self, file: io.BytesIO, is_outside: Callable[[Any], bool]) -> None:
        if not (for_worker := is_pickling_for_worker()):  # no tensor may go by shared memory
            object.__setattr__(self, "dispatch_table", cloudpickle.Pickler.dispatch_table)
        # A worker uses the script's own classes, since a sample of a copy could not come back.
        super().__init__(file, prefer_main=for_worker)
        self._is_outside = is_outside
        self.outside: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if not self._is_outside(value):
            return None
        self.outside.append(value)
        return len(self.outside) - 1


class _Unpickler(pickle.Unpickler):
    outside: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.outside[number]


@stored
def load_by_value(data: bytes, outside: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.outside = outside
    return unpickler.load()
