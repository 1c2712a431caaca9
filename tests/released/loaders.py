"""The loaders whose batches and states are recorded. Add to this file; never edit it."""

import concurrent.futures
import multiprocessing
import os
import random
import sys

import torch.distributed
from torch.utils import data

import lazyres
from tests.released import held

#: For each way to seed held generators: the loader, its options, and a wrapper for the dataset.
SEEDINGS = {
    "seed": (lazyres.DataLoader, {"seed": 5}, None),
    "seed and Concurrent": (lazyres.DataLoader, {"seed": 5}, lazyres.Concurrent),
    "reseed": (lazyres.DataLoader, {}, lambda dataset: lazyres.Concurrent(dataset, reseed=True)),
    "reseed and stock": (
        data.DataLoader,
        {},
        lambda dataset: lazyres.Concurrent(dataset, "auto", reseed=True),
    ),
}
ORDERS = ("shuffle", "distributed", "weighted", "batch sampler")


def as_list(samples):
    return samples


def worker_options(workers, method):
    if not workers:
        return {}
    return {"num_workers": workers, "multiprocessing_context": method, "timeout": 90}


def held_batches(seeding, workers, method=None):
    """Two shuffled epochs of `Held`."""
    kind, options, wrap = SEEDINGS[seeding]
    held.seed_globals()
    dataset = wrap(held.Held()) if wrap else held.Held()
    options = options | worker_options(workers, method)
    loader = kind(dataset, batch_size=4, shuffle=True, collate_fn=as_list, **options)
    return [list(loader), list(loader)]


class Numbers:
    """A sample is its index, a global generator's draw, and a held one's."""

    def __init__(self):
        self.generator = random.Random(1)

    def __len__(self):
        return 24

    def __getitem__(self, i):
        return [i, held.draw(random), held.draw(self.generator)]


class UnevenBatches:
    def __len__(self):
        return 5

    def __iter__(self):
        order = torch.randperm(24).tolist()
        return iter([order[:3], order[3:8], order[8:12], order[12:18], order[18:]])


def seeded_loader(order, rank=1, workers=0, method=None):
    dataset = Numbers()
    options = {"batch_size": 4}
    if order == "shuffle":
        options["shuffle"] = True
    elif order == "distributed":
        options["sampler"] = data.DistributedSampler(dataset, 2, rank, seed=3)
    elif order == "weighted":
        options["sampler"] = data.WeightedRandomSampler(range(1, 25), 24)
    else:
        options = {"batch_sampler": UnevenBatches()}
    options |= worker_options(workers, method)
    return lazyres.DataLoader(dataset, collate_fn=as_list, seed=7, **options)


def in_two_ranks(function, folder, *arguments):
    """What `function(rank, *arguments)` returns on each rank of a real process group."""
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        ranks = [pool.submit(_as_rank, rank, folder, function, arguments) for rank in range(2)]
        return [rank.result(timeout=100) for rank in ranks]


def _as_rank(rank, folder, function, arguments):
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    store = torch.distributed.FileStore(os.path.join(folder, "group"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    try:
        result = function(rank, *arguments)
        torch.distributed.barrier()
        return result
    finally:
        torch.distributed.destroy_process_group()
