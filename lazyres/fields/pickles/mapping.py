"""The value of a `pickle_dict` field."""

from __future__ import annotations

import marshal
import operator
import os
import pickle
import reprlib
import struct
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any
from zlib import adler32, crc32

import numpy as np

from lazyres.core.errors import ResourceError
from lazyres.fields.pickles import keys, values
from lazyres.fields.pickles.convert import converted
from lazyres.fields.pickles.layout import LABEL, LABEL_SIZE, LARGE, checksum
from lazyres.fields.pickles.values import PICKLED
from lazyres.fields.sources import is_local, local_path

_unpack_label = struct.Struct(LABEL.format[:-1]).unpack_from  # without the position
_NO_NAME = b"\xfe"  # nothing is filed under it


class PickleDict(Mapping[Any, Any]):
    """A read-only dict in a memory-mapped file. Each lookup unpickles a fresh value."""

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        # Absolute, because a copy may be made after the working directory has changed.
        self._arguments = (
            local_path(path_or_url) if is_local(path_or_url) else path_or_url,
            cache_dir and local_path(cache_dir),
            storage_options,
        )
        self._table = converted(*self._arguments)
        self._pinned: dict[int, Any] = {}
        self._hashes: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return self._table.count

    def __getitem__(self, key: Any) -> Any:
        # The hot path, where each call would cost a tenth of the lookup. So it spells out the usual
        # names and `values.load`, and takes buckets and labels on trust: a record with the right
        # name and checksum proves itself, however it was reached. The rest is left to `_find`.
        table = self._table
        try:
            if type(key) is str:
                name = b"\xff" + key.encode()
            else:
                name = b"\xfe%x" % key if type(key) is int else keys.name_of(key) or _NO_NAME
            digest = crc32(name)
            bucket = digest % table.modulus
            while start := table.buckets[bucket]:
                stop, filed, check = _unpack_label(table.memory, start)
                if filed == digest:
                    record = table.memory[start + LABEL_SIZE : stop]
                    actual = adler32(record) if len(record) < LARGE else checksum(record)
                    if actual == check and record.endswith(name):
                        return (pickle.loads if record[0] == PICKLED else marshal.loads)(record)
                bucket += 1
        except Exception:
            pass  # `_find` or `_load` meets it again, and says what it means
        if (found := self._find(key)) is None:
            raise KeyError(key)
        return self._load(found, "the value of", key)

    def __contains__(self, key: object) -> bool:
        return self._find(key) is not None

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
            yield self._load(self._table.record(position), "value number", position)

    def _load(self, record: bytes, what: str, which: object) -> Any:
        try:
            return values.load(record)
        except Exception as error:
            raise self._unloadable(f"{what} {reprlib.repr(which)}", error) from error

    def _find(self, key: object) -> bytes | None:
        name = keys.name_of(key)
        if name and ((record := self._table.find(name)) or not self._table.has_unnamed_keys):
            return record
        # Either this key or a stored one has a `__hash__` and `__eq__` of its own: let them decide.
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
