import pytest
import torch
from torch.utils.data import IterableDataset

import lazyres
from tests.helpers import epoch, loader


class Numbers(lazyres.LazyMixin, IterableDataset):
    def __init__(self, count, **options):
        self.count, self.options = count, options

    def __iter__(self):
        return lazyres.shard(iter(range(self.count)), **self.options)


@pytest.mark.parametrize("workers", [0, 3])
def test_nothing_is_dropped_or_repeated_across_workers(workers, quick_start_method):
    assert sorted(epoch(loader(Numbers(11), quick_start_method, workers))) == list(range(11))


@pytest.mark.parametrize(("even", "total"), [(True, 9), (False, 11)])
def test_even_drops_only_the_remainder_across_ranks(even, total):
    shares = [epoch(loader(Numbers(11, rank=r, world_size=3, even=even))) for r in range(3)]
    assert sorted(epoch(shares)) == list(range(total))
    assert (len(set(map(len, shares))) == 1) is even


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


def test_impossible_rank_and_unordered_input_are_refused():
    with pytest.raises(ValueError, match="not 2 of 2"):
        lazyres.shard([1], rank=2, world_size=2)
    with pytest.raises(TypeError, match="sorted"):
        lazyres.shard({"a", "b"})
