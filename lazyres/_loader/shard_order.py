"""An order of a list's items that every process arrives at, however it has shuffled the list."""

import collections
import hashlib
import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_CONTAINERS: tuple[type[Any], ...] = (
    *(list, tuple, dict, set, frozenset, collections.deque, collections.UserList),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_ATOMS = {str, int, float, complex, bool, type(None)}


def in_memory(iterable: Any) -> Sequence[Any] | None:
    """The items by position, if they are all in memory. None for what is read as it goes."""
    if isinstance(iterable, _CONTAINERS):
        return list(iterable)
    if _is_instance(iterable, "pandas", "Series") or _is_instance(iterable, "pandas", "Index"):
        return list(iterable)
    if type(iterable) is np.ndarray or _is_instance(iterable, "torch", "Tensor"):
        rows: Sequence[Any] = iterable
        return rows
    return None


def sort_keys(items: Sequence[Any]) -> Sequence[Any]:
    """For each item a key that is the same in any process, and equal only for equal items."""
    if _is_instance(items, "torch", "Tensor"):
        items = _as_array(items)
    if isinstance(items, np.ndarray) and items.dtype.kind in "biufSU" and items.size:
        if items.ndim == 1:
            return items
        if items.dtype != np.longdouble:  # its bytes include padding
            rows = np.ascontiguousarray(items).reshape(len(items), -1)
            row_bytes: Sequence[Any] = rows.view(f"S{rows[0].nbytes}").ravel()
            return row_bytes
    names = [_name(item) for item in items]
    if set(map(type, names)) in ({str}, {int}):
        return names
    # Rows often have a part that names them. The others may then be large, or differ by worker.
    for column in _named_columns(items):
        if len(set(column)) == len(items):
            return column
    try:
        digests = _Digests()
        return [digests.of(item) for item in items]
    except Exception as error:
        raise TypeError(
            "shard() divides a list by its items' content, since each worker may have shuffled it, "
            f"and cannot compare these items: {error}. Shard their keys or indices instead. If "
            "all workers have the list in one order, you may also pass iter(items)."
        ) from error


def sorted_positions(keys: Sequence[Any]) -> Sequence[int]:
    if isinstance(keys, np.ndarray):
        return keys.argsort(kind="stable")
    return sorted(range(len(keys)), key=keys.__getitem__)


def names_in(item: Any) -> list[str | int | None]:
    """What tells an item of a stream from the others. Arrays and floats may be augmented."""
    if _is_instance(item, "torch", "Tensor") and item.ndim == 0:  # as from torch.randperm
        item = item.item()
    if _name(item) is not None:
        return [_name(item)]
    names = [_name(part) for part in _parts(item).values()]
    texts = [name for name in names if isinstance(name, str)]
    if texts:
        return [*sorted(texts)]
    return [*sorted(name for name in names if isinstance(name, int))]


def _name(value: Any) -> str | int | None:
    if type(value) is str or type(value) is int:
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, np.str_):
        return str(value)
    return None


def _parts(item: object) -> Mapping[Any, object]:
    if isinstance(item, dict):
        return item
    if isinstance(item, tuple | list):
        return dict(enumerate(item[:8]))  # a longer one is data, such as tokens
    return getattr(item, "__dict__", {})


def _named_columns(items: Sequence[Any]) -> Iterator[list[str | int | None]]:
    """Each part that is text in all items, and then each that is an integer in all."""
    rows = [_parts(item) for item in items]
    labels = sorted((label for label in rows[0] if type(label) in (str, int)), key=repr)
    for kind in (str, int):
        for label in labels:
            if type(_name(rows[0][label])) is kind:
                column = [_name(row.get(label)) for row in rows]
                if set(map(type, column)) == {kind}:
                    yield column


class _Digests:
    """Digests of content. A pickle would not do: it shows addresses, and the order of sets."""

    def __init__(self) -> None:
        # By id, with the object that keeps that id its own. Many items may refer to one object.
        self._known: dict[int, tuple[object, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return ascii(value).encode()
        if type(value) in (list, tuple) and _ATOMS.issuperset(map(type, value)):  # in one step
            return hashlib.sha256(ascii(value).encode()).digest()
        if id(value) not in self._known:
            digest = hashlib.sha256(type(value).__name__.encode())
            for piece in self._pieces(value):
                digest.update(b"%d:%b" % (len(piece), piece))
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _pieces(self, value: Any) -> list[bytes]:
        if _is_instance(value, "torch", "Tensor"):
            value = _as_array(value)
        if _is_instance(value, "h5py", "HLObject"):
            return [self.of((value.file.filename, value.name))]
        if isinstance(value, bytes | bytearray):
            return [bytes(value)]
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject or value.dtype.names:  # pointers, or padding between fields
                return [self.of(value.tolist())]
            return [f"{value.dtype} {value.shape}".encode(), value.tobytes()]
        if isinstance(value, list | tuple):
            return [self.of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(self.of(item) for item in value)
        if isinstance(value, dict):
            return sorted(self.of(pair) for pair in value.items())
        if isinstance(value, type | types.BuiltinFunctionType):
            return [value.__qualname__.encode()]
        if isinstance(value, types.FunctionType) and "<" not in value.__qualname__:
            return [value.__qualname__.encode()]
        recipe = value.__reduce_ex__(2)
        return [self.of(list(part) if isinstance(part, Iterator) else part) for part in recipe]


def _as_array(tensor: Any) -> Any:
    if tensor.dtype is sys.modules["torch"].bfloat16:  # NumPy has none
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: until something has, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
