"""`seed=` in a real process group. Its ranks start once, and report what each loader gave them."""

import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import lazyres
from tests.support import ROOT, WINDOWS, as_list

pytestmark = pytest.mark.versions

SIZE = 40


class Draws:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return int(index), random.random()


class Stream(data.IterableDataset):
    def __iter__(self):
        return ((index, random.random()) for index in torch.randperm(SIZE).tolist())


def shuffled(keys):
    np.random.shuffle(keys)
    return keys


class ShufflesThenSlices(data.IterableDataset):
    def __iter__(self):
        return ((index, random.random()) for index in self.keys())

    def keys(self):
        return shuffled(list(range(SIZE)))[dist.get_rank() :: 2]


class SlicesItsOwnOrder(data.IterableDataset):
    def __init__(self, rank):
        self.rank = rank
        self.rng = random.Random(0)

    def __iter__(self):
        for sample in self.rng.sample(range(SIZE), SIZE)[self.rank :: 2]:
            yield int(sample), random.random()


class SlicesTorchsOrder(SlicesItsOwnOrder):
    def __iter__(self):
        return ((index, 0) for index in torch.randperm(SIZE).tolist()[self.rank :: 2])


class Shuffling:
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


class HalfWithGenerator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return SIZE // 2

    def __iter__(self):
        return iter(torch.randperm(SIZE, generator=self.generator).tolist()[: len(self)])


class ByEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))


class OwnRandom:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(SIZE), SIZE))


class UnevenBatches:
    def __iter__(self):
        order = iter(random.sample(range(SIZE), SIZE))
        return (list(itertools.islice(order, random.randint(1, 5))) for _ in range(8))


class OwnBatches(data.BatchSampler):
    pass


class AsksForItsRank:
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist()[dist.get_rank() :: 2])


class HoldsItsRank:
    def __init__(self, first, step):
        self.first, self.step = first, step

    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE)[self.first :: self.step])


def weighted(generator=None):
    return data.WeightedRandomSampler([1] * SIZE, SIZE // 2, generator=generator)


UNDIVIDED = {
    "shuffled": lambda rank: {"shuffle": True},
    "weighted": lambda rank: {"sampler": weighted()},
    "generator": lambda rank: {"sampler": weighted(torch.Generator().manual_seed(rank))},
    "own": lambda rank: {"sampler": Shuffling()},
    "own with a generator": lambda rank: {"sampler": HalfWithGenerator()},
    "by epoch": lambda rank: {"sampler": ByEpoch()},
    "uneven batches": lambda rank: {"batch_sampler": UnevenBatches(), "batch_size": 1},
}
DIVIDED = {
    "distributed": lambda rank: {"sampler": data.DistributedSampler(Draws(), 2, rank)},
    "asks for its rank": lambda rank: {"sampler": AsksForItsRank()},
    "holds its rank": lambda rank: {"sampler": HoldsItsRank(rank, 2)},
    "indices": lambda rank: {"sampler": data.SubsetRandomSampler(range(rank, SIZE, 2))},
    "subset": lambda rank: {"dataset": data.Subset(Draws(), range(rank, SIZE, 2)), "shuffle": True},
}
OTHERS = {
    "in order": lambda rank: {},
    "equal": lambda rank: {"sampler": data.DistributedSampler(Draws(), 1, 0)},
}
# A fork beside gloo's threads can hang.
WORKER = {"num_workers": 1, "multiprocessing_context": "forkserver"}
DIVIDED_STREAMS = {
    "global order": lambda rank: {"dataset": ShufflesThenSlices()},
    "global order in a worker": lambda rank: {"dataset": SlicesTorchsOrder(rank), **WORKER},
    "own order": lambda rank: {"dataset": SlicesItsOwnOrder(rank)},
    "own order in a worker": lambda rank: {"dataset": SlicesItsOwnOrder(rank), **WORKER},
}
WITHOUT_STATE = {
    "own random": lambda rank: {"sampler": OwnRandom()},
    "stream": lambda rank: {"dataset": Stream()},
    "worker": lambda rank: {"dataset": Stream(), **WORKER},
}
CASES = UNDIVIDED | DIVIDED | OTHERS | WITHOUT_STATE | DIVIDED_STREAMS


def make(name, rank):
    options = {"dataset": Draws(), "batch_size": 4, **CASES[name](rank)}
    return lazyres.DataLoader(collate_fn=as_list, seed=0, **options)


def state_after_two_batches(loader):
    list(itertools.islice(loader, 2))
    return loader.state_dict()


def run_rank(rank, folder):
    loaders = {name: make(name, rank) for name in CASES}  # before there is a group
    state_without_group = state_after_two_batches(make("shuffled", rank))
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    random.seed(0)
    np.random.seed(rank)
    torch.manual_seed(0)
    got = {name: list(loader) for name, loader in loaders.items()}
    for name in UNDIVIDED | DIVIDED | OTHERS:
        states = [None, None]
        dist.all_gather_object(states, state_after_two_batches(make(name, rank)))
        for owner, state in enumerate(states):
            resumed = make(name, rank)
            resumed.load_state_dict(state)
            got[f"{name} from {owner}"] = list(resumed)

    loader = make("shuffled", rank)
    loader.load_state_dict(state_without_group)
    first = next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    got["begun without a group"] = [[first, *loader], list(loader)]

    def in_own_batches(size):
        batches = OwnBatches(data.DistributedSampler(Draws(), 2, rank), size, False)
        return lazyres.DataLoader(Draws(), batch_sampler=batches, seed=0)

    loader = in_own_batches(3)
    loader.load_state_dict(state_after_two_batches(in_own_batches(4)))
    try:
        list(loader)
    except ValueError as error:
        got["other sizes"] = str(error)
    if rank == 1:
        got["alone"] = list(make("own", rank))
    (folder / f"{rank}.json").write_text(json.dumps(got))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if WINDOWS:
        pytest.skip("gloo cannot be kept to the loopback interface by its name")
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", __name__, folder]
    jobs = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [job.wait(100) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def indices(batches):
    return [index for batch in batches for index, _ in batch]


def draws(batches):
    return {draw for batch in batches for _, draw in batch}


def test_ranks_get_different_samples_and_draws_from_what_does_not_divide_the_data(ranks):
    for name in UNDIVIDED | WITHOUT_STATE:
        first, second = (got[name] for got in ranks)
        assert len(first) == len(second), name
        assert set(indices(first[:2])) != set(indices(second[:2])), name
        assert not draws(first) & draws(second), name
    for name in ("in order", "own order", "own order in a worker"):
        assert not draws(ranks[0][name]) & draws(ranks[1][name]), name


def test_nothing_is_lost_or_divided_twice(ranks):
    for name in DIVIDED | DIVIDED_STREAMS:
        assert sorted(indices(ranks[0][name] + ranks[1][name])) == list(range(SIZE)), name
    for name in ("shuffled", "in order", "by epoch", "own random", "alone"):
        assert sorted(indices(ranks[1][name])) == list(range(SIZE)), name


def test_a_distributed_sampler_of_one_rank_gives_all_ranks_equal_data(ranks):
    assert ranks[0]["equal"] == ranks[1]["equal"]


def test_every_rank_goes_on_from_the_state_of_any_rank(ranks):
    for got, name, owner in itertools.product(ranks, UNDIVIDED | DIVIDED | OTHERS, range(2)):
        assert got[f"{name} from {owner}"] == got[name][2:], (name, owner)


def test_a_batch_sampler_may_not_change_its_sizes_in_mid_epoch(ranks):
    assert "have other sizes" in ranks[0]["other sizes"]


def test_an_epoch_that_began_with_one_order_for_all_ranks_ends_with_it(ranks):
    (rest, next_epoch), (other_rest, other_next_epoch) = (r["begun without a group"] for r in ranks)
    assert rest == other_rest == json.loads(json.dumps(list(make("shuffled", 0))[2:]))
    assert indices(next_epoch) != indices(other_next_epoch)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch"])
    run_rank(int(sys.argv[2]), Path(sys.argv[1]))
