"""Sending classes and functions that a spawned worker cannot import: a notebook's, a function's.

Everything else is pickled as the stock loader would, shared tensors and locks included.
"""

from __future__ import annotations

import ast
import functools
import inspect
import io
import operator
import pickle
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import cloudpickle

from lazyres.system.private.multiprocessing import extra_reducers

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


class Reduced:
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
