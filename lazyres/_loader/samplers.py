"""Reading a user's sampler so that its order depends on the seed and the epoch alone.

Which rank this is, and whether a user's sampler or stream takes a share by rank itself.

The loader never divides the data. It cannot know that the ranks hold the same dataset, and must not
ask them, since one rank may run a loader alone. It gives each rank a seed of its own instead.
"""

import copy
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from lazyres._loader.reseed import HeldRngState
from lazyres._loader.rng import Seed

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
    for part in parts(sampler):
        if hasattr(part, "num_replicas"):
            return part
    return None


def takes_a_share(sampler: Any, dataset_length: int | None) -> bool:
    """Whether a hand-made sampler seems to cut this rank's share out of a common order.

    `torch.randperm(n)[rank::world_size]` loses samples unless all ranks have the same seed.
    """
    for part in parts(sampler):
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
    for part in parts(sampler):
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


_REPEATABLE = (
    *(data.SequentialSampler, data.RandomSampler, data.DistributedSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler, range, list, tuple),
)
# Swapping the generators' states costs as much as reading a thousand indices. The first pieces are
# small all the same, since an item may be a whole batch.
_FIRST_PIECE, _LARGEST_PIECE = 64, 1 << 14
# A sampler may count its epochs as it ends, so one that has an end is tried up to there.
_TRIED_WITH_LENGTH, _TRIED_WITHOUT = 2_000_000, 4096


def read(sampler: Any, seed: Seed) -> Iterator[Any]:
    """Its items, with the global generators and its `generator` seeded while it runs."""
    if type(sampler) is data.RandomSampler:  # the same order with `generator=` as without
        sampler = copy.copy(sampler)
        sampler.generator = None
    return itertools.chain.from_iterable(_pieces(sampler, seed))


def _pieces(sampler: Any, seed: Seed) -> Iterator[list[Any]]:
    rng = HeldRngState([getattr(part, "generator", None) for part in parts(sampler)])
    rng.refresh()
    items, inside, size = None, None, _FIRST_PIECE
    while True:
        outside = rng.save()
        try:
            rng.restore(inside) if inside else rng.start(seed)
            items = iter(sampler) if items is None else items
            # A batch sampler may fill and yield the same list again and again.
            piece = itertools.islice(items, size)
            copied = [item[:] if type(item) is list else item for item in piece]
            inside = rng.save()
        finally:
            rng.restore(outside)
        yield copied
        if len(copied) < size:
            return
        size = min(2 * size, _LARGEST_PIECE)


def parts(sampler: Any) -> list[Any]:
    """The sampler, and the one inside it if it is a batch sampler or another wrapper."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None or inner is sampler else [sampler, *parts(inner)]


def has_no_repeats(sampler: Any) -> bool:
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) <= len(sampler.data_source)
    return type(sampler) in (data.SequentialSampler, data.DistributedSampler, range)


def epoch_of(sampler: Any) -> int | None:
    """What its `set_epoch` was last given, if it shows that."""
    epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return int(epoch) if hasattr(epoch, "__index__") else None  # type: ignore[arg-type]


def is_repeatable(sampler: Any, seed: Seed) -> bool:
    """Whether it gives the same order twice. A copy is tried, since the epoch may be under way."""
    if type(sampler) in _REPEATABLE:
        return True
    if isinstance(sampler, Iterator) and not isinstance(sampler, data.Sampler):
        return False  # trying would use it up
    trial = copy.copy(sampler)
    count = _TRIED_WITH_LENGTH if isinstance(sampler, Sized) else _TRIED_WITHOUT

    def order() -> str:
        batches = (item if type(item) is list else [item] for item in read(trial, seed))
        return repr(list(itertools.islice(itertools.chain.from_iterable(batches), count)))

    return order() == order()


def whole_order(sampler: Any, seed: Seed) -> Any:
    """The order of `shuffle=True`, or that a `DistributedSampler` deals out. None for any other.

    It is an array where it can be. torch's samplers make the same order, but then a list of it,
    which for ten million takes seconds and 400 MB.
    """
    generator, kind = torch.Generator(), type(sampler)
    if kind is data.DistributedSampler and not sampler.shuffle:
        return range(len(sampler.dataset))
    if kind is data.DistributedSampler:
        generator.manual_seed(sampler.seed + sampler.epoch)
        return torch.randperm(len(sampler.dataset), generator=generator, device="cpu").numpy()
    if kind is data.RandomSampler and has_no_repeats(sampler):
        drawn = torch.empty((), dtype=torch.int64, device="cpu")
        generator.manual_seed(int(drawn.random_(generator=generator.manual_seed(seed[2]))))
        order = torch.randperm(len(sampler.data_source), generator=generator, device="cpu")
        return order.numpy()[: len(sampler)]
    if not isinstance(sampler, data.DistributedSampler):
        return None
    single: Any = copy.copy(sampler)
    single.num_replicas, single.rank = 1, 0
    single.num_samples = single.total_size = len(single.dataset)
    try:  # a subclass, such as Lightning's wrapper of a user's sampler, may deal in the same way
        whole, own = list(read(single, seed)), list(read(sampler, seed))
    except (AssertionError, IndexError):
        return None
    ranks = sampler.num_replicas
    dealt = itertools.islice(itertools.cycle(whole), sampler.rank, None, ranks)
    count = (len(whole) + (0 if sampler.drop_last else ranks - 1)) // ranks
    return whole if own == list(itertools.islice(dealt, count)) else None
