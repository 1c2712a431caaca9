"""The value of a `pickle_dict` field, which looks keys up in the converted file."""

from __future__ import annotations

import marshal
import operator
import os
import pickle
import reprlib
import struct
from collections.abc import Hashable, Iterator, Mapping
from sys import _getframe
from typing import Any
from zlib import adler32, crc32

import numpy as np

from lazyres._fields.factory import current_build
from lazyres._fields.secrets import leave_out_secrets, say_left_out
from lazyres._formats.dicts import keys, values
from lazyres._formats.dicts.convert import DictArguments, open_converted
from lazyres._formats.dicts.dict_file import (
    LARGE_RECORD,
    RECORD_HEADER,
    RECORD_HEADER_SIZE,
    checksum,
)
from lazyres._formats.dicts.mapping import HUGE_BYTES, ReadOnlyMapping, check_lookup, harmless_at
from lazyres._os.private.multiprocessing import is_pickling_for_worker
from lazyres._runtime.errors import ResourceError
from lazyres._storage.backend import Version
from lazyres._storage.urls import is_local, local_path
from lazyres._stored import public, stored

# A lookup does not need a record header's last field, the position.
_unpack_record_header = struct.Struct(RECORD_HEADER.format[:-1]).unpack_from
# The function that loads a record, by the record's first byte.
_LOADERS: list[Any] = [marshal.loads] * 256
_LOADERS[values.PICKLED] = pickle.loads
# No entry has this index key, so a lookup of a custom key goes on to the slow path.
_NEVER_INDEXED = b"\xfe"


@public
class PickleDict(ReadOnlyMapping):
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
        # Paths are made absolute, because a pickle may be loaded in another working directory.
        if is_local(path_or_url):
            path_or_url = local_path(path_or_url)
        if cache_dir:
            cache_dir = local_path(cache_dir)
        arguments = DictArguments(path_or_url, cache_dir, storage_options, trusted, hedge)
        self._set_up(arguments, current_build().versions)
        self._file = open_converted(self._arguments, self._versions)

    def _set_up(self, arguments: DictArguments, versions: dict[str, Version]) -> None:
        super().__init__()
        self._arguments = arguments
        self._versions = versions
        #: By position: the keys that equal only themselves, and that a caller has got.
        self._unique_keys: dict[int, object] = {}
        self._hash_index: _HashIndex | None = None

    def __len__(self) -> int:
        return self._file.count

    def __getitem__(self, key: Any) -> Any:
        # The hot path, where each function call would cost a tenth of the lookup. So it inlines
        # `keys.canonical` and `values.load`, and skips the CRCs of buckets and record headers: a
        # record with the right index key and checksum is right, however it was reached. Misses,
        # damage and custom keys are left to `_look_up_slowly`, which checks everything.
        file = self._file
        try:
            if type(key) is str:
                index_key = b"\xff" + key.encode()
            elif type(key) is int:
                index_key = b"\xfe%x" % key
            else:
                index_key = keys.canonical(key) or _NEVER_INDEXED
            key_crc = crc32(index_key)
            bucket = key_crc % file.modulus
            while start := file.buckets[bucket]:
                stop, stored_crc, stored_checksum = _unpack_record_header(file.memory, start)
                if stored_crc == key_crc:
                    record = file.memory[start + RECORD_HEADER_SIZE : stop]
                    if len(record) < LARGE_RECORD:
                        actual_checksum = adler32(record)
                    else:
                        actual_checksum = checksum(record)
                        if len(record) >= HUGE_BYTES:
                            self._count_huge_lookup(key, len(record), len(file.memory))
                    if actual_checksum == stored_checksum and record.endswith(index_key):
                        value = _LOADERS[record[0]](record)
                        break
                bucket += 1
        except Exception:
            start = 0  # the slow path meets the same error, and explains it
        if not start:
            value = self._look_up_slowly(key)
        # Raise if the caller's code edits this copy and drops it. `harmless_at` knows the call
        # sites that do not. An int, the usual label, cannot be edited.
        if type(value) is not int:
            caller = _getframe(1)
            if harmless_at(caller.f_lasti) is not caller.f_code:
                check_lookup(caller, value)
        return value

    def __contains__(self, key: object) -> bool:
        return self._find_record(key) is not None

    def __iter__(self) -> Iterator[Any]:
        return map(self._key, range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return map(self._key, reversed(range(len(self))))

    def key_at(self, index: int) -> Any:
        """The key at this position of the dict's order. A negative one counts from the end."""
        position = operator.index(index)
        count = self._file.count
        if not -count <= position < count:
            raise IndexError(f"{self._file.source_name} has {count} keys, so none at {position}.")
        return self._key(position % count)

    def __repr__(self) -> str:
        return f"<pickle_dict of {self._file.source_name}: {len(self)} entries>"

    def __reduce__(self) -> tuple[object, ...]:
        # A dataset may keep `self.labels.keys()`, say. A worker then maps the file for itself.
        arguments = tuple(self._arguments)
        if is_pickling_for_worker():  # only a worker gets the secrets and the opened versions
            return UnpickledPickleDict, (arguments, self._versions, [])
        left_out: list[str] = []
        return UnpickledPickleDict, (leave_out_secrets(arguments, left_out), {}, left_out)

    def __copy__(self) -> PickleDict:
        return self  # nothing can change it, and a copy by way of a pickle would lose its secrets

    def __deepcopy__(self, memo: object) -> PickleDict:
        return self

    def _values(self) -> Iterator[Any]:
        for position in range(len(self)):
            yield self._load(self._file.record(position), "value number", position)

    def _huge_warning(self, entry: Hashable, size: int) -> str:
        return (
            f"Each lookup of {reprlib.repr(entry)} in {self._file.source_name} unpickles all its "
            f"{size / 1e6:,.0f} MB again. Save its parts as a dict of their own, such as "
            "dict(enumerate(value)), or look it up once and keep the value."
        )

    def _look_up_slowly(self, key: object) -> Any:
        record = self._find_record(key)
        if record is None:
            raise KeyError(key)
        return self._load(record, "the value of", key)

    def _find_record(self, key: object) -> bytes | None:
        file = self._file
        index_key = keys.canonical(key)
        if index_key is not None:
            record = file.find(index_key)
            if record is not None or not file.has_custom_keys:
                return record
        # Either this key or a stored one has a `__hash__` and `__eq__` of its own: let them decide.
        key_hash = hash(key)
        for position in self._candidates(key, key_hash, is_custom=index_key is None):
            candidate = self._key(position)
            if candidate is key or (hash(candidate) == key_hash and candidate == key):
                return file.record(position)
        return None

    def _candidates(self, key: object, key_hash: int, is_custom: bool) -> Iterator[int]:
        """Yield the positions whose keys may equal `key`, starting with those that cost least."""
        if is_custom and self._file.has_custom_keys:
            index_key = keys.fallback_hash(key)
            if index_key is not None:
                yield from self._file.positions(index_key)
        if self._hash_index is None:
            self._hash_index = _HashIndex(self)
        yield from self._hash_index.positions(key_hash)

    def _key(self, position: int) -> Any:
        stored_key = self._file.key(position)
        try:
            key = keys.load(stored_key)
        except Exception as error:
            raise self._unloadable(f"key number {position}", error) from error
        if stored_key[0] == keys.UNIQUE:
            # A key such as NaN equals only itself, so every caller must get the same object.
            return self._unique_keys.setdefault(position, key)
        return key

    def _load(self, record: bytes, description: str, key_or_position: object) -> Any:
        try:
            return values.load(record)
        except Exception as error:
            what = f"{description} {reprlib.repr(key_or_position)}"
            raise self._unloadable(what, error) from error

    def _unloadable(self, what: str, error: Exception) -> ResourceError:
        # A KeyError from unpickling would pass for a missing key, and an IndexError for the end.
        return ResourceError(
            f"Cannot unpickle {what} in {self._file.source_name}: {type(error).__name__}: {error}. "
            "Its classes must be importable in this process. If they have changed since the file "
            f"was converted, delete {self._file.path}."
        )


@stored
class UnpickledPickleDict(PickleDict):
    """What the pickle of a `PickleDict` loads as. It opens its file at first use.

    So a checkpoint loads without the file's credentials. And a worker raises a `ChangedError` in a
    sample, from where it reaches the main loop, and not while it starts.
    """

    def __init__(
        self, arguments: tuple[Any, ...], versions: dict[str, Version], left_out: list[str]
    ) -> None:
        self._set_up(DictArguments(*arguments), versions)
        self._left_out = left_out

    def __getattr__(self, name: str) -> object:
        if name != "_file":
            raise AttributeError(name)
        if self._left_out:
            say_left_out(self._left_out)
        self._file = open_converted(self._arguments, self._versions)
        return self._file


class _HashIndex:
    """The keys' positions by `hash`, which differs between processes and so is in no file.

    Sorted arrays take 16 bytes a key, far less than a dict.
    """

    def __init__(self, mapping: PickleDict) -> None:
        hashes = np.fromiter(map(hash, mapping), np.int64, len(mapping))
        self._positions = hashes.argsort()
        self._hashes = hashes[self._positions]

    def positions(self, key_hash: int) -> list[int]:
        start = self._hashes.searchsorted(key_hash)
        stop = self._hashes.searchsorted(key_hash, "right")
        positions: list[int] = self._positions[start:stop].tolist()
        return positions
