"""Which part of a `ConcatDataset` a sample comes from.

It may have thousands, each with transforms and generators of its own. A sample can only change
those of its part, so no other needs to be seeded or watched.
"""

import bisect
import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def has_parts(dataset: Any) -> bool:
    while _reads_like(dataset, Subset):
        dataset = dataset.dataset
    return _reads_like(dataset, ConcatDataset)


def part_of(dataset: Any, index: Any) -> Any:
    """The innermost dataset that `dataset[index]` is known to read."""
    try:
        while True:
            if _reads_like(dataset, Subset):
                index = dataset.indices[operator.index(index)]
                dataset = dataset.dataset
            elif _reads_like(dataset, ConcatDataset):
                index = range(len(dataset))[operator.index(index)]
                number = bisect.bisect_right(dataset.cumulative_sizes, index)
                if number > 0:
                    index -= dataset.cumulative_sizes[number - 1]
                dataset = dataset.datasets[number]
            else:
                return dataset
    except (TypeError, LookupError):  # a list of indices, or one for which the dataset will raise
        return dataset


def _reads_like(dataset: Any, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__
