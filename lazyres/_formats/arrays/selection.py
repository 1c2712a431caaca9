"""Understanding an index, and cutting it along the chunk grid."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class Selection(NamedTuple):
    #: For each axis, the positions taken, as increasing runs.
    runs: list[list[range]]
    #: How many positions each axis has.
    counts: tuple[int, ...]
    #: The result's shape: `counts` without the axes that an integer indexed.
    shape: tuple[int, ...]


class Block(NamedTuple):
    """A regular piece of a selection that lies within one chunk."""

    chunk: int
    inside: tuple[slice, ...]
    target: tuple[slice, ...]


def select(index: Any, shape: tuple[int, ...]) -> Selection | None:
    """Integers, slices, `...` and one increasing list of integers.

    None for any other index, and for a faulty one: h5py answers or refuses those.
    """
    parts = list(index) if isinstance(index, tuple) else [index]
    dots = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[dots : dots + 1] = [slice(None)] * (len(shape) - len(parts) + (dots < len(parts)))
    if len(parts) != len(shape):
        return None
    runs, counts, kept, lists = [], [], [], 0
    for part, length in zip(parts, shape, strict=True):
        try:
            if isinstance(part, slice):
                axis = [range(length)[part]]
                if axis[0].step < 1:
                    return None
            elif isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
                axis, lists = _runs_of(np.asarray(part), length), lists + 1
            else:
                position = range(length)[operator.index(part)]
                runs.append([range(position, position + 1)])
                counts.append(1)
                continue
        except (TypeError, ValueError, IndexError):
            return None
        runs.append(axis)
        counts.append(sum(map(len, axis)))
        kept.append(counts[-1])
    return Selection(runs, tuple(counts), tuple(kept)) if lists <= 1 else None


def first_if_whole_rows(index: tuple[Any, ...], ndim: int) -> Any:
    """The `i` of `[i, :, :]` or `[i, ...]`; None for an index that may cut the rows."""
    if not 0 < len(index) <= ndim:
        return None
    for part in index[1 : -1 if index[-1] is Ellipsis else None]:
        if type(part) is not slice or not (part.start is part.stop is part.step is None):
            return None
    return index[0]


def _runs_of(array: np.ndarray[Any, Any], length: int) -> list[range]:
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError("not a list of integers")
    runs: list[range] = []
    for position in map(range(length).__getitem__, array.tolist()):
        if runs and position < runs[-1].stop:
            raise ValueError("not increasing")
        first = runs.pop().start if runs and position == runs[-1].stop else position
        runs.append(range(first, position + 1))
    return runs


def neighbours(runs: list[range], chunk: int, gap: int, longest: int) -> Iterator[list[range]]:
    """Groups of runs within one chunk, at most `gap` apart and `longest` from end to end."""
    group = runs[:1]
    for run in runs[1:]:
        first = group[0].start
        is_near = run.start - group[-1].stop <= gap and run.stop - first <= longest
        if not is_near or (run.stop - 1) // chunk != first // chunk:
            yield group
            group = []
        group.append(run)
    yield group


def blocks(
    selection: Selection, chunk_shape: tuple[int, ...], grid: tuple[int, ...]
) -> Iterator[Block]:
    """The selection's blocks. Chunks are numbered through the grid in C order."""
    axes, stride = [], 1
    for runs, size, count in zip(selection.runs[::-1], chunk_shape[::-1], grid[::-1], strict=True):
        axes.append(list(_cut(runs, size, stride)))
        stride *= count
    for cuts in itertools.product(*reversed(axes)):
        numbers, inside, target = zip(*cuts, strict=True)
        yield Block(sum(numbers), inside, target)


def _cut(runs: list[range], size: int, stride: int) -> Iterator[tuple[int, slice, slice]]:
    done = 0
    for run in runs:
        while run:
            chunk, first = divmod(run.start, size)
            count = len(range(first, size, run.step)[: len(run)])
            step = run.step if count > 1 else 1  # a huge step would overflow as a stride
            yield (
                chunk * stride,
                slice(first, first + count * step, step),
                slice(done, done + count),
            )
            done += count
            run = run[count:]
