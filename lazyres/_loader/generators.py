"""Finding the random generators that a dataset holds or names. None of its code is run.

Noticing which part of a `ConcatDataset` a sample reads.

It may have thousands, each with transforms and generators of its own. A sample can change only
those of the parts that it reads, so no others need to be seeded or watched.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lazyres._fields.field import StandIn
from lazyres._fields.pool import OwnerEntries
from lazyres._fields.state import FieldState
from lazyres._objects import code
from lazyres._os.private.data_libraries import global_random_state
from lazyres._os.private.python import global_random
from lazyres._os.private.torch import has_inherited_cuda
from lazyres._runtime.waits import notice_part

_FEW_PARTS = 8


class Parts(list[Any]):
    """Stands in for `ConcatDataset.datasets`. Its pickle and its copies are plain lists."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if not isinstance(index, slice):
            notice_part(part)
        return part

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def has_many_parts(dataset: Any) -> bool:
    if ConcatDataset not in type(dataset).__mro__:
        return False
    parts = vars(dataset).get("datasets")
    return type(parts) in (list, Parts) and len(parts) > _FEW_PARTS


def follow_parts(dataset: ConcatDataset[Any]) -> None:
    if type(dataset.datasets) is not Parts:
        dataset.datasets = Parts(dataset.datasets)


#: The way from the dataset to an object: the way to its holder, and a name or a position.
Path = tuple[Any, ...]

_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_LEAVES = (str, bytes, int, float, type(None), types.ModuleType, np.ndarray, torch.Tensor)
_NOT_THE_DATASETS = {"logging", "multiprocessing", "threading", "asyncio", "botocore", "tempfile"}
# A table of rows is not searched to its end. It is taken to hold no generator if its first rows do
# not: so many of them, or at least a few that have so many objects in all.
_ROWS, _FEW_ROWS, _OBJECTS = 1024, 32, 2048


def find_generators(dataset: Any, skip: Iterable[Any] = ()) -> tuple[list[tuple[Any, Path]], int]:
    """Each generator once, and the number of objects that were looked at. `skip` is not.

    The global ones are left out, since every sample has its own state of those anyway.
    """
    seeded = global_random(), global_random_state(), torch.default_generator
    seen = {id(value): value for value in (*seeded, vars(np.random)["get_bit_generator"]())}
    seen |= {id(value): value for value in skip}
    return _search((), dataset, seen), len(seen)


def _search(path: Path, value: Any, seen: dict[int, Any]) -> list[tuple[Any, Path]]:
    found, queue = [], collections.deque([(path, value)])
    while queue:
        path, value = queue.popleft()
        kind: Any = type(value)
        if id(value) in seen or is_leaf(kind):
            continue
        seen[id(value)] = value
        if issubclass(kind, _GENERATORS):
            if not _is_out_of_reach(value):
                found.append((value, path))
            continue
        queue += (((path, name), member) for name, member in members(value))
        rows = (((path, key), item) for key, item in items(value))
        if len(first := list(itertools.islice(rows, _FEW_ROWS))) < _FEW_ROWS:
            queue += first
        else:
            found += _search_table(itertools.chain(first, rows), seen)
    return found


def _is_out_of_reach(generator: Any) -> bool:
    """A forked worker cannot draw from a GPU's generator, and seeding it would raise."""
    is_on_gpu = isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    return is_on_gpu and has_inherited_cuda()


def _search_table(rows: Iterable[tuple[Path, Any]], seen: dict[int, Any]) -> list[Any]:
    found, before = [], len(seen)
    for count, (path, row) in enumerate(rows, 1):
        seen[id(path)] = path  # so that a row counts as looked at, also if it is a mere number
        if not is_leaf(type(row)):  # type: ignore[arg-type]
            found += _search(path, row, seen)
        is_enough = count >= _ROWS or (count >= _FEW_ROWS and len(seen) - before > _OBJECTS)
        if is_enough and not found and not code.is_dataset(type(row)):
            break
    return found


@functools.cache
def is_leaf(kind: type) -> bool:
    is_other = str(kind.__module__).partition(".")[0] in _NOT_THE_DATASETS
    return is_other or issubclass(kind, (*_LEAVES, random.SystemRandom))


def items(value: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        pairs = enumerate(dict.items(value))
        return ((key if type(key) is str else i, item) for i, (key, item) in pairs)
    base = next((base for base in CONTAINERS if issubclass(type(value), base)), None)
    return enumerate(base.__iter__(value)) if base else ()


def members(value: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(value)
    if kind is FieldState:  # with per="thread", each thread's value has the same path
        yield from (("", e.current.value) for _, e in value.all_entries() if e.current)
    elif kind is OwnerEntries:
        for key, alike in list(value.entries.items()):
            yield from ((repr(key), entry.held.value) for entry in alike if entry.held)
    elif issubclass(kind, StandIn):
        yield from vars(value._lazyres_inner).copy().items()
    elif issubclass(kind, np.random.Generator):
        yield "", value.bit_generator
    elif kind is types.FunctionType:
        if not code.is_library(value.__module__):
            # Without the module's name, which is another in a spawned worker.
            yield from ((name.rpartition(".")[2], held) for name, held in code.variables(value))
        yield "__wrapped__", vars(value).get("__wrapped__")
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (("", value.__self__), ("()", getattr(value, "__func__", None)))
    elif issubclass(kind, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif issubclass(kind, type):
        yield from ((name, vars(base).get(name)) for base, name in _class_attributes(value))
        yield from ((function.__name__, function) for function in code.methods(value))
    elif code.is_dataset(kind) or kind.__module__.partition(".")[0] != "lazyres":
        with contextlib.suppress(AttributeError):
            yield from object.__getattribute__(value, "__dict__").copy().items()
        for name, slot in slots(kind):
            with contextlib.suppress(AttributeError):
                yield name, slot.__get__(value)
        yield "__class__", kind


@functools.cache
def _class_attributes(kind: type) -> list[tuple[type, str]]:
    return [
        (base, name)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if not name.startswith("__") and not hasattr(type(member), "__get__")
    ]


@functools.cache
def slots(kind: type) -> list[tuple[str, Any]]:
    declared = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [pair for pair in itertools.chain(*declared) if inspect.ismemberdescriptor(pair[1])]
