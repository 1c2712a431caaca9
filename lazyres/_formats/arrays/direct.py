"""`Layout` says where an array's bytes lie in a file, and `DirectReader` reads them from there."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lazyres._formats.arrays.selection import (
    ChunkPart,
    NumpyArray,
    Selection,
    cut_into_chunks,
    first_if_whole_rows,
    group_close_runs,
    select,
)
from lazyres._runtime.waits import waiting
from lazyres._storage.blocks import Range, chunk_cache, read_ranges
from lazyres._storage.file import File

#: A chunk's offset in the file, its stored size, and a bit for each filter that its writer skipped.
CHUNK_ENTRY = np.dtype([("offset", "<i8"), ("size", "<u4"), ("skipped", "<u4")])
#: The offset of a chunk that was never written.
UNWRITTEN = -1

# Unwanted bytes between two rows are read along, if they cost less than another request's headers,
# or on a disk less than another system call.
REMOTE_GAP = 256
_LOCAL_GAP = 32 << 10
# Within a row much larger gaps are read along, so that one row is rarely more than one read.
_GAP_WITHIN_ROW = 1 << 20
# A large selection is read in spans, and the spans in rounds. These limits bound the memory that
# it needs beside its result.
_SPAN_BYTES = 8 << 20
ROUND_BYTES = 32 << 20
_ROUND_PIECES = 4096
# Joining a row's tiles takes two axes for each of the row's, and NumPy 1 allows 32.
_MAX_TILED_AXES = 16

_INTEGERS = (int, np.integer)


class ChunkFilter(enum.Enum):
    """What a writer may have done to each chunk."""

    #: Compressed it, in zlib's format.
    GZIP = enum.auto()
    #: Stored the first byte of every item, then the second byte of every item, and so on.
    SHUFFLE = enum.auto()


@dataclass(frozen=True)
class Layout:
    """An array as a grid of equal chunks, each in C order. It has at least one axis and one item.

    Chunks at the end of an axis are stored at full size, even if they reach beyond the array.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_shape: tuple[int, ...]
    #: A `CHUNK_ENTRY` for each chunk of the grid, in C order. Only filters make the sizes matter.
    index: NumpyArray
    #: In the order in which the writer applied them.
    filters: tuple[ChunkFilter, ...] = ()
    #: The value of each item in an unwritten chunk.
    fill: object = None

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int) -> Layout:
        """The layout of an array that lies at `offset` as it would in memory: a single chunk."""
        return cls(shape, dtype, shape, np.array([(offset, 0, 0)], CHUNK_ENTRY))

    @property
    def chunk_bytes(self) -> int:
        """The size of a chunk without filters."""
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def end(self) -> int:
        """The size that the file must have to hold every chunk."""
        written = self.index[self.index["offset"] != UNWRITTEN]
        sizes = written["size"] if self.filters else self.chunk_bytes
        return int((written["offset"] + sizes).max(initial=0))


def chunk_grid(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    axes = zip(shape, chunk_shape, strict=True)
    return tuple((length + chunk_length - 1) // chunk_length for length, chunk_length in axes)


class _Span(NamedTuple):
    """A range of the file that, viewed with these strides, holds the values for `target`."""

    start: int
    stop: int
    strides: tuple[int, ...]
    target: NumpyArray


class DirectReader:
    """Reads one array. Threads may share it, since it holds no position and no open file.

    `label` names the array in errors.
    """

    def __init__(
        self,
        layout: Layout,
        is_remote: bool,
        label: str,
        gap_within_row: int = _GAP_WITHIN_ROW,
        remote_gap: int = REMOTE_GAP,
    ) -> None:
        self._layout = layout
        self._is_remote = is_remote
        self._label = label
        self._gap_within_row = gap_within_row
        self._gap_between_rows = remote_gap if is_remote else _LOCAL_GAP
        self._dtype = layout.dtype
        self._ndim = len(layout.shape)
        self._row_count = layout.shape[0]
        self._grid = chunk_grid(layout.shape, layout.chunk_shape)
        self._chunk_bytes = layout.chunk_bytes
        self._offset_of = layout.index["offset"].item
        self._cache_key = object()
        #: The strides of a chunk, in bytes.
        self._strides = [
            layout.dtype.itemsize * math.prod(layout.chunk_shape[axis + 1 :])
            for axis in range(self._ndim)
        ]
        self.row_shape = layout.shape[1:]
        #: The bytes that one row has in one chunk.
        self.row_bytes = self._strides[0]

        #: How many whole rows a chunk holds just as they are in memory. Otherwise it is 0.
        self._rows_per_chunk = 0
        if not layout.filters and layout.chunk_shape[1:] == self.row_shape:
            self._rows_per_chunk = layout.chunk_shape[0]

        # A row that crosses several chunks has a *tile* in each. A remote row's tiles must be
        # fetched side by side, which only `read_selection` does.
        self._tiles_per_row = math.prod(self._grid[1:])
        self._joins_tiles = (
            not layout.filters
            and not is_remote
            and self._tiles_per_row * self.row_bytes <= _SPAN_BYTES
            and len(self.row_shape) <= _MAX_TILED_AXES
        )

        #: Each row `i` below `contiguous_rows` is the array at `first_offset + i * row_bytes`. A
        #: caller for whom a call of `read` is too slow may read such a row itself.
        self.contiguous_rows = 0
        self.first_offset: int = self._offset_of(0)
        is_one_chunk = self._rows_per_chunk >= self._row_count
        if is_one_chunk and self.row_shape and self.first_offset != UNWRITTEN:
            self.contiguous_rows = self._row_count

    def read(self, file: File, index: object) -> Any:
        """A fresh array or a NumPy scalar, or None if `select` does not understand the index."""
        # Whole rows are the common case, and parsing their index would cost more than the read.
        first = first_if_whole_rows(index, self._ndim) if type(index) is tuple else index
        if isinstance(first, _INTEGERS) and 0 <= first < self._row_count:
            if self._rows_per_chunk:
                return self._read_row(file, int(first))
            if self._joins_tiles:
                return self._read_tiled_row(file, int(first))
        elif type(first) is slice and self._rows_per_chunk:
            numbers = range(self._row_count)[first]
            count = len(numbers)
            # Several requests must be sent side by side, which only `read_selection` does.
            needs_several_requests = self._is_remote and count > self._rows_at_once(numbers.start)
            if count and numbers.step == 1 and not needs_several_requests:
                rows = np.empty((count, *self.row_shape), self._dtype)
                self._fill_rows(file, numbers.start, rows)
                return rows

        selection = select(index, self._layout.shape)
        return None if selection is None else self.read_selection(file, selection)

    # Whole rows, without filters

    def _read_row(self, file: File, number: int) -> Any:
        row = np.empty(self.row_shape, self._dtype)
        # `_fill_from_chunk` is inlined here: one more call would measurably slow a local read.
        offset = self._offset_of(number // self._rows_per_chunk)
        row_in_chunk = number % self._rows_per_chunk
        if offset == UNWRITTEN:
            row[...] = self._layout.fill
        else:
            file.readinto(row, offset + row_in_chunk * self.row_bytes)
        return row if self.row_shape else row[()]

    def _read_tiled_row(self, file: File, number: int) -> NumpyArray:
        """Read each tile of the row, and join them all in one copy."""
        tile_grid = self._grid[1:]
        tile_shape = self._layout.chunk_shape[1:]
        row_of_chunks, row_in_chunk = divmod(number, self._layout.chunk_shape[0])
        first_chunk = row_of_chunks * self._tiles_per_row
        tiles = np.empty((self._tiles_per_row, *tile_shape), self._dtype)
        offsets = self._layout.index["offset"][first_chunk : first_chunk + self._tiles_per_row]
        for offset, tile in zip(offsets.tolist(), tiles, strict=True):
            self._fill_from_chunk(file, offset, row_in_chunk, tile)

        # For a row of two axes, (grid 0, grid 1, tile 0, tile 1) is reordered to (grid 0, tile 0,
        # grid 1, tile 1). Then each pair merges into one axis, which may reach beyond the row.
        ndim = len(tile_shape)
        order, padded_shape = [], []
        for axis in range(ndim):
            order += [axis, ndim + axis]
            padded_shape.append(tile_grid[axis] * tile_shape[axis])
        padded = tiles.reshape(*tile_grid, *tile_shape).transpose(order).reshape(padded_shape)
        without_padding = tuple(map(slice, self.row_shape))
        return np.ascontiguousarray(padded[without_padding])

    def _rows_at_once(self, first: int) -> int:
        """How many rows from `first` on fit in one read. It is 0 for a row larger than a span."""
        left_in_chunk = self._rows_per_chunk - first % self._rows_per_chunk
        return min(left_in_chunk, _SPAN_BYTES // self.row_bytes)

    def _fill_rows(self, file: File, first: int, target: NumpyArray) -> None:
        """Fill `target` with the consecutive rows from `first` on."""
        done = 0
        while done < len(target):
            chunk, row_in_chunk = divmod(first + done, self._rows_per_chunk)
            count = self._rows_at_once(row_in_chunk) or 1
            rows = target[done : done + count]
            self._fill_from_chunk(file, self._offset_of(chunk), row_in_chunk, rows)
            done += count

    def _fill_from_chunk(
        self, file: File, offset: int, row_in_chunk: int, target: NumpyArray
    ) -> None:
        """Fill `target` from the chunk at `offset`, starting at one of its rows."""
        if offset == UNWRITTEN:
            target[...] = self._layout.fill
        else:
            file.readinto(target, offset + row_in_chunk * self.row_bytes)

    # Any selection

    def read_selection(self, file: File, selection: Selection) -> Any:
        """As `read`, for an index that has been parsed."""
        result = np.empty(selection.counts, self._dtype)
        if self._layout.filters and self._is_remote:
            # This sample may block on a chunk that another sample is fetching and decoding, and
            # must not keep the turn from that sample. So the whole read is one wait.
            with waiting():
                self._fill_filtered(file, selection, result)
        elif self._layout.filters:
            self._fill_filtered(file, selection, result)
        elif not self._is_remote and len(selection.runs[0]) > 1 and result.size:
            self._fill_listed_rows(file, selection, result)
        else:
            self._fill_unfiltered(file, selection, result)

        return result.reshape(selection.shape) if selection.shape else result.ravel()[0]

    def _written_parts(self, selection: Selection, result: NumpyArray) -> Iterator[ChunkPart]:
        """Yield the parts that must be read, and give the others the fill value on the way."""
        for part in cut_into_chunks(selection, self._layout.chunk_shape, self._grid):
            if self._offset_of(part.chunk) == UNWRITTEN:
                result[part.in_result] = self._layout.fill
            else:
                yield part

    def _fill_listed_rows(self, file: File, selection: Selection, result: NumpyArray) -> None:
        """Read a list of local rows. Rows that lie close are read as one range, and picked out."""
        row_runs, *other_runs = selection.runs
        row_shape = result.shape[1:]
        are_rows_whole = self._rows_per_chunk > 0 and row_shape == self.row_shape
        groups = group_close_runs(
            row_runs,
            chunk_length=self._layout.chunk_shape[0],
            max_gap=_LOCAL_GAP // self.row_bytes,
            max_length=_SPAN_BYTES // result[:1].nbytes,
        )
        done = 0
        for group in groups:
            covered = range(group[0].start, group[-1].stop)
            has_gaps = len(group) > 1
            if has_gaps:
                rows = np.empty((len(covered), *row_shape), self._dtype)
            else:
                rows = result[done : done + len(covered)]

            if are_rows_whole:
                self._fill_rows(file, covered.start, rows)
            else:
                of_group = Selection([[covered], *other_runs], rows.shape, rows.shape)
                self._fill_unfiltered(file, of_group, rows)

            if has_gaps:
                wanted = [number - covered.start for run in group for number in run]
                rows = rows[wanted]
                result[done : done + len(rows)] = rows
            done += len(rows)

    def _fill_unfiltered(self, file: File, selection: Selection, result: NumpyArray) -> None:
        max_gap = self._gap_between_rows
        inner_gap = self._gap_within_row
        pending: list[_Span] = []
        pending_bytes = 0
        for chunk, in_chunk, in_result in self._written_parts(selection, result):
            start = self._offset_of(chunk)
            strides = []
            for axis, stride in zip(in_chunk, self._strides, strict=True):
                start += axis.start * stride
                strides.append(axis.step * stride)

            target = result[in_result]
            for span in _cover_with_spans(start, tuple(strides), target, max_gap, inner_gap):
                size = span.stop - span.start
                has_no_gaps = size == span.target.nbytes
                if not self._is_remote and has_no_gaps and span.target.flags.c_contiguous:
                    file.readinto(span.target, span.start)  # saves a copy
                    continue
                pending.append(span)
                pending_bytes += size
                if pending_bytes >= ROUND_BYTES or len(pending) >= _ROUND_PIECES:
                    self._fill_spans(file, pending)
                    pending = []
                    pending_bytes = 0
        self._fill_spans(file, pending)

    def _fill_spans(self, file: File, spans: list[_Span]) -> None:
        buffers = self._fetch(file, [(span.start, span.stop) for span in spans])
        for (_, _, strides, target), buffer in zip(spans, buffers, strict=True):
            target[...] = np.ndarray(target.shape, self._dtype, buffer, strides=strides)

    def _fill_filtered(self, file: File, selection: Selection, result: NumpyArray) -> None:
        parts = self._written_parts(selection, result)
        load = functools.partial(self._load_chunks, file)
        per_round = min(max(ROUND_BYTES // self._chunk_bytes, 1), _ROUND_PIECES)
        while batch := list(itertools.islice(parts, per_round)):
            numbers = list(dict.fromkeys([part.chunk for part in batch]))
            if self._layout.chunk_shape[0] > 1:
                loaded = chunk_cache().get(self._cache_key, numbers, load)
            else:
                loaded = load(numbers)  # a chunk of one row serves no other row, so is not cached
            chunks = dict(zip(numbers, loaded, strict=True))
            for chunk, in_chunk, in_result in batch:
                result[in_result] = chunks[chunk][in_chunk]

    def _load_chunks(self, file: File, numbers: list[int]) -> list[NumpyArray]:
        entries = [self._layout.index.item(number) for number in numbers]
        buffers = self._fetch(file, [(offset, offset + size) for offset, size, _ in entries])
        chunks = []
        for (offset, _, skipped), buffer in zip(entries, buffers, strict=True):
            try:
                chunks.append(self._decode(buffer, skipped))
            except zlib.error as error:
                message = f"{self._label} has a damaged chunk at byte {offset}: {error}"
                raise OSError(message) from None
        return chunks

    def _decode(self, stored: bytes | memoryview, skipped: int) -> NumpyArray:
        """Undo a chunk's filters. Bit `i` of `skipped` says that its writer left out filter `i`."""
        filters = self._layout.filters
        chunk_bytes = self._chunk_bytes
        data = np.frombuffer(stored, np.uint8)
        for position in reversed(range(len(filters))):
            if skipped & (1 << position):
                continue
            if filters[position] is ChunkFilter.GZIP:
                data = np.frombuffer(zlib.decompress(data.data, bufsize=chunk_bytes), np.uint8)
            elif self._dtype.itemsize > 1:
                data = _unshuffle(data, self._dtype.itemsize)
        if len(data) != chunk_bytes:
            raise zlib.error(f"it has {len(data)} bytes instead of {chunk_bytes}")
        return np.ndarray(self._layout.chunk_shape, self._dtype, data)

    def _fetch(self, file: File, ranges: list[Range]) -> Sequence[bytes | memoryview]:
        if self._is_remote:
            return read_ranges(file, ranges)
        return [file.read(start, stop) for start, stop in ranges]


def _cover_with_spans(
    start: int, strides: tuple[int, ...], target: NumpyArray, max_gap: int, inner_gap: int
) -> Iterator[_Span]:
    """Cover the values for `target`, which lie in the file from `start` on, with these strides.

    A span is split if it is too large, or has more than `max_gap` unwanted bytes for each row.
    Within a row, `inner_gap` takes the place of that.
    """
    size = target.itemsize
    for count, stride in zip(target.shape, strides, strict=True):
        size += (count - 1) * stride
    unwanted = size - target.nbytes
    has_small_gaps = unwanted == 0 or unwanted <= max_gap * len(target)

    if has_small_gaps and (size <= _SPAN_BYTES or target.size == 1):
        yield _Span(start, start + size, strides, target)
    elif has_small_gaps and len(target) > 1:
        half = len(target) // 2
        yield from _cover_with_spans(start, strides, target[:half], max_gap, inner_gap)
        middle = start + half * strides[0]
        yield from _cover_with_spans(middle, strides, target[half:], max_gap, inner_gap)
    else:
        for i in range(len(target)):
            row_start = start + i * strides[0]
            row = target[i, ...]  # `target[i]` could be a scalar, which is no view
            yield from _cover_with_spans(row_start, strides[1:], row, inner_gap, inner_gap)


def _unshuffle(data: NumpyArray, itemsize: int) -> NumpyArray:
    count = len(data) // itemsize
    end_of_items = count * itemsize
    result = np.empty_like(data)
    # A transposed copy would be several times slower, since its inner loop is only one item long.
    for byte in range(itemsize):
        result[byte:end_of_items:itemsize] = data[byte * count : (byte + 1) * count]
    result[end_of_items:] = data[end_of_items:]
    return result
