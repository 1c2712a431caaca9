"""The field `array`, and `Array`, its value."""

from __future__ import annotations

import contextlib
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lazyres._fields.builtin import Argument, is_computed
from lazyres._fields.resource import LazyResource
from lazyres._formats.arrays.base import ArrayInFile, FileOpener, SameVersionOpener
from lazyres._formats.arrays.headers import Found, find_array, find_raw
from lazyres._formats.arrays.indexing import NumpyReader
from lazyres._storage.file import File, ReopenableFile
from lazyres._storage.location import CacheDir, CacheSize, Location, check_cache_arguments
from lazyres._stored import public

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# Iteration reads this much at a time, since a request for each small row would take hours.
_ITERATION_BYTES = 1 << 20


def array(
    path_or_url: Argument[str | os.PathLike[str]],
    name: Argument[str | None] = None,
    *,
    dtype: Argument[DTypeLike | None] = None,
    shape: Argument[int | Sequence[int] | None] = None,
    offset: Argument[int] = 0,
    storage_options: Argument[Mapping[str, Any] | None] = None,
    cache: Argument[CacheSize] = None,
    cache_dir: Argument[CacheDir] = None,
    hedge: Argument[bool] = True,
) -> LazyResource[Array]:
    """A field whose value is an array in a file, indexed as in NumPy and read by range.

        images = lazyres.array("s3://my-bucket/images.npy")
        latents = lazyres.array("s3://my-bucket/train.safetensors", "latents")
        tokens = lazyres.array("s3://my-bucket/train.bin", dtype="uint16")

    `path_or_url` is a .npy file, or an .npz or safetensors file with the array `name`. With `dtype`
    it holds raw values from the byte `offset` on, in a `shape` that may start with -1.
    `storage_options`, `cache`, `cache_dir` and `hedge` are as for `object_store`.
    """
    check_cache_arguments(cache, cache_dir)
    if not any(map(is_computed, (name, dtype, shape, offset))):
        _parse_arguments(name, dtype, shape, offset)
    kwargs = {
        "dtype": dtype,
        "shape": shape,
        "offset": offset,
        "storage_options": storage_options,
        "cache": cache,
        "cache_dir": cache_dir,
        "hedge": hedge,
    }
    return LazyResource(FileOpener(Array, (path_or_url, name), kwargs))


@public
class Array(ArrayInFile):
    """The value of an `array` field: one version of one array, indexed as in NumPy.

        window = self.tokens[start : start + 2049]
        count, dtype = len(self.tokens), self.tokens.dtype

    Threads may share it, and results are fresh and writable. Those of a safetensors file are torch
    tensors. Files open and close as needed, so thousands of arrays fit under the descriptor limit.
    """

    #: NumPy's, or torch's for a safetensors file.
    dtype: Any

    def __init__(
        self,
        path_or_url: str | os.PathLike[str],
        name: str | None = None,
        *,
        dtype: DTypeLike | None = None,
        shape: int | Sequence[int] | None = None,
        offset: int = 0,
        storage_options: Mapping[str, Any] | None = None,
        cache: CacheSize = None,
        cache_dir: CacheDir = None,
        hedge: bool = True,
    ) -> None:
        raw = _parse_arguments(name, dtype, shape, offset)
        location = Location.of(path_or_url, storage_options, cache, cache_dir, hedge)
        open_file = SameVersionOpener(location)
        open_values = _ValuesOpener(open_file, name, raw)
        self._file = ReopenableFile(open_values, open_file.descriptors)
        opened = self._file.get()
        assert open_values.found is not None
        placement, self._torch_dtype, member = open_values.found

        file = opened.value
        self._label = file.name
        if name is not None and member is None:  # a member's own name has the array's in it
            self._label = f"{name!r} in {file.name}"
        # A member of a local archive counts as remote, but its ranges need no threads.
        is_remote = not file.is_on_disk or file.cache is not None
        self._reader = NumpyReader(placement, is_remote, self._label)
        self.shape = placement.shape
        self.dtype = placement.dtype if self._torch_dtype is None else self._torch_dtype

    def __getitem__(self, index: Any) -> Any:
        opened = self._file.get()
        value = self._reader.read(opened.value, index)
        if self._torch_dtype is None:
            return value
        import torch

        return torch.from_numpy(np.asarray(value)).view(self._torch_dtype)

    def __iter__(self) -> Iterator[Any]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        count = max(_ITERATION_BYTES // max(row_bytes, 1), 1)
        starts = range(0, len(self), count)
        return (row for start in starts for row in self[start : start + count])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self._torch_dtype is not None:
            type_name = str(self._torch_dtype).removeprefix("torch.")
            if not hasattr(np, type_name) and type_name != "bool":  # NumPy 1 has no `np.bool`
                raise TypeError(
                    f"NumPy has no {type_name}, the type of {self._label}. Read it as a tensor, "
                    "with [...]."
                )
        return super().__array__(dtype, copy)

    def close(self) -> None:
        """Let go of the open file. A later read reopens it."""
        self._file.close()

    def __repr__(self) -> str:
        return f"<array {self._label}: shape {self.shape}, dtype {self.dtype}>"


class _RawValues(NamedTuple):
    dtype: np.dtype[Any]
    #: It may start with -1.
    shape: tuple[int, ...]
    offset: int


class _ValuesOpener:
    """Opens the file that holds the values, which for an .npz is a member of it."""

    def __init__(self, open_file: SameVersionOpener, name: str | None, raw: _RawValues | None):
        self._open_file = open_file
        self._name = name
        self._raw = raw
        #: What the first opening has found. Later ones have the same version, so it still holds.
        self.found: Found | None = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[File]:
        with self._open_file() as file:
            if self.found is None and self._raw is not None:
                self.found = find_raw(file, *self._raw)
            elif self.found is None:
                file, self.found = find_array(file, self._name)
            elif self.found.member is not None:
                file = self.found.member.open(file)
            yield file


def _parse_arguments(name: object, dtype: Any, shape: Any, offset: Any) -> _RawValues | None:
    """Raise for a mistake. The result is None if the file's header is to describe the array."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"The array's name must be a string, not {name!r}. Is it meant as dtype=?")
    if dtype is None:
        if shape is not None or offset != 0:
            raise ValueError(
                "shape and offset describe raw values, so they need a dtype. For a .npy, .npz or "
                "safetensors file, leave them out."
            )
        return None
    if name is not None:
        raise ValueError(
            "With dtype the file holds raw values, which have no name. For an array of an .npz or "
            "safetensors file, leave dtype out."
        )

    try:
        item = np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f'dtype must be one of NumPy\'s, such as "uint16", not {dtype!r}.'
        ) from None
    if item.hasobject or not item.itemsize:
        raise ValueError(f"Raw values need a dtype of a fixed size, and {item} has none.")
    try:
        lengths = tuple(map(operator.index, np.atleast_1d(-1 if shape is None else shape)))
        offset = operator.index(offset)
    except TypeError:
        raise TypeError(f"shape and offset take integers, not {shape!r} and {offset!r}.") from None
    if offset < 0:
        raise ValueError(f"offset counts bytes from the file's start, so it cannot be {offset}.")
    is_open_ended = lengths[:1] == (-1,) and all(length > 0 for length in lengths[1:])
    if not is_open_ended and any(length < 0 for length in lengths):
        raise ValueError(f"Only shape's first length may be -1, with the others above 0: {shape}")
    return _RawValues(item.base, lengths + item.shape, offset)
