"""One epoch's batches for one rank, from some position on, with a seed for each sample."""

import array
import collections
import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from lazyres._loader import samplers
from lazyres._loader import samplers as ranks
from lazyres._loader.position import Position
from lazyres._loader.request import SeededIndices
from lazyres._loader.rng import Seed
from lazyres._stored import stored

#: An index, and how often it has come before in the epoch.
Draw = tuple[Any, int]
#: A batch, and the position's `taken` once the training loop has it.
Step = tuple[list[Draw], int]

_CHECKED_INDICES = 256
_LONGEST_TABLE = 1 << 27
# A DistributedSampler adds the epoch to its seed, so seed 1 must not be seed 0 an epoch later.
_SEED_SPACING = 1_000_003


def seed_for(*key: Any) -> Seed:
    """Stored states rely on this never changing."""
    bits = xxhash.xxh3_128_intdigest(repr(key).encode())
    return bits >> 64, bits >> 32 & 0xFFFFFFFF, bits & 0xFFFFFFFF | bits >> 98 << 32


def count_parts(total: int, size: int, drop_last: bool) -> int:
    return total // size if drop_last else -(-total // size)


def rank_key(rank: int | None) -> tuple[Any, ...]:
    """What a rank adds to its seeds. Rank 0 adds nothing, so it equals a process on its own."""
    return ("rank", rank) if rank else ()


@dataclasses.dataclass
class Sharing:
    """How Accelerate divides an epoch's batches among the ranks."""

    #: Turns all batches into this rank's.
    select: Callable[[Iterator[list[Draw]]], Iterator[list[Draw]]]
    #: How many batches all ranks together use in a step.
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
    sharing: Sharing | None = None
    #: From `skip_first_batches`. It counts from the epoch's start, whatever position is loaded.
    skipped_batches: int | None = None
    #: Whether the sampler is a `DistributedSampler` that Lightning made, without the user's seed.
    lacks_seed: bool = False

    def rank(self) -> int | None:
        return None if self.is_common else ranks.group_rank()


class Order:
    """The sampler's first indices are read at once, and the rest as it is needed."""

    #: Where this order begins.
    position: Position

    def __init__(self, batching: Batching, seed: int, position: Position) -> None:
        self._batching = batching
        self._seed = seed
        if batching.skipped_batches is not None:
            position = dataclasses.replace(position, start=0, taken=0, batches=0)
        steps = self._steps(position)
        if batching.sharing is not None:
            steps = self._shared_out(steps, batching.sharing)
        for _, taken in itertools.islice(steps, batching.skipped_batches or 0):
            count = self.position.batches + 1
            self.position = dataclasses.replace(self.position, taken=taken, batches=count)
        self.batches = self._with_seeds(steps)

    def _steps(self, saved: Position) -> Iterator[Step]:
        batching = self._batching
        sampler = batching.sampler
        dealer = ranks.dealer_of(sampler)
        rank_count = getattr(dealer, "num_replicas", 1)
        rank = batching.rank()
        if saved.order and saved.rank is None:
            rank = None  # the epoch began with one order for all ranks, and ends with it

        self._key: tuple[Any, ...] = self._seed, saved.epoch
        order_seed = seed_for(*self._key, "order")
        is_rotated = False
        if rank and dealer is None:
            self._key += rank_key(rank)
            if not ranks.takes_a_share(sampler, batching.length):
                order_seed = seed_for(*self._key, "order")
                is_rotated = ranks.shuffles_by_itself(sampler)

        def read() -> Iterator[Any]:
            items = samplers.read(sampler, order_seed)
            return ranks.rotated(items) if is_rotated else items

        whole = self._whole_order(order_seed, saved) if batching.size else None
        items = read() if whole is None else iter(whole)
        head = list(itertools.islice(items, _CHECKED_INDICES))
        items = itertools.chain(head, items)
        #: The first of this rank's indices, wherever the epoch is resumed.
        self.first_indices = head if batching.size else list(itertools.chain(*head))
        if whole is not None:
            share = head[getattr(sampler, "rank", 0) :: rank_count]
            self.first_indices = [_plain(index) for index in share]
        if dealer is not None and (whole is not None or rank_count == 1):
            rank = None  # all ranks have the same state
        present = dataclasses.replace(
            saved, order=self._checksum(head), ranks=rank_count, rank=rank
        )
        self.position = self._checked(saved, present, can_deal=whole is not None)
        if whole is not None:
            return self._numbered(self._in_batches(self._dealt(whole, sampler)))
        if rank_count > 1 and not samplers.has_no_repeats(dealer):
            # It may give two ranks one index, so that they augment it differently.
            self._key += (getattr(dealer, "rank", 0),)
        if batching.size:
            return self._numbered(self._in_batches(self._counted(items, self.position.taken)))
        if saved.rank is not None:
            taken = sum(len(list(batch)) for batch in itertools.islice(read(), saved.batches))
            if _is_of_another_rank(saved, rank):
                # That rank has had as many batches as this one, but maybe of other sizes.
                self.position = dataclasses.replace(self.position, taken=taken)
            elif taken != saved.taken:
                raise ValueError(
                    f"The batch sampler's batches for epoch {saved.epoch} have other sizes than "
                    "when the state was saved, so the ranks cannot tell where to go on. Keep the "
                    "sizes until the epoch ends. set_epoch goes on with another epoch."
                )
        self._read = read
        return self._numbered(self._cut(items))

    def _whole_order(self, order_seed: Seed, saved: Position) -> Any:
        sampler = self._batching.sampler
        if not self._batching.lacks_seed:
            return samplers.whole_order(sampler, order_seed)
        if saved.order:
            # The first release with seeds left Lightning's order as it was. Its epoch ends in it.
            whole = samplers.whole_order(sampler, order_seed)
            if self._checksum(whole) == saved.order:
                return whole
        sampler = copy.copy(sampler)
        sampler.seed = (sampler.seed + self._seed * _SEED_SPACING) % (1 << 63)
        return samplers.whole_order(sampler, order_seed)

    def batches_left(self) -> int | None:
        """How many batches this order has. None if only reading it would tell."""
        batching, position = self._batching, self.position
        if not hasattr(batching.sampler, "__len__"):
            return None
        share = len(batching.sampler)
        if not batching.size:
            ends = itertools.accumulate(len(list(batch)) for batch in self._read())
            done = itertools.takewhile(lambda end: end <= position.taken, ends)
            return share - len(list(done))
        if position.start:  # only a DistributedSampler's order is dealt anew
            undealt = len(batching.sampler.dataset) - position.start
            share = count_parts(undealt, position.ranks, batching.sampler.drop_last)
        return count_parts(share - position.taken, batching.size, batching.drop_last)

    def _checksum(self, head: Iterable[Any]) -> str:
        indices = head if self._batching.size else itertools.chain.from_iterable(head)
        first = [_plain(index) for index in itertools.islice(indices, _CHECKED_INDICES)]
        return xxhash.xxh3_64_hexdigest(repr(first).encode())

    def _checked(self, saved: Position, present: Position, can_deal: bool) -> Position:
        if not saved.start + saved.taken:
            return present
        # Lightning saves only rank 0's state. Rank 0 checks its order for all.
        is_same_order = saved.order == present.order or _is_of_another_rank(saved, present.rank)
        is_dealt_anew = saved.ranks != present.ranks or saved.start
        if not is_same_order or (is_dealt_anew and not can_deal):
            raise ValueError(
                f"The sampler's order for epoch {saved.epoch} is not the one that the state was "
                "saved in. Use the same sampler. Unless it is a DistributedSampler, also use as "
                "many ranks. set_epoch goes on with another epoch."
            )
        if saved.ranks == present.ranks:
            return present
        return dataclasses.replace(present, start=saved.start + saved.taken * saved.ranks, taken=0)

    def _numbered(self, batches: Iterator[list[Draw]]) -> Iterator[Step]:
        taken = self.position.taken
        for draws in batches:
            taken += len(draws)
            yield draws, taken

    def _shared_out(self, steps: Iterator[Step], sharing: Sharing) -> Iterator[Step]:
        """This rank's batches. `taken` counts all ranks' samples, so their number may change."""
        start = taken = self.position.taken
        first_step: list[Step] = []
        if start:
            # Accelerate pads the last step with samples of the first, so it must see that one too.
            from_start = copy.copy(self)._steps(dataclasses.replace(self.position, taken=0))
            first_step += itertools.islice(from_start, sharing.batches_per_step)

        def all_batches() -> Iterator[list[Draw]]:
            nonlocal taken
            yield from (draws for draws, _ in first_step)
            for draws, taken in steps:  # noqa: B007
                yield draws

        for draws in sharing.select(all_batches()):
            if taken > start:
                yield draws, taken

    def _counted(self, indices: Iterator[Any], skip: int) -> Iterator[Draw]:
        if samplers.has_no_repeats(self._batching.sampler):
            return zip(itertools.islice(indices, skip, None), itertools.repeat(0))
        occurrences, skipped = _Occurrences(self._batching.length), itertools.islice(indices, skip)
        while piece := list(itertools.islice(skipped, 1 << 16)):
            occurrences.count_all(piece)
        return map(occurrences.count, indices)

    def _dealt(self, whole: Any, sampler: Any) -> Iterator[Draw]:
        """This rank's share of what is left, which is padded or cut as the sampler does it."""
        start, rank_count, size = self.position.start, self.position.ranks, len(whole)
        left = max(size - start, 0)
        extra = 0 if getattr(sampler, "drop_last", False) else -left % rank_count
        padding = [whole[start + i % left] for i in range(extra)]
        first = start + self.position.taken * rank_count + getattr(sampler, "rank", 0)
        stop = start + (left + extra) // rank_count * rank_count
        if not samplers.has_no_repeats(sampler):
            draws = self._counted(itertools.chain(whole, padding), first)
            return itertools.islice(draws, 0, max(stop - first, 0), rank_count)
        return (
            (int(whole[i]), 0) if i < size else (int(padding[i - size]), 1 + (i - size) // left)
            for i in range(first, stop, rank_count)
        )

    def _in_batches(self, draws: Iterator[Draw]) -> Iterator[list[Draw]]:
        size = self._batching.size
        while batch := list(itertools.islice(draws, size)):
            if len(batch) == size or not self._batching.drop_last:
                yield batch

    def _cut(self, batches: Iterable[Iterable[Any]]) -> Iterator[list[Draw]]:
        """A batch sampler's own batches, less the samples that were taken."""
        skip, occurrences = self.position.taken, _Occurrences(self._batching.length)
        for batch in batches:
            draws = [occurrences.count(index) for index in batch]
            if not skip or len(draws) > skip:
                yield draws[skip:]
            skip = max(skip - len(draws), 0)

    def _with_seeds(self, steps: Iterator[Step]) -> Iterator[SeededIndices]:
        for draws, taken in steps:
            batch = SeededIndices([index for index, _ in draws])
            batch.seeds = [seed_for(*self._key, _plain(index), count) for index, count in draws]
            batch.batch_seed = seed_for(*self._key, "batch", batch.seeds[:1])
            batch.collate_seed = seed_for(batch.batch_seed)
            batch.taken = taken
            yield batch


def _is_of_another_rank(saved: Position, rank: int | None) -> bool:
    return saved.rank is not None and saved.rank != (rank or 0)


class _Occurrences:
    """A table for the dataset's own indices, since a dict of ten million would take 600 MB."""

    def __init__(self, length: int | None) -> None:
        self._table = array.array("I", bytes(4 * min(length or 0, _LONGEST_TABLE)))
        self._others: collections.Counter[str] = collections.Counter()

    def count(self, index: Any) -> Draw:
        key = index if type(index) is int else _plain(index)
        counts: Any = self._table
        if type(key) is not int or not 0 <= key < len(counts):
            counts, key = self._others, repr(key)
        counts[key] += 1
        return index, counts[key] - 1

    def count_all(self, indices: list[Any]) -> None:
        are_plain = set(map(type, indices)) == {int}
        if are_plain and min(indices) >= 0 and max(indices) < len(self._table):
            np.add.at(np.frombuffer(self._table, np.uintc), indices, np.uintc(1))
        else:
            for index in indices:
                self.count(index)


def _plain(index: Any) -> Any:
    """An index without NumPy's and torch's types, whose `repr` changes between versions."""
    if type(index) is int:
        return index
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [_plain(part) for part in index]
    return operator.index(index) if hasattr(index, "__index__") else index
