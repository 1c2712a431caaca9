"""`pickle_dict`: a big pickled dict, converted once into a file that every worker maps.

The value of a `pickle_dict` field.
"""

from __future__ import annotations

import marshal
import operator
import os
import pickle
import reprlib
import struct
from collections import Counter
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from sys import _getframe
from typing import Any
from zlib import adler32, crc32

import numpy as np

from lazyres._fields.builtin import Argument, builtin_field
from lazyres._fields.factory import current_build
from lazyres._fields.resource import LazyResource
from lazyres._fields.secrets import leave_out_secrets, say_left_out
from lazyres._fields.values import ReachesWorkers
from lazyres._formats.dicts import keys, values
from lazyres._formats.dicts.convert import converted
from lazyres._formats.dicts.edits import check_lookup, checked_loop, harmless_at
from lazyres._formats.dicts.table import LARGE, RECORD_HEADER, RECORD_HEADER_SIZE, checksum
from lazyres._formats.dicts.values import PICKLED
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError, warn_once
from lazyres._storage.urls import is_local, local_path
from lazyres._stored import public, stored

_unpack_record_header = struct.Struct(RECORD_HEADER.format[:-1]).unpack_from  # without the position
_HUGE_BYTES, _HUGE_LOOKUPS = 1 << 20, 3
# By a record's first byte.
_LOADERS: list[Any] = [pickle.loads if byte == PICKLED else marshal.loads for byte in range(256)]
_NEVER_INDEXED = b"\xfe"  # stands in for a custom key, so that the hot path misses


@public
class PickleDict(ReachesWorkers, Mapping[Any, Any]):
    """The value of a `pickle_dict` field: a read-only dict in a memory-mapped file.

        key = self.labels.key_at(i)  # the i-th key, so a dataset needs no list of keys
        label = self.labels[key]

    Each lookup unpickles a fresh value. Editing that only to drop it raises `TypeError`.
    """

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        trusted: bool = False,
        hedge: bool = True,
    ) -> None:
        # Absolute, because a copy may be made after the working directory has changed.
        self._arguments = (
            local_path(path_or_url) if is_local(path_or_url) else path_or_url,
            cache_dir and local_path(cache_dir),
            storage_options,
            trusted,
            hedge,
        )
        self._versions = current_build().versions
        self._table = converted(*self._arguments, self._versions)
        self._huge_lookups: Counter[bytes] = Counter()
        self._unique_keys: dict[int, Any] = {}
        self._hashes: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return self._table.count

    def __getitem__(self, key: Any) -> Any:
        # The hot path, where each function call would cost a tenth of the lookup. So it inlines
        # `keys.canonical` and `values.load`, and skips the CRCs of buckets and record headers: a
        # record with the right index key and checksum is right, however it was reached. Misses,
        # damage and custom keys are left to `_find`, which checks everything.
        table = self._table
        try:
            if type(key) is str:
                index_key = b"\xff" + key.encode()
            elif type(key) is int:
                index_key = b"\xfe%x" % key
            else:
                index_key = keys.canonical(key) or _NEVER_INDEXED
            key_crc = crc32(index_key)
            bucket = key_crc % table.modulus
            while start := table.buckets[bucket]:
                stop, stored_crc, check = _unpack_record_header(table.memory, start)
                if stored_crc == key_crc:
                    record = table.memory[start + RECORD_HEADER_SIZE : stop]
                    if len(record) < LARGE:
                        actual = adler32(record)
                    else:
                        actual = checksum(record)
                        if len(record) >= _HUGE_BYTES:
                            self._warn_if_huge(key, index_key, len(record))
                    if actual == check and record.endswith(index_key):
                        value = _LOADERS[record[0]](record)
                        break
                bucket += 1
        except Exception:
            start = 0  # `_find` or `_load` meets it again, and says what it means
        if not start:
            value = self._checked_value(key)
        if type(value) is not int:  # a class number cannot be edited, and is quick to look up
            caller = _getframe(1)
            if harmless_at(caller.f_lasti) is not caller.f_code:
                check_lookup(caller, value)
        return value

    def _checked_value(self, key: Any) -> Any:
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
        return PickleDictItems(self)

    def values(self) -> ValuesView[Any]:
        return PickleDictValues(self)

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
        if is_pickling_for_worker():
            return _Unpickled, (self._arguments, self._versions, [])
        left_out: list[str] = []
        return _Unpickled, (leave_out_secrets(self._arguments, left_out), {}, left_out)

    def __copy__(self) -> PickleDict:
        return self  # nothing can change it, and a copy by way of a pickle would lose its secrets

    def __deepcopy__(self, memo: object) -> PickleDict:
        return self

    def _warn_if_huge(self, key: object, index_key: bytes, size: int) -> None:
        # As in {"meta": ..., "infos": [...]}. In a dict of many large samples none stands out.
        if size >= len(self._table.memory) // 20:
            self._huge_lookups[index_key] += 1
            if self._huge_lookups[index_key] == _HUGE_LOOKUPS:
                warn_once(
                    f"Each lookup of {reprlib.repr(key)} in {self._table.source} unpickles all its "
                    f"{size / 1e6:,.0f} MB again. Save its parts as a dict of their own, such as "
                    "dict(enumerate(value)), or look it up once and keep the value."
                )

    def _key(self, position: int) -> Any:
        stored = self._table.key(position)
        try:
            key = keys.load(stored)
        except Exception as error:
            raise self._unloadable(f"key number {position}", error) from error
        # A key such as NaN equals nothing but itself, so every caller must get the same object.
        return self._unique_keys.setdefault(position, key) if stored[0] == keys.UNIQUE else key

    def _values(self) -> Iterator[Any]:
        for position in range(len(self)):
            yield self._load(self._table.record(position), "value number", position)

    def _load(self, record: bytes, what: str, which: object) -> Any:
        try:
            return values.load(record)
        except Exception as error:
            raise self._unloadable(f"{what} {reprlib.repr(which)}", error) from error

    def _find(self, key: object) -> bytes | None:
        table, index_key = self._table, keys.canonical(key)
        if index_key and ((record := table.find(index_key)) or not table.has_custom_keys):
            return record
        # Either this key or a stored one has a `__hash__` and `__eq__` of its own: let them decide.
        wanted = hash(key)
        for position in self._candidates(key, index_key, wanted):
            stored = self._key(position)
            if stored is key or (hash(stored) == wanted and stored == key):
                return table.record(position)
        return None

    def _candidates(self, key: object, index_key: bytes | None, wanted: int) -> Iterator[int]:
        if not index_key and self._table.has_custom_keys and (fallback := keys.fallback_hash(key)):
            yield from self._table.positions(fallback)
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


class _Unpickled(PickleDict):
    """Opens at first use, so that a checkpoint loads without the file's credentials.

    And a `ChangedError` while a worker starts would not reach the main loop.
    """

    def __init__(self, arguments: Any, versions: dict[str, Any], left_out: list[str]) -> None:
        self._arguments, self._versions, self._left_out = arguments, versions, left_out
        self._huge_lookups, self._unique_keys, self._hashes = Counter(), {}, None

    def __getattr__(self, name: str) -> Any:
        if name != "_table":
            raise AttributeError(name)
        if self._left_out:
            say_left_out(self._left_out)
        self._table = converted(*self._arguments, self._versions)
        return self._table


@stored
class PickleDictValues(ReachesWorkers, ValuesView[Any]):
    _mapping: PickleDict

    def __iter__(self) -> Iterator[Any]:
        return checked_loop(self._mapping._values())


@stored
class PickleDictItems(ReachesWorkers, ItemsView[Any, Any]):
    _mapping: PickleDict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, self._mapping.values(), strict=True)


__all__ = ["pickle_dict"]


def pickle_dict(
    path_or_url: Argument[str | os.PathLike[str]],
    *,
    cache_dir: Argument[str | os.PathLike[str] | None] = None,
    storage_options: Argument[Mapping[str, Any] | None] = None,
    hedge: Argument[bool] = True,
    trusted: Argument[bool] = False,
) -> LazyResource[PickleDict]:
    """A field whose value is the dict in a pickle, joblib or `torch.save` file, read-only.

        labels = lazyres.pickle_dict("labels.pkl")

    The first use converts the file into `cache_dir`, and all workers and ranks share that copy.
    `path_or_url` is the file. `storage_options` and `hedge` are as for `object_store`.

    A remote file, and any `torch.save` file, may hold only plain data, NumPy's and torch's types,
    and what `torch.serialization.add_safe_globals` allows. `trusted=True` lifts that, and lets the
    file run code. A local pickle loads as with `pickle.load`.
    """
    return builtin_field(open_pickle_dict, path_or_url, cache_dir, storage_options, trusted, hedge)


@stored
def open_pickle_dict(*arguments: Any) -> PickleDict:

    return PickleDict(*arguments)
