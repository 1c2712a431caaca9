"""What a seeded loader must find out about a user's sampler or stream, and how it reads a sampler.

The loader never divides the data. It cannot know that the ranks hold the same dataset, and must not
ask them, since one rank may run a loader alone. It gives each rank a seed of its own instead. That
would lose samples where the user's code cuts a rank's share out of a common order, so such code is
looked for here.
"""

import copy
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils import data

from lazyres._loader.reseed import HeldRngState, StreamShuffling
from lazyres._loader.rng import Seed, with_own_draws

#: An epoch's indices for all ranks together.
WholeOrder = Sequence[Any] | NDArray[np.int64]

# Swapping the generators' states costs as much as reading a thousand indices, so a sampler is read
# in chunks. The first ones are small all the same, since an item may be a whole batch.
_FIRST_CHUNK = 64
_LARGEST_CHUNK = 1 << 14
# Items are rotated within chunks of this size, and not all at once, as a sampler may have no end.
_ROTATED_CHUNK = 1 << 16
# A sampler may count its epochs as it ends, so one that has a length is compared up to its end.
_COMPARED_WITH_LENGTH = 2_000_000
_COMPARED_WITHOUT_LENGTH = 4096

_KNOWN_TO_REPEAT = (
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
    tuple,
)
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# `get_rank`, `WORLD_SIZE` and `shard_id` count. `ranking` and a list of `shards` do not.
_RANK_NAME = re.compile(
    "(?<![a-z])(ranks?|replicas?|world|shard_(id|index)|process_(id|index)|num_(shards|processes))"
    "(?![a-z])"
)
# An attribute with such a name may equal the rank or the world size by chance.
_OTHER_NUMBERS_NAME = re.compile("epoch|seed|batch")


# Reading a sampler


def read(sampler: Any, seed: Seed) -> Iterator[Any]:
    """Return its items, with the global generators and its `generator` seeded while it runs."""
    if type(sampler) is data.RandomSampler:  # so that `generator=` does not change the order
        sampler = copy.copy(sampler)
        sampler.generator = None
    rng = HeldRngState([getattr(layer, "generator", None) for layer in layers_of(sampler)])
    rng.refresh()
    chunks = with_own_draws(lambda: _in_chunks(sampler), rng, seed)
    return itertools.chain.from_iterable(chunks)


def _in_chunks(sampler: Iterable[Any]) -> Iterator[list[Any]]:
    items = iter(sampler)
    size = _FIRST_CHUNK
    while True:
        lazy_chunk = itertools.islice(items, size)
        chunk = [item if type(item) is int else _as_it_is_now(item) for item in lazy_chunk]
        yield chunk
        if len(chunk) < size:
            return
        size = min(2 * size, _LARGEST_CHUNK)


def _as_it_is_now(item: Any) -> Any:
    """A batch sampler may fill the same list again and again, or yield a batch as an iterator."""
    if type(item) is list or hasattr(type(item), "__next__"):
        return list(item)
    return item


def whole_order(sampler: Any, seed: Seed) -> WholeOrder | None:
    """Return the order of `shuffle=True`, or what a `DistributedSampler` divides. Otherwise None.

    It is an array where it can be. torch's samplers make the same order, but then a list of it,
    which for ten million takes seconds and 400 MB.
    """
    if type(sampler) is data.DistributedSampler:
        length = len(sampler.dataset)  # type: ignore[arg-type]
        if not sampler.shuffle:
            return range(length)
        return _permutation(length, sampler.seed + sampler.epoch)
    if type(sampler) is data.RandomSampler and has_no_repeats(sampler):
        # As `RandomSampler` does, draw the permutation's seed from the seeded global generator.
        as_global = torch.Generator().manual_seed(seed[2])
        drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=as_global)
        return _permutation(len(sampler.data_source), int(drawn))[: len(sampler)]
    if isinstance(sampler, data.DistributedSampler):
        return _whole_order_of_subclass(sampler, seed)
    return None


def _permutation(length: int, seed: int) -> NDArray[np.int64]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(length, generator=generator, device="cpu").numpy()


def _whole_order_of_subclass(sampler: Any, seed: Seed) -> list[Any] | None:
    """Return the order that the subclass gives a lone rank, if it divides that as its base does.

    Lightning's wrapper of a user's sampler does.
    """
    alone = copy.copy(sampler)
    alone.num_replicas = 1
    alone.rank = 0
    alone.num_samples = len(alone.dataset)
    alone.total_size = alone.num_samples
    try:
        whole = list(read(alone, seed))
        share = list(read(sampler, seed))
    except (AssertionError, IndexError):  # it has other attributes that depend on the ranks
        return None
    ranks = sampler.num_replicas
    share_length = count_groups(len(whole), ranks, sampler.drop_last)
    usual_share = itertools.islice(itertools.cycle(whole), sampler.rank, None, ranks)
    return whole if share == list(itertools.islice(usual_share, share_length)) else None


def count_groups(items: int, size: int, drop_last: bool) -> int:
    """Return how many groups of `size` the items make, with or without a last one that is short."""
    return items // size if drop_last else (items + size - 1) // size


def rotated_by_rank(items: Iterator[Any]) -> Iterator[Any]:
    """Yield the same items, but let each rank start at another place in each long chunk of them."""
    while chunk := list(itertools.islice(items, _ROTATED_CHUNK)):
        start = len(chunk) * dist.get_rank() // dist.get_world_size()
        yield from chunk[start:]
        yield from chunk[:start]


# What kind of sampler it is


def layers_of(sampler: Any) -> list[Any]:
    """Return the sampler, and those inside it if it is a batch sampler or another wrapper."""
    inner = getattr(sampler, "sampler", None)
    if inner is None or inner is sampler:
        return [sampler]
    return [sampler, *layers_of(inner)]


def distributed_layer_of(sampler: Any) -> Any:
    """Return the `DistributedSampler`, or the like, that the sampler is or wraps, or else None."""
    return next((layer for layer in layers_of(sampler) if hasattr(layer, "num_replicas")), None)


def has_no_repeats(sampler: Any) -> bool:
    """Whether it is known to give each index at most once in an epoch, apart from padding."""
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) <= len(sampler.data_source)
    return type(sampler) in (data.SequentialSampler, data.DistributedSampler, range)


def epoch_of(sampler: Any) -> int | None:
    """Return what its `set_epoch` was last given, if it shows that."""
    epoch: Any = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
    return int(epoch) if hasattr(epoch, "__index__") else None


def is_repeatable(sampler: Any, seed: Seed) -> bool:
    """Whether it gives the same order twice for one seed."""
    if type(sampler) in _KNOWN_TO_REPEAT:
        return True
    if isinstance(sampler, Iterator) and not isinstance(sampler, data.Sampler):
        return False  # trying would use it up
    trial = copy.copy(sampler)  # an epoch of the real one may be under way
    count = _COMPARED_WITH_LENGTH if isinstance(sampler, Sized) else _COMPARED_WITHOUT_LENGTH

    def order_as_text() -> str:
        batches = (item if type(item) is list else [item] for item in read(trial, seed))
        indices = itertools.chain.from_iterable(batches)
        return repr(list(itertools.islice(indices, count)))

    return order_as_text() == order_as_text()


def shuffles_by_itself(sampler: Any) -> bool:
    """Whether it may draw its order from something that the loader's seed does not reach."""
    for layer in layers_of(sampler):
        if hasattr(layer, "set_epoch"):
            return True
        for name, value in getattr(layer, "__dict__", {}).items():
            if name != "generator" and isinstance(value, _GENERATOR_TYPES):
                return True
    return False


# Whether the user's code takes a share by rank


def group_rank() -> int | None:
    """Return this process's rank, or None unless it is one of several in a process group."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank()
    return None


def takes_a_share(sampler: Any, dataset_length: int | None) -> bool:
    """Whether a hand-made sampler seems to cut this rank's share out of a common order.

    `torch.randperm(n)[rank::world_size]` loses samples unless all ranks have the same seed.
    """
    for layer in layers_of(sampler):
        if dataset_length and isinstance(layer, Sized) and len(layer) >= dataset_length:
            continue  # it gives as many samples as there are, so that is no share
        if _knows_its_rank(layer):
            return True
    return False


def needs_common_seed(stream: data.IterableDataset[Any]) -> bool:
    """Whether the stream shuffles with a global generator, and takes a share by rank.

    If it shuffles first, the shares fit together only when all ranks have the same seed.
    """
    shuffling = StreamShuffling(stream)
    if not shuffling.uses_global_generator():
        return False
    if any(_names_a_rank(function.co_names) for function in shuffling.functions):
        return True
    return any(_knows_its_rank(each) for each in shuffling.streams)


def _knows_its_rank(iterable: object) -> bool:
    """Whether it names a rank, in an attribute or in `__iter__`, or holds this rank's numbers."""
    attributes = getattr(iterable, "__dict__", {})
    names = list(attributes)
    code = getattr(getattr(iterable, "__iter__", None), "__code__", None)
    if code is not None:
        names += [*code.co_names, *code.co_freevars, *code.co_varnames, *code.co_cellvars]
    if _names_a_rank(names):
        return True
    numbers = set()
    for name, value in attributes.items():
        if type(value) is int and not _OTHER_NUMBERS_NAME.search(name):
            numbers.add(value)
    return dist.get_rank() in numbers and dist.get_world_size() in numbers


def _names_a_rank(names: Iterable[str]) -> bool:
    return _RANK_NAME.search(" ".join(names).lower()) is not None
