"""Every NumPy index, on an array that lies in a file as it would in memory.

`DirectReader` reads rising positions. Any other index is answered in two steps. First the values
that it picks are read into a *compact* array with the same axes. Then NumPy itself applies an
equivalent index to that, and so decides the result's type and the order of its axes.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from lazyres._formats.arrays.direct import REMOTE_GAP, ROUND_BYTES, DirectReader, Layout
from lazyres._formats.arrays.selection import NumpyArray, Selection
from lazyres._storage.file import File

# Within a row, a gap up to this size is read along. It costs about the CPU time of a request.
_GAP_WITHIN_ROW = 32 << 10
# Reading by position takes this much memory for each place: its number, and its rank.
_POSITION_BYTES = 16
# For these parts of an index, NumPy's rules are h5py's. A `bool` is an `int`, but means a mask.
_PLAIN_TYPES = frozenset(
    {int, slice, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
)
_NO_BYTES = np.dtype([])


class Placement(NamedTuple):
    """Where and how an array lies in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    is_fortran: bool = False

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


def placeholder(shape: tuple[int, ...], dtype: np.dtype[Any] = _NO_BYTES) -> NumpyArray:
    """An array that takes no memory. Indexing it gives NumPy's errors, and the result's shape."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class NumpyReader:
    """Reads one array, for any index. Threads may share it."""

    def __init__(self, placement: Placement, is_remote: bool, label: str) -> None:
        self._placement = placement
        self._is_remote = is_remote
        self._label = label
        shape = placement.shape
        #: The shape that the file's bytes have in C order. A scalar is stored like one item.
        self._stored_shape = (shape[::-1] if placement.is_fortran else shape) or (1,)
        self._has_bytes = placement.end > placement.offset
        self._direct: DirectReader | None = None
        if self._has_bytes and self._stored_shape == shape and not placement.is_fortran:
            self._direct = self._reader_for(shape, placement.dtype)

    def read(self, file: File, index: Any) -> Any:
        if self._direct is not None and (type(index) in _PLAIN_TYPES or _is_plain_tuple(index)):
            value = self._direct.read(file, index)
            if value is not None:
                return value
        if _are_field_names(index):
            return self._read_fields(file, index)

        shape, dtype, _, is_fortran = self._placement
        result_shape = placeholder(shape)[index].shape  # so that `index` is valid from here on
        if not (self._has_bytes and math.prod(result_shape)):
            return _in_own_memory(placeholder(shape, dtype)[index])
        if not shape:
            return _in_own_memory(self._read_picks(file, [range(1)]).reshape(())[index])
        picks, compact_index = _split_index(index, shape)
        if is_fortran:
            compact = self._read_picks(file, picks[::-1]).T
        else:
            compact = self._read_picks(file, picks)
        return _in_own_memory(compact[compact_index])

    def _reader_for(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], remote_gap: int = REMOTE_GAP
    ) -> DirectReader:
        """A reader that takes the array's bytes for one of this shape and type."""
        layout = Layout.contiguous(shape, dtype, self._placement.offset)
        return DirectReader(layout, self._is_remote, self._label, _GAP_WITHIN_ROW, remote_gap)

    def _read_picks(self, file: File, picks: list[range | NumpyArray]) -> NumpyArray:
        """Read the compact array. `picks` are as from `_split_index`, in the file's order."""
        shape = self._stored_shape
        dtype = self._placement.dtype
        # The axes up to the last array count as one long axis of rows, and ranges cut each row.
        split = len(picks)
        within_row: list[range] = []
        for pick in reversed(picks):
            if not isinstance(pick, range):
                break
            within_row.insert(0, pick)
            split -= 1
        if not split:
            reader = self._reader_for(shape, dtype)
            return _read_runs(reader, file, [[pick] for pick in within_row])

        array_axes = [axis for axis, pick in enumerate(picks) if not isinstance(pick, range)]
        if split > 1 and len(array_axes) == 1:
            # A list such as the channels [2, 1, 0] repeats for each pixel. If it leaves little out,
            # then the range that covers it is cheaper than a position for every value.
            listed = np.asarray(picks[split - 1])
            covered = range(listed.min(), listed.max() + 1)
            unwanted = (len(covered) - len(listed)) * math.prod(shape[split:]) * dtype.itemsize
            if unwanted <= len(listed) * _POSITION_BYTES:
                values = self._read_picks(file, [*picks[: split - 1], covered, *within_row])
                picked: NumpyArray = values.take(listed - covered.start, axis=split - 1)
                return picked

        numbers = _row_numbers(picks[:split], shape[:split])
        # With `split` above 1, the reader's rows are parts of the array's rows.
        gap = _GAP_WITHIN_ROW if split > 1 else REMOTE_GAP
        reader = self._reader_for((math.prod(shape[:split]), *shape[split:]), dtype, gap)
        row_shape = tuple(map(len, within_row))
        rows = np.empty((numbers.size, *row_shape), dtype)
        _fill_rows(reader, file, numbers.ravel(), math.prod(shape[1:split]), within_row, rows)
        compact = rows.reshape(numbers.shape + row_shape)
        if not self._placement.is_fortran:
            return compact
        # The points belong on the index's first array, which in this order is the last.
        return compact.swapaxes(array_axes[0], split - 1)

    def _read_fields(self, file: File, index: str | list[str]) -> NumpyArray:
        """Of each record, read only the bytes from the first of these fields to the last."""
        shape, dtype, _, is_fortran = self._placement
        wanted = placeholder(shape, dtype)[index]
        result = np.zeros(wanted.shape, wanted.dtype)
        if not result.nbytes:
            return result

        assert dtype.fields is not None
        names = [index] if isinstance(index, str) else list(index)
        formats = [dtype.fields[name][0] for name in names]
        offsets = [dtype.fields[name][1] for name in names]
        start = min(offsets)
        stop = max(offset + each.itemsize for offset, each in zip(offsets, formats, strict=True))
        count = math.prod(shape)
        reader = self._reader_for((count, dtype.itemsize), np.dtype(np.uint8))
        data = _read_runs(reader, file, [[range(count)], [range(start, stop)]])

        offsets = [offset - start for offset in offsets]
        cut_record = np.dtype({"names": names, "formats": formats, "offsets": offsets})
        records: NumpyArray = np.ndarray(shape, cut_record, data, order="F" if is_fortran else "C")
        result[...] = records[index]
        return result


def _is_plain_tuple(index: object) -> bool:
    return type(index) is tuple and _PLAIN_TYPES.issuperset(map(type, index))


def _are_field_names(index: Any) -> bool:
    if isinstance(index, str):
        return True
    if isinstance(index, tuple) or not hasattr(type(index), "__getitem__"):
        return False
    try:
        return len(index) > 0 and all(isinstance(name, str) for name in index)
    except TypeError:  # an array or a tensor with no axis
        return False


def _in_own_memory(value: Any) -> Any:
    """Make an array or a record writable, and give it the strides of C order, as torch needs."""
    if isinstance(value, np.ndarray):
        # NumPy calls an array contiguous even if an axis of length 1 has a stride of 0 or less.
        is_plain = value.flags.c_contiguous and min(value.strides, default=1) > 0
        return value if is_plain and value.flags.writeable else value.copy()
    return value.copy() if isinstance(value, np.void) else value


def _split_index(
    index: object, shape: tuple[int, ...]
) -> tuple[list[range | NumpyArray], tuple[Any, ...]]:
    """Split a valid index into what it picks on each axis, and an index for the compact array.

    A pick is a rising range, or an array with one coordinate of each point that the index's arrays
    name together. The compact array has those points on the axis of the first array, and the length
    1 on the axes of the others. For a shape of (9, 9, 9), `[[7, 2], ::-4, [5]]` gives the picks
    `[[7, 2], range(0, 9, 4), [5, 5]]` and the index `[[0, 1], ::-1, 0]`.
    """
    given = index if isinstance(index, tuple) else (index,)
    parts = [part for each in given for part in _as_basic_parts(each)]
    point_shape = np.broadcast_shapes(*(p.shape for p in parts if isinstance(p, np.ndarray)))
    indexed_axes = sum(type(part) in (int, slice, np.ndarray) for part in parts)

    picks: list[range | NumpyArray] = []
    compact_index: list[object] = []
    has_points = False
    for part in parts:
        axis = len(picks)
        if part is Ellipsis:
            picks += map(range, shape[axis : axis + len(shape) - indexed_axes])
            compact_index.append(part)
        elif part is None or type(part) is bool:  # a new axis
            compact_index.append(part)
        elif type(part) is int:
            position = range(shape[axis])[part]
            picks.append(range(position, position + 1))
            compact_index.append(0)
        elif type(part) is slice:
            positions = range(shape[axis])[part]
            if len(positions) == 1:  # its step may be too large for NumPy's integers
                positions = range(positions[0], positions[0] + 1)
            direction = slice(None, None, 1 if positions.step > 0 else -1)
            picks.append(positions[direction])
            compact_index.append(direction)
        else:
            coordinates = np.broadcast_to(part, point_shape).ravel() % shape[axis]
            picks.append(coordinates)
            points = np.arange(len(coordinates)).reshape(point_shape)
            compact_index.append(0 if has_points else points)
            has_points = True
    picks += map(range, shape[len(picks) :])
    return picks, tuple(compact_index)


def _as_basic_parts(part: Any) -> list[Any]:
    """One part of an index as NumPy reads it. A mask becomes an integer array for each axis."""
    if part is None or part is Ellipsis or type(part) is slice:
        return [part]
    if not isinstance(part, bool | np.bool_ | np.ndarray):
        with contextlib.suppress(TypeError):
            return [operator.index(part)]  # as in NumPy, also for a tensor of one item
    array = np.asarray(part)
    if array.dtype == bool:
        return list(array.nonzero()) if array.ndim else [bool(array)]
    array = array.astype(np.intp)
    return [array if array.ndim else int(array)]


def _row_numbers(picks: list[range | NumpyArray], shape: tuple[int, ...]) -> NumpyArray:
    """The picked places, counted in C order. The points are on the axis of the first array."""
    point_axis = next(axis for axis, pick in enumerate(picks) if not isinstance(pick, range))
    terms = []
    for axis, pick in enumerate(picks):
        term_shape = [1] * len(picks)
        if isinstance(pick, range):
            positions = np.arange(pick.start, pick.stop, pick.step, dtype=np.int64)
            term_shape[axis] = -1
        else:
            positions = pick
            term_shape[point_axis] = -1
        terms.append(positions.reshape(term_shape) * math.prod(shape[axis + 1 :]))
    return functools.reduce(np.add, terms)


def _fill_rows(
    reader: DirectReader,
    file: File,
    numbers: NumpyArray,
    parts_per_row: int,
    within_row: list[range],
    target: NumpyArray,
) -> None:
    """Fill `target` with these rows, which may come in any order and repeat.

    They are read in rising order. Rows that lie close share a run, and so a request. Each
    `parts_per_row` of them make up one row of the array, within which larger gaps count as close.
    """
    order = np.argsort(numbers, kind="stable")
    rows_per_round = max(ROUND_BYTES // target[:1].nbytes, 1)
    places_per_round = max(ROUND_BYTES // (target[:1].nbytes + REMOTE_GAP), 1)
    done = 0
    while done < len(order):
        places = order[done : done + places_per_round]
        wanted = numbers[places]
        steps = np.diff(wanted)
        max_gaps = np.where(np.diff(wanted // parts_per_row), REMOTE_GAP, _GAP_WITHIN_ROW)
        is_break = (steps - 1) * reader.row_bytes > max_gaps
        # In `rows`, each run directly follows the one before it.
        steps[is_break] = 1
        in_rows = np.append(0, steps.cumsum())
        # The gaps take memory too, so the round may end before the last of `places`.
        count = int(in_rows.searchsorted(rows_per_round))
        wanted = wanted[:count]
        is_break = is_break[: count - 1]

        starts = wanted[np.append(True, is_break)]
        stops = wanted[np.append(is_break, True)] + 1
        runs = list(map(range, starts.tolist(), stops.tolist()))
        rows = _read_runs(reader, file, [runs, *([pick] for pick in within_row)])
        target[places[:count]] = rows[in_rows[:count]]
        done += count


def _read_runs(reader: DirectReader, file: File, runs: list[list[range]]) -> NumpyArray:
    counts = tuple(sum(map(len, axis)) for axis in runs)
    values: NumpyArray = reader.read_selection(file, Selection(runs, counts, counts))
    return values
