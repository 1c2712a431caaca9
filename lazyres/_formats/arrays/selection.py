"""Turning an index into the positions that it selects, and cutting those along a grid of chunks."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

NumpyArray: TypeAlias = "np.ndarray[Any, Any]"


class Selection(NamedTuple):
    """The positions that an index selects.

    On an array of shape (9, 4), `[[0, 1, 5], 2]` gives the runs `[[range(0, 2), range(5, 6)],
    [range(2, 3)]]`, the counts (3, 1) and the shape (3,).
    """

    #: For each axis, the selected positions, in increasing order.
    runs: list[list[range]]
    #: For each axis, the number of selected positions.
    counts: tuple[int, ...]
    #: The result's shape: `counts` without the axes that an integer indexed.
    shape: tuple[int, ...]


class ChunkPart(NamedTuple):
    """A part of a selection that lies within one chunk, and takes one slice on each axis."""

    #: The chunk's number, counted through the grid in C order.
    chunk: int
    in_chunk: tuple[slice, ...]
    #: Where the part belongs in an array of the selection's `counts`.
    in_result: tuple[slice, ...]


def select(index: object, shape: tuple[int, ...]) -> Selection | None:
    """Parse an index of integers, slices, `...` and at most one increasing list of integers.

    The result is None for any other index, and for an invalid one, such as one out of range.
    """
    parts = _expand_ellipsis(index, len(shape))
    if len(parts) != len(shape):
        return None

    runs, counts, result_shape = [], [], []
    has_list = False
    for part, length in zip(parts, shape, strict=True):
        keeps_axis = True
        try:
            if isinstance(part, slice):
                axis = [range(length)[part]]
                if axis[0].step < 1:
                    return None
            elif isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
                if has_list:
                    return None
                has_list = True
                axis = _runs_of(np.asarray(part), length)
            else:
                position = range(length)[operator.index(part)]
                axis = [range(position, position + 1)]
                keeps_axis = False
        except (TypeError, ValueError, IndexError):
            return None
        count = sum(map(len, axis)) if keeps_axis else 1
        runs.append(axis)
        counts.append(count)
        if keeps_axis:
            result_shape.append(count)
    return Selection(runs, tuple(counts), tuple(result_shape))


def _expand_ellipsis(index: object, ndim: int) -> list[Any]:
    """The parts of the index, with `:` for each axis that `...` or the index's end leaves out."""
    parts = list(index) if isinstance(index, tuple) else [index]
    place = len(parts)
    for position, part in enumerate(parts):
        if part is Ellipsis:
            del parts[position]
            place = position
            break
    parts[place:place] = [slice(None)] * (ndim - len(parts))
    return parts


def _runs_of(positions: NumpyArray, length: int) -> list[range]:
    """Join consecutive positions into runs. A negative position counts from the end."""
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise TypeError("not a list of integers")
    axis = range(length)
    runs: list[range] = []
    for given in positions.tolist():
        position = axis[given]
        if not runs or position > runs[-1].stop:
            runs.append(range(position, position + 1))
        elif position == runs[-1].stop:
            runs[-1] = range(runs[-1].start, position + 1)
        else:
            raise ValueError("not increasing")
    return runs


def first_if_whole_rows(index: tuple[object, ...], ndim: int) -> object:
    """The `i` of `[i, :, :]` or `[i, ...]`, or None for an index that may select part of a row."""
    if not 0 < len(index) <= ndim:
        return None
    others = index[1:-1] if index[-1] is Ellipsis else index[1:]
    for part in others:
        if type(part) is not slice:
            return None
        if part.start is not None or part.stop is not None or part.step is not None:
            return None
    return index[0]


def group_close_runs(
    runs: list[range], chunk_length: int, max_gap: int, max_length: int
) -> Iterator[list[range]]:
    """Group runs that lie in one chunk, at most `max_gap` apart and `max_length` end to end."""
    group = [runs[0]]
    for run in runs[1:]:
        first = group[0].start
        is_close = run.start - group[-1].stop <= max_gap and run.stop - first <= max_length
        is_in_same_chunk = (run.stop - 1) // chunk_length == first // chunk_length
        if is_close and is_in_same_chunk:
            group.append(run)
        else:
            yield group
            group = [run]
    yield group


def cut_into_chunks(
    selection: Selection, chunk_shape: tuple[int, ...], grid: tuple[int, ...]
) -> Iterator[ChunkPart]:
    """Cut each axis at the chunks' borders, and yield every combination of those cuts."""
    cuts_by_axis = []
    stride = 1  # what one step along this axis adds to a chunk's number
    for axis in reversed(range(len(grid))):
        cuts = _cut_axis(selection.runs[axis], chunk_shape[axis], stride)
        cuts_by_axis.append(list(cuts))
        stride *= grid[axis]
    cuts_by_axis.reverse()

    for combination in itertools.product(*cuts_by_axis):
        shares, in_chunk, in_result = zip(*combination, strict=True)
        yield ChunkPart(sum(shares), in_chunk, in_result)


def _cut_axis(
    runs: list[range], chunk_length: int, stride: int
) -> Iterator[tuple[int, slice, slice]]:
    """Yield each cut's share of the chunk's number, and its slices of the chunk and the result."""
    done = 0
    for run in runs:
        while run:
            chunk, first = divmod(run.start, chunk_length)
            count = min(len(run), len(range(first, chunk_length, run.step)))
            # A step such as 2**62 selects one position, but would overflow as a stride in bytes.
            step = run.step if count > 1 else 1
            in_chunk = slice(first, first + count * step, step)
            yield chunk * stride, in_chunk, slice(done, done + count)
            done += count
            run = run[count:]
