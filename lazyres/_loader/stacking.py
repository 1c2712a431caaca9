"""Copies a sample's large tensors into its batch at once, where `default_collate` would stack them.

A worker that loads all samples first holds each batch twice. It also frees them all together, so
the allocator returns their memory to the system, and the next samples need fresh pages. This way
one sample is alive at a time, and the next takes its place while that is still in the CPU's cache.

The batch is the same as `default_collate` gives. A value that does not fit is left to that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from lazyres._loader.batch_pickler import LARGE_BYTES, is_dense_on_cpu
from lazyres._loader.report import Collate
from lazyres._loader.transport import new_batch_storage
from lazyres._os.private.torch import collates_as_shipped, default_collate_with


def can_stack(dataset: Any, collate: Collate) -> bool:
    """Whether the stock loader would read the samples one by one, and stack their tensors."""
    if collate is not data.default_collate:
        return False
    if isinstance(dataset, data.IterableDataset | data.MapDataPipe):
        return False
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


class StackingDataset:
    """What torch's iterator takes for its dataset. It needs `collate_stacked`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        indices = list(indices)  # a batch sampler may yield any iterable
        load = Stacker(self.dataset, len(indices)).load
        return [load(index) for index in indices]


class Stacker:
    """Loads the samples of one batch, in order. Each has a `_Row` where it had a large tensor."""

    def __init__(self, dataset: Any, count: int) -> None:
        self._dataset = dataset
        self._count = count
        self._loaded = 0
        self._columns: _Columns = None

    def load(self, index: Any) -> Any:
        sample = self._dataset[index]
        if self._loaded == 0 and collates_as_shipped():
            self._columns = _columns_for(sample, self._count)
        if self._columns is not None:
            sample = _with_rows(sample, self._columns, self._loaded)
        self._loaded += 1
        return sample


def collate_stacked(samples: list[Any]) -> Any:
    # torch holds its list while the batch is sent, and the rows in it would hold the batch. The
    # result may be the very list that is collated, as for strings, so that must be another.
    own_samples = samples.copy()
    samples.clear()
    return default_collate_with(own_samples, _Row, _collate_rows)


@dataclasses.dataclass(slots=True)
class _Row:
    column: torch.Tensor
    number: int


#: A batch's large tensors, in dicts that follow the indices and keys of its first sample.
_Columns = torch.Tensor | dict[Any, Any] | None


def _columns_for(value: Any, count: int) -> _Columns:
    if type(value) in (tuple, list, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        columns = {key: _columns_for(item, count) for key, item in items}
        return {key: column for key, column in columns.items() if column is not None} or None
    tensor = _as_large_tensor(value)
    if tensor is None:
        return None
    storage = new_batch_storage(count * tensor.nbytes)
    return tensor.new_empty(0).set_(storage).view(count, *tensor.shape)


def _as_large_tensor(value: Any) -> torch.Tensor | None:
    if type(value) is np.ndarray and value.nbytes >= LARGE_BYTES and value.dtype.kind in "biufc":
        value = torch.as_tensor(value)
    if type(value) is not torch.Tensor or not is_dense_on_cpu(value) or value.requires_grad:
        return None
    return value if value.nbytes >= LARGE_BYTES else None


def _with_rows(value: Any, columns: _Columns, number: int) -> Any:
    """Return a copy of a sample, or of a part of one, whose tensors are in the columns' rows."""
    if isinstance(columns, torch.Tensor):
        tensor = _as_large_tensor(value)
        if tensor is None or tensor.dtype != columns.dtype or tensor.shape != columns.shape[1:]:
            return value
        columns[number].copy_(tensor)
        return _Row(columns, number)
    if columns is None or type(value) not in (tuple, list, dict):
        return value
    if type(value) is dict:
        return {key: _with_rows(item, columns.get(key), number) for key, item in value.items()}
    items = [_with_rows(item, columns.get(key), number) for key, item in enumerate(value)]
    return type(value)(items)


def _collate_rows(values: Sequence[Any]) -> Any:
    if all(type(value) is _Row for value in values):
        return values[0].column
    return data.default_collate([_as_tensor(value) for value in values])


def _as_tensor(value: Any) -> Any:
    if type(value) is _Row:
        return value.column[value.number]
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else value
