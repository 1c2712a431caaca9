import dataclasses
import itertools
import random
import tempfile
import threading
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

import lazyres
from tests.support import QUICKEST, epoch, loader
from tests.support.streams import Numbers

pytestmark = pytest.mark.versions


@pytest.mark.parametrize("workers", [0, 3])
def test_nothing_is_dropped_or_repeated_across_workers(workers, quick_start_method):
    assert sorted(epoch(loader(Numbers(11), quick_start_method, workers))) == list(range(11))


@pytest.mark.parametrize("kind", [iter, list, np.array])
def test_even_pads_as_distributed_sampler_does(kind):
    for count, ranks in itertools.product(range(14), range(1, 9)):
        for rank in range(ranks):
            expected = list(DistributedSampler(range(count), ranks, rank, shuffle=False))
            padded = lazyres.shard(kind(range(count)), rank=rank, world_size=ranks)
            assert sorted(padded) == sorted(expected)
            exact = lazyres.shard(kind(range(count)), rank=rank, world_size=ranks, even=False)
            assert list(exact) == list(range(rank, count, ranks))


def test_endless_stream_is_not_kept():
    alive = weakref.WeakSet()

    def endless():
        while True:
            alive.add(item := threading.Event())
            yield item

    share = lazyres.shard(endless(), rank=1, world_size=4)
    assert max(len(alive) for _ in itertools.islice(share, 500)) <= 12


@dataclasses.dataclass
class Clip:
    frames: np.ndarray
    tags: frozenset


# From the numbers to what `shard` gets, and from one of its items back to the number.
KINDS = {
    "text": (lambda ns: [f"{n}.jpg" for n in ns], lambda item: int(item[:-4])),
    "paths": (lambda ns: tuple(Path(str(n)) for n in ns), lambda item: int(item.name)),
    "tuples": (lambda ns: [(n % 3, n // 3) for n in ns], lambda item: item[0] + 3 * item[1]),
    "dicts": (
        lambda ns: [dict(random.sample([("n", [n]), ("tags", {"a", "b", "c"})], 2)) for n in ns],
        lambda item: item["n"][0],
    ),
    "arrays": (lambda ns: [np.full(3, n) for n in ns], lambda item: int(item[0])),
    "tensors": (lambda ns: list(torch.tensor(ns, dtype=torch.bfloat16)), int),
    "objects": (
        lambda ns: [Clip(np.array([n]), frozenset("abc")) for n in ns],
        lambda item: int(item.frames[0]),
    ),
    "mixed": (lambda ns: [n if n % 2 else str(n) for n in ns], int),
    "array": (np.array, int),
    "rows of an array": (lambda ns: np.array([[n, 0] for n in ns]), lambda item: int(item[0])),
    "columns": (lambda ns: np.array([[0.5] * len(ns), ns]).T, lambda item: int(item[1])),
    "tensor": (torch.tensor, int),
    "a dict's values": (lambda ns: dict(enumerate(ns)).values(), int),
}
WITH_DUPLICATES = [*range(20), 3, 3, 7]


class Shuffled(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        for kind, (build, number_of) in KINDS.items():
            numbers = random.SystemRandom().sample(WITH_DUPLICATES, len(WITH_DUPLICATES))
            share = lazyres.shard(build(numbers), rank=self.rank, world_size=2)
            yield kind, numbers, [number_of(item) for item in share]


def test_list_that_each_worker_shuffles_is_divided_exactly(start_method):
    ranks = [epoch(loader(Shuffled(rank), start_method)) for rank in range(2)]
    for kind in KINDS:
        shares = [(numbers, share) for name, numbers, share in epoch(ranks) if name == kind]
        assert [len(share) for _, share in shares] == [6, 6, 6, 6], kind
        read = Counter(number for _, share in shares for number in share)
        assert not Counter(WITH_DUPLICATES) - read, kind
        for numbers, share in shares:
            once = [number for number in share if share.count(number) == 1]
            rest = iter(numbers)
            assert all(number in rest for number in once), f"{kind} has lost its order"


class Stream(IterableDataset):
    def __init__(self, items, **options):
        self.items, self.options = items, options

    def __iter__(self):
        return lazyres.shard(self.items(), **self.options)


def shuffled():
    return random.sample(range(50), 50)


def test_ranks_get_equally_many_batches_of_a_shuffled_list():
    ranks = [list(loader(Stream(shuffled, rank=r, world_size=3), batch_size=8)) for r in range(3)]
    assert [[len(batch) for batch in batches] for batches in ranks] == [[8, 8, 1]] * 3
    assert set(epoch(epoch(ranks))) == set(range(50))


def augmented_list():
    return [(random.random(), f"{number:02}.jpg") for number in shuffled()]


def augmented_stream():
    return ((random.random(), f"{number:02}.jpg") for number in range(50))


def names_in_a_set():
    return {(None, f"{number:02}.jpg") for number in range(50)}


@pytest.mark.parametrize("items", [augmented_list, augmented_stream, names_in_a_set])
def test_items_are_told_apart_by_their_names(items):
    names = sorted(name for _, name in epoch(loader(Stream(items))))
    assert names == [f"{number:02}.jpg" for number in range(50)]


def generator_over_shuffled():
    return (f"{number}.jpg" for number in shuffled())


def own_subset():
    return shuffled()[:20]


@pytest.mark.parametrize("items", [generator_over_shuffled, own_subset])
def test_workers_whose_shares_would_overlap_raise(items, quick_start_method):
    with pytest.raises(ValueError, match="different items, or a stream in different orders"):
        epoch(loader(Stream(items), quick_start_method))


class Wrapped(Stream):
    def __iter__(self):
        for item in super().__iter__():
            yield item.upper()


def test_loop_over_the_share_is_compared_too():
    with pytest.raises(ValueError, match="different items, or a stream in different orders"):
        epoch(loader(Wrapped(generator_over_shuffled)))


class Source(IterableDataset):
    def __init__(self, name, kind):
        self.name, self.kind = name, kind

    def __iter__(self):
        yield from lazyres.shard(self.kind([f"{self.name}{number}" for number in range(50)]))


class Mixture(IterableDataset):
    def __init__(self, kind):
        self.sources = [Source("a", kind), Source("b", kind)]

    def __iter__(self):
        first = get_worker_info().id
        for source in self.sources[first:] + self.sources[:first]:
            yield from source


@pytest.mark.parametrize("kind", [iter, list])
def test_each_worker_may_start_with_another_source(kind, quick_start_method):
    expected = sorted(f"{name}{number}" for name in "ab" for number in range(50))
    assert sorted(epoch(loader(Mixture(kind), quick_start_method))) == expected


def test_list_of_hdf5_datasets_is_divided_by_their_names(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "clips.h5", "w") as file:
        clips = [file.create_dataset(name, data=[0]) for name in "abcd"]
        first = lazyres.shard(clips, rank=0, world_size=2)
        second = lazyres.shard(clips[::-1], rank=1, world_size=2)
        assert sorted(clip.name for clip in [*first, *second]) == ["/a", "/b", "/c", "/d"]


@pytest.mark.skipif(QUICKEST != "fork", reason="needs fork")
def test_loaders_with_one_seed_are_not_compared_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second = (
        loader(Stream(lambda n=n: range(n, n + 8)), generator=torch.Generator().manual_seed(0))
        for n in (0, 8)
    )
    assert sorted(epoch(a + b for a, b in zip(first, second, strict=True))) == list(range(16))
    assert not list(tmp_path.glob("lazyres*"))


def test_distributed_run_must_give_both_numbers(monkeypatch):
    with pytest.raises(ValueError, match="both rank= and world_size="):
        lazyres.shard([1], rank=0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="both rank= and world_size="):
        epoch(loader(Numbers(4)))
    assert list(lazyres.shard([1, 2], rank=0, world_size=1)) == [1, 2]


def test_spawned_worker_knows_of_a_run_that_has_no_launcher(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    with pytest.raises(ValueError, match="both rank= and world_size="):
        epoch(loader(Numbers(4), "forkserver"))


def test_impossible_rank_and_items_that_cannot_be_compared_are_refused():
    with pytest.raises(ValueError, match="not 2 of 2"):
        lazyres.shard([1], rank=2, world_size=2)
    with pytest.raises(TypeError, match=r"iter\(items\)"):
        list(lazyres.shard([lambda: 1, lambda: 2], rank=0, world_size=2))
