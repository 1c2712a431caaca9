"""Noticing that a resumed run has split its data in another way than the saved one.

`random_split` without a generator differs in each process. The lengths are equal all the same, so
the run would go on to train on what it had held out.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset, Subset

from lazyres.loading.concurrent import Concurrent
from lazyres.loading.seeded.ranks import group_rank

_CHECKED_INDICES = 256


def split_entries(dataset: Any) -> dict[str, Any]:
    """What a state has about the split. Nothing if there is none."""
    indices = _first_indices(dataset)
    if not indices:
        return {}
    checksum = xxhash.xxh3_64_hexdigest(repr(indices).encode())
    return {"split": checksum, "split_rank": group_rank() or 0}


def check_split(state: Mapping[str, Any], dataset: Any) -> None:
    """Only on the rank that saved the state, since each rank may have a `Subset` of its own."""
    present = split_entries(dataset)
    is_comparable = bool(present) and state.get("split_rank") == present["split_rank"]
    if is_comparable and state.get("split") != present["split"]:
        raise ValueError(
            "This state is from another split of the data, so held-out samples could enter "
            "training. Make the split repeat, as in random_split(dataset, lengths, "
            "generator=torch.Generator().manual_seed(0)). If the new split is meant, start afresh "
            f"with set_epoch({state['epoch']})."
        )


def _first_indices(dataset: Any) -> list[str]:
    if isinstance(dataset, Concurrent):
        return _first_indices(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [index for part in dataset.datasets for index in _first_indices(part)]
    if isinstance(dataset, Subset):
        own = itertools.islice(dataset.indices, _CHECKED_INDICES)
        return [*map(format, own), *_first_indices(dataset.dataset)]
    return []
