"""Reading a selection straight from its offsets, without h5py and its global lock."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lazyres._formats.arrays.filters import decode
from lazyres._formats.arrays.selection import Block, Selection, blocks, neighbours
from lazyres._formats.hdf5.layout import UNWRITTEN, Layout
from lazyres._runtime.waits import waiting
from lazyres._storage.blocks import chunk_cache, read_ranges
from lazyres._storage.file import File

Array: TypeAlias = "np.ndarray[Any, Any]"

# A gap between rows is read along if that is cheaper than another request's headers, or on disk
# than another call.
_REMOTE_GAP = 256
_LOCAL_GAP = 32 << 10
# Within a row, gaps are read along too, unless the row is as large as a volume.
_LARGE_GAP = 1 << 20
# A large selection goes in rounds, to bound the memory that it needs beside its result.
_SPAN_BYTES = 8 << 20
_ROUND_BYTES = 32 << 20
_ROUND_PIECES = 4096
# Joining a row's tiles takes two axes for each of its own, and older NumPy allows 32.
_MAX_TILED_AXES = 16
NO_PLAIN_ROWS = (0, 0, 0, ())


class _Span(NamedTuple):
    """Bytes of the file that, seen with these strides, are `target`."""

    start: int
    stop: int
    strides: tuple[int, ...]
    target: Array


class DirectReader:
    """Reads one dataset. Thread-safe, since it holds no position and no handle."""

    def __init__(self, layout: Layout, is_remote: bool, label: str) -> None:
        self._layout, self._is_remote, self._label = layout, is_remote, label
        self._dtype, self._row_shape = layout.dtype, layout.shape[1:]
        self._chunk_bytes, *self._strides = (
            layout.dtype.itemsize * math.prod(layout.chunk_shape[axis:])
            for axis in range(len(layout.shape) + 1)
        )
        self._offset_of = layout.index["offset"].item
        self._cache_key = object()
        #: How many whole rows lie one after another in a chunk, as they are in memory; else 0.
        self.rows_per_chunk = 0
        if not layout.filters and layout.chunk_shape[1:] == self._row_shape:
            self.rows_per_chunk = layout.chunk_shape[0]
        self._tiles = math.prod(layout.grid[1:])
        #: Whether `row` serves. A remote row's tiles must be fetched side by side, as `read` does.
        self.has_quick_rows = bool(self.rows_per_chunk) or (
            not (layout.filters or is_remote)
            and self._tiles * self._strides[0] <= _SPAN_BYTES
            and len(self._row_shape) <= _MAX_TILED_AXES
        )

    def plain_rows(self) -> tuple[int, int, int, tuple[int, ...]]:
        """If all rows are arrays that lie one after another: their count, start, size and shape."""
        count, start = self._layout.shape[0], self._offset_of(0)
        if self.rows_per_chunk < count or start == UNWRITTEN or not self._row_shape:
            return NO_PLAIN_ROWS
        return count, start, self._strides[0], self._row_shape

    def row(self, file: File, number: int) -> Any:
        """The common case, in one read and no copy where the layout allows."""
        if not self.rows_per_chunk:
            return self._tiled_row(file, number)
        row = np.empty(self._row_shape, self._dtype)
        chunk, inside = divmod(number, self.rows_per_chunk)
        self._read_whole(file, self._offset_of(chunk), inside, row)
        return row if self._row_shape else row[()]

    def _tiled_row(self, file: File, number: int) -> Array:
        """A row that has a tile in each of several chunks: one read for each, and one join."""
        layout, axes = self._layout, len(self._row_shape)
        grid, tile_shape = layout.grid[1:], layout.chunk_shape[1:]
        band, inside = divmod(number, layout.chunk_shape[0])
        offsets = layout.index["offset"][band * self._tiles : (band + 1) * self._tiles]
        tiles = np.empty((self._tiles, *tile_shape), self._dtype)
        for tile, offset in zip(tiles, offsets.tolist(), strict=True):
            self._read_whole(file, offset, inside, tile)
        order = [axis + half for axis in range(axes) for half in (0, axes)]
        padded = tiles.reshape(*grid, *tile_shape).transpose(order)
        padded = padded.reshape([n * size for n, size in zip(grid, tile_shape, strict=True)])
        return np.ascontiguousarray(padded[tuple(map(slice, self._row_shape))])

    def rows(self, file: File, numbers: range) -> Array | None:
        """Neighbouring rows, in one read for each chunk; None where `read` must do it."""
        if not self.rows_per_chunk or numbers.step != 1 or not numbers:
            return None
        if self._is_remote and len(numbers) > self._rows_at_once(numbers.start):
            return None  # several requests, which must go side by side
        rows = np.empty((len(numbers), *self._row_shape), self._dtype)
        self._read_rows(file, numbers.start, rows)
        return rows

    def _rows_at_once(self, first: int) -> int:
        left_in_chunk = self.rows_per_chunk - first % self.rows_per_chunk
        return min(left_in_chunk, _SPAN_BYTES // self._strides[0])

    def _read_rows(self, file: File, first: int, rows: Array) -> None:
        done = 0
        while done < len(rows):
            chunk, inside = divmod(first + done, self.rows_per_chunk)
            part = rows[done : done + (self._rows_at_once(inside) or 1)]
            self._read_whole(file, self._offset_of(chunk), inside, part)
            done += len(part)

    def _read_whole(self, file: File, offset: int, first: int, target: Array) -> None:
        """Fill `target` from the chunk at `offset`, starting at that chunk's row `first`."""
        if offset == UNWRITTEN:
            target[...] = self._layout.fill
        else:
            file.readinto(target, offset + first * self._strides[0])

    def read(self, file: File, selection: Selection) -> Any:
        result = np.empty(selection.counts, self._dtype)
        filters = self._layout.filters
        read = self._read_filtered if filters else self._read_plain
        # A sample may need a chunk that another is fetching and unpacking. It must not keep the
        # turn from that one, so the whole read is a wait.
        if self._is_remote and filters:
            with waiting():
                read(file, self._written(selection, result), result)
        elif len(selection.runs[0]) > 1 and result.size and not (filters or self._is_remote):
            self._read_listed(file, selection, result)
        else:
            read(file, self._written(selection, result), result)
        return result.reshape(selection.shape) if selection.shape else result.ravel()[0]

    def _read_listed(self, file: File, selection: Selection, result: Array) -> None:
        """A local list of rows. Those that lie close are read as one range, and picked from it."""
        runs, *others = selection.runs
        row_shape = result.shape[1:]
        gap, longest = _LOCAL_GAP // self._strides[0], _SPAN_BYTES // result[:1].nbytes
        done = 0
        for group in neighbours(runs, self._layout.chunk_shape[0], gap, longest):
            whole = range(group[0].start, group[-1].stop)
            if len(group) == 1:
                rows = result[done : done + len(whole)]
            else:
                rows = np.empty((len(whole), *row_shape), self._dtype)
            if self.rows_per_chunk and row_shape == self._row_shape:
                self._read_rows(file, whole.start, rows)
            else:
                part = Selection([[whole], *others], rows.shape, rows.shape)
                self._read_plain(file, self._written(part, rows), rows)
            if len(group) > 1:
                rows = rows[[number - whole.start for run in group for number in run]]
                result[done : done + len(rows)] = rows
            done += len(rows)

    def _written(self, selection: Selection, result: Array) -> Iterator[Block]:
        """The blocks that must be read. The others are filled on the way."""
        for block in blocks(selection, self._layout.chunk_shape, self._layout.grid):
            if self._offset_of(block.chunk) == UNWRITTEN:
                result[block.target] = self._layout.fill
            else:
                yield block

    def _read_plain(self, file: File, blocks: Iterator[Block], result: Array) -> None:
        pending: list[_Span] = []
        size, gap = 0, _REMOTE_GAP if self._is_remote else _LOCAL_GAP
        for chunk, inside, target in blocks:
            start, strides = self._offset_of(chunk), []
            for axis, stride in zip(inside, self._strides, strict=True):
                start += axis.start * stride
                strides.append(axis.step * stride)
            for span in _spans(start, tuple(strides), result[target], gap):
                is_dense = span.stop - span.start == span.target.nbytes
                if is_dense and not self._is_remote and span.target.flags.c_contiguous:
                    file.readinto(span.target, span.start)
                    continue
                pending.append(span)
                size += span.stop - span.start
                if size >= _ROUND_BYTES or len(pending) >= _ROUND_PIECES:
                    self._copy(file, pending)
                    pending, size = [], 0
        self._copy(file, pending)

    def _copy(self, file: File, spans: list[_Span]) -> None:
        parts = self._fetch(file, [(span.start, span.stop) for span in spans])
        for (_, _, strides, target), part in zip(spans, parts, strict=True):
            target[...] = np.ndarray(target.shape, self._dtype, part, strides=strides)

    def _read_filtered(self, file: File, blocks: Iterator[Block], result: Array) -> None:
        load = functools.partial(self._load_chunks, file)
        at_once = min(max(_ROUND_BYTES // self._chunk_bytes, 1), _ROUND_PIECES)
        while batch := list(itertools.islice(blocks, at_once)):
            numbers = list({block.chunk: None for block in batch})
            if self._layout.chunk_shape[0] > 1:
                loaded = chunk_cache().get(self._cache_key, numbers, load)
            else:  # no other row would gain from it
                loaded = load(numbers)
            chunks = dict(zip(numbers, loaded, strict=True))
            for chunk, inside, target in batch:
                result[target] = chunks[chunk][inside]

    def _load_chunks(self, file: File, numbers: list[int]) -> list[Array]:
        layout, chunks = self._layout, []
        entries = [layout.index.item(number) for number in numbers]
        parts = self._fetch(file, [(offset, offset + size) for offset, size, _ in entries])
        for (offset, _, skipped), part in zip(entries, parts, strict=True):
            try:
                data = decode(
                    part, layout.filters, skipped, self._dtype.itemsize, self._chunk_bytes
                )
            except zlib.error as error:
                message = f"{self._label} has a damaged chunk at byte {offset}: {error}"
                raise OSError(message) from None
            chunks.append(np.ndarray(layout.chunk_shape, self._dtype, data))
        return chunks

    def _fetch(self, file: File, ranges: list[tuple[int, int]]) -> Sequence[Any]:
        if self._is_remote:
            return read_ranges(file, ranges)
        return [file.read(start, stop) for start, stop in ranges]


def _spans(start: int, strides: tuple[int, ...], target: Array, gap: int) -> Iterator[_Span]:
    """Cover a strided view of the file, splitting it wherever it has gaps larger than `gap`."""
    size = target.itemsize + sum((n - 1) * s for n, s in zip(target.shape, strides, strict=True))
    unwanted = size - target.nbytes
    is_close = not unwanted or unwanted <= gap * len(target)
    if is_close and (size <= _SPAN_BYTES or target.size == 1):
        yield _Span(start, start + size, strides, target)
    elif is_close and len(target) > 1:
        half = len(target) // 2
        yield from _spans(start, strides, target[:half], gap)
        yield from _spans(start + half * strides[0], strides, target[half:], gap)
    else:
        for i in range(len(target)):
            yield from _spans(start + i * strides[0], strides[1:], target[i, ...], _LARGE_GAP)
