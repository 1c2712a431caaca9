"""The value of a `pickle_dict` field."""

from __future__ import annotations

import operator
import os
import reprlib
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from pickle import loads
from typing import Any

import numpy as np

from lazyres.core.errors import ResourceError
from lazyres.fields.pickles import keys
from lazyres.fields.pickles.convert import converted
from lazyres.fields.pickles.table import Record


class PickleDict(Mapping[Any, Any]):
    """A read-only dict in a memory-mapped file. Each lookup unpickles a fresh value."""

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._arguments = (path_or_url, cache_dir, storage_options)
        self._table = converted(*self._arguments)
        self._pinned: dict[int, Any] = {}
        self._hashes: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return self._table.count

    def __getitem__(self, key: Any) -> Any:
        # The two usual cases of `keys.name_of` are spelled out: the call is a tenth of a lookup.
        kind = type(key)
        name: bytes | None
        if kind is str and key.isascii():
            name = b"\xff" + key.encode()
        elif kind is int:
            name = b"\xfe%x" % key
        else:
            name = keys.name_of(key)
        record = (name and self._table.find(name)) or self._find_unnamed(key, name)
        if not record:
            raise KeyError(key)
        try:
            return loads(record)
        except Exception as error:
            raise self._unloadable(f"the value of {reprlib.repr(key)}", error) from error

    def __contains__(self, key: object) -> bool:
        name = keys.name_of(key)
        return bool((name and self._table.find(name)) or self._find_unnamed(key, name))

    def __iter__(self) -> Iterator[Any]:
        return map(self._key, range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return map(self._key, reversed(range(len(self))))

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def key_at(self, index: int) -> Any:
        """The key at this position of the dict's order. A negative one counts from the end."""
        position, count = operator.index(index), self._table.count
        if not -count <= position < count:
            raise IndexError(f"{self._table.source} has {count} keys, so none at {position}.")
        return self._key(position % count)

    def __repr__(self) -> str:
        return f"<pickle_dict of {self._table.source}: {len(self)} entries>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataset may keep `self.labels.keys()`, say. A worker then maps the file for itself.
        return type(self), self._arguments

    def _key(self, position: int) -> Any:
        stored = self._table.key(position)
        try:
            key = keys.load(stored)
        except Exception as error:
            raise self._unloadable(f"key number {position}", error) from error
        # Such a key equals nothing but itself, so every caller must get the same object.
        return self._pinned.setdefault(position, key) if stored[0] == keys.UNIQUE else key

    def _values(self) -> Iterator[Any]:
        for position in range(len(self)):
            record = self._table.record(position)
            try:
                value = loads(record)
            except Exception as error:
                raise self._unloadable(f"value number {position}", error) from error
            yield value

    def _find_unnamed(self, key: object, name: bytes | None) -> Record | None:
        """The record of a key that only its own `__hash__` and `__eq__` can identify."""
        if name and not self._table.has_unnamed_keys:
            return None
        wanted = hash(key)
        for position in self._candidates(key, name, wanted):
            stored = self._key(position)
            if stored is key or (hash(stored) == wanted and stored == key):
                return self._table.record(position)
        return None

    def _candidates(self, key: object, name: bytes | None, wanted: int) -> Iterator[int]:
        if not name and self._table.has_unnamed_keys and (guess := keys.guess_name(key)):
            yield from self._table.positions(guess)
        # Only this process can say what `hash` gives here. Arrays keep it to 16 bytes a key.
        if self._hashes is None:
            hashes = np.fromiter(map(hash, self), np.int64, len(self))
            order = hashes.argsort()
            self._hashes = hashes[order], order
        hashes, order = self._hashes
        first, last = hashes.searchsorted(wanted), hashes.searchsorted(wanted, "right")
        yield from order[first:last].tolist()

    def _unloadable(self, what: str, error: Exception) -> ResourceError:
        # Not the error itself: a KeyError would pass for a missing key, an IndexError for the end.
        return ResourceError(
            f"Cannot unpickle {what} in {self._table.source}: {type(error).__name__}: {error}. "
            "Its classes must be importable in this process. If they have changed since the file "
            f"was converted, delete {self._table.path}."
        )


class _Values(ValuesView[Any]):
    _mapping: PickleDict

    def __iter__(self) -> Iterator[Any]:
        return self._mapping._values()


class _Items(ItemsView[Any, Any]):
    _mapping: PickleDict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, self._mapping._values(), strict=True)
