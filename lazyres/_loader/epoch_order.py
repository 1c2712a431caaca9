"""One epoch's batches for one rank, from some position on, with a seed for each sample.

In a `Position`, `start` counts all ranks' samples before the number of ranks last changed, and
`taken` each rank's samples since then.

Stored states and recorded batches rely on the orders, seeds and checksums here never changing.
"""

import array
import collections
import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lazyres._loader import samplers
from lazyres._loader.position import Position
from lazyres._loader.request import BatchRequest
from lazyres._loader.rng import Seed
from lazyres._stored import stored

#: An index, and how often it has come before in the epoch. Both go into the sample's seed. A plain
#: tuple, since each sample has one.
Occurrence = tuple[Any, int]
Batches = Iterator[list[Occurrence]]

# So many of an order's first items tell it from another.
_CHECKED_ITEMS = 256
# A table of counts for more indices than this would take over 512 MB.
_LONGEST_TABLE = 1 << 27
# A resumed epoch counts the indices that it skips in pieces of this size, which NumPy adds up.
_SKIPPED_AT_ONCE = 1 << 16
# A DistributedSampler adds the epoch to its seed, so seed 1 must not be seed 0 an epoch later.
_SEED_SPACING = 1_000_003


@stored
@dataclasses.dataclass
class BatchSharding:
    """How Accelerate divides an epoch's batches among the ranks."""

    #: Turns all batches into this rank's.
    select: Callable[[Batches], Batches]
    #: How many batches all ranks together use in a training step.
    batches_per_step: int


@stored
@dataclasses.dataclass
class Batching:
    """Where a loader's batches come from."""

    sampler: Any
    #: None if the sampler yields whole batches.
    size: int | None
    drop_last: bool
    #: The dataset's, if it has one.
    length: int | None = None
    #: Whether a framework divides what the loader reads, so that all ranks must read the same.
    is_common: bool = False
    sharding: BatchSharding | None = None
    #: From `skip_first_batches`. It counts from the epoch's start, whatever position is loaded.
    skipped_batches: int | None = None
    #: Whether the sampler is a `DistributedSampler` that Lightning made, without the user's seed.
    lacks_seed: bool = False

    def rank(self) -> int | None:
        """Return the rank that goes into the seeds, or None if they are the same on all ranks."""
        return None if self.is_common else samplers.group_rank()


class _OrderStep(NamedTuple):
    batch: list[Occurrence]
    #: What the position's `taken` will be once the training loop has this batch.
    taken: int


class EpochOrder:
    """The rest of an epoch from a saved position, less what Accelerate skips or gives others."""

    def __init__(self, batching: Batching, seed: int, saved: Position) -> None:
        self._batching = batching
        self._seed = seed
        if batching.skipped_batches is not None:
            saved = dataclasses.replace(saved, start=0, taken=0, batches=0)
        self._pass = _SamplerPass(batching, seed, saved)
        #: The first of this rank's indices in the epoch, wherever it is resumed.
        self.first_indices = self._pass.first_indices
        #: Where this order begins.
        self.position = self._pass.position

        self._steps = self._pass.steps
        if batching.sharding is not None:
            self._steps = self._this_ranks_steps(batching.sharding)
        for step in itertools.islice(self._steps, batching.skipped_batches or 0):
            batches = self.position.batches + 1
            self.position = dataclasses.replace(self.position, taken=step.taken, batches=batches)

    def requests(self, spares: Sequence[Any]) -> Iterator[BatchRequest]:
        """Yield the batches that no earlier call has yielded, with their seeds.

        `spares` are the indices that may replace a bad sample.
        """
        key = self._pass.seed_key
        for batch, taken in self._steps:
            request = BatchRequest([index for index, _ in batch])
            request.seeds = [seed_for(*key, _plain(index), count) for index, count in batch]
            request.batch_seed = seed_for(*key, "batch", request.seeds[:1])
            request.collate_seed = seed_for(request.batch_seed)
            request.taken = taken
            request.spares = spares
            yield request

    def batches_left(self) -> int | None:
        """Return how many batches this order has. None if the sampler has no length."""
        batching = self._batching
        sampler = batching.sampler
        position = self.position
        if not hasattr(sampler, "__len__"):
            return None
        length = len(sampler)
        if not batching.size:
            sizes = (len(list(batch)) for batch in self._pass.read_sampler())
            ends = itertools.accumulate(sizes)
            done = itertools.takewhile(lambda end: end <= position.taken, ends)
            return length - len(list(done))
        if position.start:  # a DistributedSampler's order was divided anew, among other ranks
            undivided = max(len(sampler.dataset) - position.start, 0)  # less than 0 after padding
            length = samplers.count_groups(undivided, position.ranks, sampler.drop_last)
        return samplers.count_groups(length - position.taken, batching.size, batching.drop_last)

    def _this_ranks_steps(self, sharding: BatchSharding) -> Iterator[_OrderStep]:
        start = self._pass.position
        first_steps: list[_OrderStep] = []
        if start.taken:
            # Accelerate pads the last training step with samples of the first, so it must see them.
            epochs_start = dataclasses.replace(start, taken=0)
            from_zero = _SamplerPass(self._batching, self._seed, epochs_start)
            first_steps += itertools.islice(from_zero.steps, sharding.batches_per_step)
        return _selected(sharding, first_steps, self._pass.steps, start.taken)


class _SamplerPass:
    """One pass over the sampler, for this rank, from a saved position on.

    The sampler's first items are read at once, to check them against the position. The rest is
    read as it is needed.
    """

    #: The saved position, brought up to date with this order and the present number of ranks.
    position: Position
    first_indices: list[Any]

    def __init__(self, batching: Batching, seed: int, saved: Position) -> None:
        self._batching = batching
        self._sampler = batching.sampler
        self._distributed = samplers.distributed_layer_of(batching.sampler)
        self._rank_count: int = getattr(self._distributed, "num_replicas", 1)
        rank = batching.rank()
        if saved.order and saved.rank is None:
            rank = None  # the epoch began with one order for all ranks, and ends with it

        #: What each seed of the epoch is derived from.
        self.seed_key: tuple[object, ...] = (seed, saved.epoch)
        self._order_seed = seed_for(*self.seed_key, "order")
        self._is_rotated = False
        if rank and self._distributed is None:
            self._differ_from_other_ranks(rank)

        whole = self._whole_order(seed, saved) if batching.size else None
        if whole is None:
            batches = self._batches_from_sampler(saved, rank)
        else:
            batches = self._batches_from_whole_order(whole, saved, rank)
        self.steps = _as_steps(batches, self.position.taken)

    def _differ_from_other_ranks(self, rank: int) -> None:
        """Give this rank its own draws, and its own order unless the sampler takes a share of one.

        A sampler that shuffles with its own generator ignores our seed. Each rank then starts at
        another place in its order.
        """
        self.seed_key += rank_key(rank)
        if not samplers.takes_a_share(self._sampler, self._batching.length):
            self._order_seed = seed_for(*self.seed_key, "order")
            self._is_rotated = samplers.shuffles_by_itself(self._sampler)

    def read_sampler(self) -> Iterator[Any]:
        """Return the sampler's items from the epoch's start."""
        items = samplers.read(self._sampler, self._order_seed)
        return samplers.rotated_by_rank(items) if self._is_rotated else items

    def _whole_order(self, seed: int, saved: Position) -> samplers.WholeOrder | None:
        if not self._batching.lacks_seed:
            return samplers.whole_order(self._sampler, self._order_seed)
        if saved.order:
            # 0.1.0 left Lightning's order as it was. An epoch that began there ends in that order.
            unseeded = samplers.whole_order(self._sampler, self._order_seed)
            if unseeded is not None and _checksum(unseeded) == saved.order:
                return unseeded
        sampler = copy.copy(self._sampler)
        sampler.seed = (sampler.seed + seed * _SEED_SPACING) % (1 << 63)
        return samplers.whole_order(sampler, self._order_seed)

    def _batches_from_whole_order(
        self, whole: samplers.WholeOrder, saved: Position, rank: int | None
    ) -> Batches:
        """With the order of all ranks known, the rest can be divided among any number of them."""
        head = list(itertools.islice(whole, _CHECKED_ITEMS))
        share = head[getattr(self._sampler, "rank", 0) :: self._rank_count]
        self.first_indices = [_plain(index) for index in share]
        if self._distributed is not None:
            rank = None  # all ranks have the same state
        self._resume(saved, _checksum(head), rank, can_divide_anew=True)
        return _in_batches(self._batching, self._share_of(whole))

    def _batches_from_sampler(self, saved: Position, rank: int | None) -> Batches:
        items = self.read_sampler()
        head = list(itertools.islice(items, _CHECKED_ITEMS))
        items = itertools.chain(head, items)
        self.first_indices = head if self._batching.size else list(itertools.chain(*head))
        if self._distributed is not None and self._rank_count == 1:
            rank = None  # all ranks have the same state
        self._resume(saved, _checksum(self.first_indices), rank, can_divide_anew=False)
        if self._rank_count > 1 and not samplers.has_no_repeats(self._distributed):
            # The sampler may give two ranks one index, which they should augment differently.
            self.seed_key += (getattr(self._distributed, "rank", 0),)

        if self._batching.size:
            return _in_batches(self._batching, self._counted(items, skip=self.position.taken))
        if saved.rank is not None:
            self._resume_by_batch_count(saved, rank)
        return _rest_of_own_batches(self._batching, items, skip=self.position.taken)

    def _resume(self, saved: Position, order: str, rank: int | None, can_divide_anew: bool) -> None:
        """Set `position`. Raise if the epoch cannot go on from `saved` in this order."""
        self.position = dataclasses.replace(saved, order=order, ranks=self._rank_count, rank=rank)
        if not saved.is_mid_epoch:
            return
        # Lightning saves only rank 0's state. Rank 0 then checks its order for all.
        is_same_order = saved.order == order or _is_of_another_rank(saved, rank)
        ranks_have_changed = saved.ranks != self._rank_count
        is_divided_anew = ranks_have_changed or saved.start > 0
        if not is_same_order or (is_divided_anew and not can_divide_anew):
            raise ValueError(
                f"The sampler's order for epoch {saved.epoch} is not the one that the state was "
                "saved in. Use the same sampler. Unless it is a DistributedSampler, also use as "
                "many ranks. set_epoch goes on with another epoch."
            )
        if ranks_have_changed:
            start = saved.start + saved.taken * saved.ranks
            self.position = dataclasses.replace(self.position, start=start, taken=0)

    def _resume_by_batch_count(self, saved: Position, rank: int | None) -> None:
        """Under a batch sampler, all ranks have had as many batches, but maybe of other sizes."""
        done = itertools.islice(self.read_sampler(), saved.batches)
        taken = sum(len(list(batch)) for batch in done)
        if _is_of_another_rank(saved, rank):
            self.position = dataclasses.replace(self.position, taken=taken)
        elif taken != saved.taken:
            raise ValueError(
                f"The batch sampler's batches for epoch {saved.epoch} have other sizes than "
                "when the state was saved, so the ranks cannot tell where to go on. Keep the "
                "sizes until the epoch ends. set_epoch goes on with another epoch."
            )

    def _share_of(self, whole: samplers.WholeOrder) -> Iterator[Occurrence]:
        """Return this rank's share of what is left, padded or cut as `DistributedSampler` does."""
        start = self.position.start
        ranks = self.position.ranks
        length = len(whole)
        left = max(length - start, 0)
        missing = 0 if getattr(self._sampler, "drop_last", False) else -left % ranks
        padding = [whole[start + i % left] for i in range(missing)]
        # Both are places in `whole` followed by `padding`.
        first = start + self.position.taken * ranks + getattr(self._sampler, "rank", 0)
        stop = start + (left + missing) // ranks * ranks

        if not samplers.has_no_repeats(self._sampler):
            of_all_ranks = self._counted(itertools.chain(whole, padding), skip=first)
            return itertools.islice(of_all_ranks, 0, max(stop - first, 0), ranks)

        # Only the padding repeats an index, so the indices before `first` need not be counted.
        def occurrences() -> Iterator[Occurrence]:
            for place in range(first, stop, ranks):
                if place < length:
                    yield int(whole[place]), 0
                else:
                    place_in_padding = place - length
                    yield int(padding[place_in_padding]), 1 + place_in_padding // left

        return occurrences()

    def _counted(self, indices: Iterator[Any], skip: int) -> Iterator[Occurrence]:
        """Return the indices after the first `skip`, each with how often it has come before."""
        if samplers.has_no_repeats(self._sampler):
            return zip(itertools.islice(indices, skip, None), itertools.repeat(0))
        counter = _IndexCounter(self._batching.length)
        skipped = itertools.islice(indices, skip)
        while chunk := list(itertools.islice(skipped, _SKIPPED_AT_ONCE)):
            counter.count_all(chunk)
        return map(counter.count, indices)


class _IndexCounter:
    """Counts how often each index has come.

    The dataset's own indices are counted in an array, as a dict of ten million would take 600 MB.
    """

    def __init__(self, dataset_length: int | None) -> None:
        table_length = min(dataset_length or 0, _LONGEST_TABLE)
        self._table = array.array("I", [0]) * table_length
        self._others: collections.Counter[str] = collections.Counter()

    def count(self, index: Any) -> Occurrence:
        key = index if type(index) is int else _plain(index)  # saves a call for each sample
        if type(key) is int and 0 <= key < len(self._table):
            earlier = self._table[key]
            self._table[key] = earlier + 1
        else:
            text = repr(key)
            earlier = self._others[text]
            self._others[text] = earlier + 1
        return index, earlier

    def count_all(self, indices: list[Any]) -> None:
        are_ints = set(map(type, indices)) == {int}
        if are_ints and min(indices) >= 0 and max(indices) < len(self._table):
            np.add.at(np.frombuffer(self._table, np.uintc), indices, np.uintc(1))
        else:
            for index in indices:
                self.count(index)


def seed_for(*key: object) -> Seed:
    """Return a seed that depends on the `repr` of `key` alone."""
    bits = xxhash.xxh3_128_intdigest(repr(key).encode())
    python_seed = bits >> 64
    numpy_seed = (bits >> 32) & 0xFFFFFFFF
    torch_seed = (bits & 0xFFFFFFFF) | ((bits >> 98) << 32)  # the lowest 32 and the top 30 bits
    return python_seed, numpy_seed, torch_seed


def rank_key(rank: int | None) -> tuple[object, ...]:
    """Return what a rank adds to its seeds' keys. Rank 0 adds nothing, like a lone process."""
    return ("rank", rank) if rank else ()


# These generators are no methods. One that its object keeps would be in a cycle with it, and the
# order of an epoch that ended with `break` would stay in memory until a full collection.


def _in_batches(batching: Batching, occurrences: Iterator[Occurrence]) -> Batches:
    while chunk := list(itertools.islice(occurrences, batching.size)):
        if len(chunk) == batching.size or not batching.drop_last:
            yield chunk


def _rest_of_own_batches(
    batching: Batching, batches: Iterable[Iterable[Any]], skip: int
) -> Batches:
    """Yield a batch sampler's own batches, less the first `skip` samples."""
    counter = _IndexCounter(batching.length)
    for indices in batches:
        batch = [counter.count(index) for index in indices]
        if skip == 0 or len(batch) > skip:
            yield batch[skip:]
        skip = max(skip - len(batch), 0)


def _selected(
    sharding: BatchSharding, first_steps: list[_OrderStep], steps: Iterator[_OrderStep], start: int
) -> Iterator[_OrderStep]:
    """Yield this rank's share of `steps`, which begin after `start` samples.

    Here `taken` counts the samples of all ranks, so a resumed run may have more or fewer.
    """
    taken = start

    def all_batches() -> Batches:
        nonlocal taken
        for step in first_steps:
            yield step.batch
        for step in steps:
            taken = step.taken
            yield step.batch

    for batch in sharding.select(all_batches()):
        if taken > start:  # or else it is one of `first_steps`
            yield _OrderStep(batch, taken)


def _as_steps(batches: Batches, taken: int) -> Iterator[_OrderStep]:
    for batch in batches:
        taken += len(batch)
        yield _OrderStep(batch, taken)


def _is_of_another_rank(saved: Position, rank: int | None) -> bool:
    return saved.rank is not None and saved.rank != (rank or 0)


def _checksum(indices: Iterable[Any]) -> str:
    first = [_plain(index) for index in itertools.islice(indices, _CHECKED_ITEMS)]
    return xxhash.xxh3_64_hexdigest(repr(first).encode())


def _plain(index: Any) -> Any:
    """Return an index without NumPy's and torch's types, whose `repr` changes between versions."""
    if type(index) is int:
        return index
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [_plain(part) for part in index]
    if hasattr(index, "__index__"):
        return operator.index(index)
    return index
