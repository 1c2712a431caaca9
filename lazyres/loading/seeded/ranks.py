"""Which rank this is, and whether a user's sampler or stream takes a share by rank itself.

The loader never divides the data. It cannot know that the ranks hold the same dataset, and must not
ask them, since one rank may run a loader alone. It gives each rank a seed of its own instead.
"""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lazyres.loading.seeded import samplers

# `get_rank`, `WORLD_SIZE` and `shard_id` count. `ranking` and a list of `shards` do not.
_RANK_NAME = re.compile(
    "(?<![a-z])(ranks?|replicas?|world|shard_(id|index)|process_(id|index)|num_(shards|processes))"
    "(?![a-z])"
)
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
# Not all of them, since a sampler may have no end.
_ROTATED_ITEMS = 1 << 16


def group_rank() -> int | None:
    """None unless this process is one of several in a process group."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank()
    return None


def dealer_of(sampler: Any) -> Any:
    """The `DistributedSampler`, or the like, that the sampler is or wraps. Otherwise None."""
    for part in samplers.parts(sampler):
        if hasattr(part, "num_replicas"):
            return part
    return None


def takes_a_share(sampler: Any, dataset_length: int | None) -> bool:
    """Whether a hand-made sampler seems to cut this rank's share out of a common order.

    `torch.randperm(n)[rank::world_size]` loses samples unless all ranks have the same seed.
    """
    for part in samplers.parts(sampler):
        is_whole = dataset_length and isinstance(part, Sized) and len(part) >= dataset_length
        if not is_whole and knows_its_rank(part):
            return True
    return False


def names_a_rank(names: Iterable[str]) -> bool:
    return _RANK_NAME.search(" ".join(names).lower()) is not None


def knows_its_rank(iterable: Any) -> bool:
    """Whether it names a rank, in an attribute or in `__iter__`, or holds this rank's numbers."""
    attributes = getattr(iterable, "__dict__", {})
    names = list(attributes)
    code = getattr(getattr(iterable, "__iter__", None), "__code__", None)
    if code is not None:
        names += [*code.co_names, *code.co_freevars, *code.co_varnames, *code.co_cellvars]
    if names_a_rank(names):
        return True
    numbers = {
        value
        for name, value in attributes.items()
        if type(value) is int and not re.search("epoch|seed|batch", name)
    }
    return {dist.get_rank(), dist.get_world_size()} <= numbers


def shuffles_by_itself(sampler: Any) -> bool:
    """Whether it may draw its order from something that the loader's seed does not reach."""
    for part in samplers.parts(sampler):
        if hasattr(part, "set_epoch"):
            return True
        for name, value in getattr(part, "__dict__", {}).items():
            if name != "generator" and isinstance(value, _GENERATORS):
                return True
    return False


def rotated(items: Iterator[Any]) -> Iterator[Any]:
    """The same items, but each rank starts at another place in each long piece of them."""
    while piece := list(itertools.islice(items, _ROTATED_ITEMS)):
        start = len(piece) * dist.get_rank() // dist.get_world_size()
        yield from piece[start:] + piece[:start]
