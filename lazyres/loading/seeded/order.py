"""One epoch's batches for one rank, from some position on, with a seed for each sample."""

import array
import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from lazyres.loading.lookahead import SeededIndices
from lazyres.loading.rng import Seed
from lazyres.loading.seeded import samplers
from lazyres.loading.seeded.position import Position

#: An index, and how often it has come before in the epoch.
Draw = tuple[Any, int]

_CHECKED_INDICES = 256
_LONGEST_TABLE = 1 << 27


def seed_for(*key: Any) -> Seed:
    """Stored states rely on this never changing."""
    bits = xxhash.xxh3_128_intdigest(repr(key).encode())
    return bits >> 64, bits >> 32 & 0xFFFFFFFF, bits & 0xFFFFFFFF | bits >> 98 << 32


@dataclasses.dataclass
class Batching:
    """Where a loader's batches come from."""

    sampler: Any
    #: None if the sampler yields whole batches.
    size: int | None
    drop_last: bool
    #: The dataset's, if it has one.
    length: int | None = None


class Order:
    """The sampler's first indices are read at once, and the rest as it is needed."""

    def __init__(self, batching: Batching, seed: int, position: Position) -> None:
        self._batching = batching
        self._key: tuple[int, ...] = seed, position.epoch
        sampler, order_seed = batching.sampler, seed_for(*self._key, "order")
        whole = samplers.whole_order(sampler, order_seed) if batching.size else None
        items = samplers.read(sampler, order_seed) if whole is None else iter(whole)
        head = list(itertools.islice(items, _CHECKED_INDICES))
        items = itertools.chain(head, items)
        flat = head if batching.size else itertools.chain.from_iterable(head)
        first = [_plain(index) for index in itertools.islice(flat, _CHECKED_INDICES)]
        dealer = next((p for p in samplers.parts(sampler) if hasattr(p, "num_replicas")), None)
        ranks = getattr(dealer, "num_replicas", 1)
        #: Where this order begins.
        self.position = self._checked(position, repr(first), ranks, whole is not None)
        if whole is not None:
            batches = self._in_batches(self._dealt(whole, sampler))
        else:
            if ranks > 1 and not samplers.has_no_repeats(dealer):
                # It may give two ranks one index, so that they augment it differently.
                self._key += (getattr(dealer, "rank", 0),)
            if batching.size:
                batches = self._in_batches(self._counted(items, self.position.taken))
            else:
                batches = self._cut(items)
        self.batches = self._with_seeds(batches)

    def _checked(self, saved: Position, first: str, ranks: int, can_deal: bool) -> Position:
        order = xxhash.xxh3_64_hexdigest(first.encode())
        if not saved.start + saved.taken:
            return dataclasses.replace(saved, order=order, ranks=ranks)
        if saved.order != order or (not can_deal and (saved.ranks != ranks or saved.start)):
            raise ValueError(
                f"The sampler's order for epoch {saved.epoch} is not the one that the state was "
                "saved in. Use the same sampler. Unless it is a DistributedSampler, also use as "
                "many ranks, and load each rank's own state. set_epoch goes on with another epoch."
            )
        if saved.ranks == ranks:
            return saved
        done = saved.start + saved.taken * saved.ranks
        return dataclasses.replace(saved, start=done, taken=0, ranks=ranks)

    def _counted(self, indices: Iterator[Any], skip: int) -> Iterator[Draw]:
        if samplers.has_no_repeats(self._batching.sampler):
            return zip(itertools.islice(indices, skip, None), itertools.repeat(0))
        occurrences, skipped = _Occurrences(self._batching.length), itertools.islice(indices, skip)
        while piece := list(itertools.islice(skipped, 1 << 16)):
            occurrences.count_all(piece)
        return map(occurrences.count, indices)

    def _dealt(self, whole: Any, sampler: Any) -> Iterator[Draw]:
        """This rank's share of what is left, which is padded or cut as the sampler does it."""
        start, ranks, size = self.position.start, self.position.ranks, len(whole)
        left = max(size - start, 0)
        extra = 0 if getattr(sampler, "drop_last", False) else -left % ranks
        padding = [whole[start + i % left] for i in range(extra)]
        first = start + self.position.taken * ranks + getattr(sampler, "rank", 0)
        stop = start + (left + extra) // ranks * ranks
        if not samplers.has_no_repeats(sampler):
            draws = self._counted(itertools.chain(whole, padding), first)
            return itertools.islice(draws, 0, max(stop - first, 0), ranks)
        return (
            (int(whole[i]), 0) if i < size else (int(padding[i - size]), 1 + (i - size) // left)
            for i in range(first, stop, ranks)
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

    def _with_seeds(self, batches: Iterable[list[Draw]]) -> Iterator[SeededIndices]:
        taken = self.position.taken
        for draws in batches:
            batch = SeededIndices([index for index, _ in draws])
            batch.seeds = [seed_for(*self._key, _plain(index), count) for index, count in draws]
            batch.batch_seed = seed_for(*self._key, "batch", batch.seeds[:1])
            batch.collate_seed = seed_for(batch.batch_seed)
            batch.taken = taken = taken + len(batch)
            yield batch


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
