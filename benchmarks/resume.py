"""Long runs: the time to resume, what a seed and the statistics cost, and what the advice gains."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

import lazyres
from benchmarks import epochs, loaders
from benchmarks.harness import medians, table, target
from lazyres._loader.position import from_state, to_state
from lazyres._runtime.sample import traffic
from testbed.thin_link import thin_link

LONG, BATCH = 10_000_000, 250
SAMPLERS: dict[str, Callable[[], dict[str, Any]]] = {
    "shuffle=True": lambda: {"shuffle": True},
    "DistributedSampler": lambda: {"sampler": data.DistributedSampler(range(LONG), 8, 3)},
}


def seconds_to_resume(sampler: str) -> float:
    """From `load_state_dict` until the epoch's last batch has arrived."""
    options = {"num_workers": 2, "multiprocessing_context": "fork", **SAMPLERS[sampler]()}
    loader = lazyres.DataLoader(range(LONG), BATCH, seed=0, **options)
    next(iter(loader))
    position = from_state(loader.state_dict(), 0, LONG)  # instead of loading ten million samples
    state = to_state(dataclasses.replace(position, taken=len(loader.sampler) - BATCH), 0, LONG)
    started = time.perf_counter()
    loader.load_state_dict(state)
    if [len(batch) for batch in loader] != [BATCH]:
        raise AssertionError("the rest of the epoch is not its last batch")
    return time.perf_counter() - started


def shuffled(source: epochs.Source, seed: int | None) -> data.DataLoader[int]:
    dataset = loaders.ours(source).dataset
    return lazyres.DataLoader(
        dataset, shuffle=True, concurrency="auto", seed=seed, **loaders.OPTIONS
    )


def statistics_ms() -> float:
    """CPU a sample. They cannot be turned off, and would drown in an epoch's noise.

    So this is all that the loader adds to the stock one for samples that cost nothing, and the
    counts and clock calls of a GET.
    """

    def per_sample(kind: Any) -> float:
        count = 2000 * loaders.BATCH
        loader = kind(range(count), loaders.BATCH, num_workers=1, collate_fn=len)
        before = epochs._cpu_seconds()
        sum(loader)
        return (epochs._cpu_seconds() - before) / count

    def count_twice() -> None:  # the reader's counts, and the body's
        for _ in range(2):
            counts, started = traffic.get(), time.monotonic()
            counts.requests += 1
            counts.reading += time.monotonic() - started

    kinds = {"ours": lazyres.DataLoader, "stock": data.DataLoader}
    cost = medians({name: functools.partial(per_sample, kind) for name, kind in kinds.items()})
    return 1000 * (max(cost["ours"] - cost["stock"], 0) + timeit.timeit(count_twice) / 1e6)


class Waits(lazyres.LazyDataset[int]):
    def __init__(self) -> None:
        self.keys = [epochs.key(number) for number in range(epochs.OBJECTS)]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> int:
        with lazyres.waiting():
            return index


def seed_ms() -> float:
    """The CPU that a seed adds to a sample. Whole epochs vary by more than the 5% in question."""

    def per_sample(seed: int | None) -> float:
        dataset, before = lazyres.Concurrent(Waits(), "auto"), epochs._cpu_seconds()
        loader = lazyres.DataLoader(dataset, shuffle=True, seed=seed, **loaders.PERSISTENT)
        list(loader)
        return (epochs._cpu_seconds() - before) / len(dataset)

    cost = medians({str(seed): functools.partial(per_sample, seed) for seed in (None, 0)}, 9)
    return 1000 * (cost["0"] - cost["None"])


class Objects(lazyres.LazyDataset[int]):
    store = lazyres.object_store(
        "s3://raw",
        endpoint_url=lambda self: self.url,
        cache=lambda self: self.cache_dir and "1GB",
        cache_dir=lambda self: self.cache_dir,
    )

    def __init__(self, url: str, count: int, decoding: float = 0, cache_dir: str | None = None):
        self.url, self.count, self.decoding, self.cache_dir = url, count, decoding, cache_dir

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        number = epochs.number_of(self.store[epochs.key(index)])
        decoded = time.thread_time() + self.decoding
        while time.thread_time() < decoded:
            pass
        return number


def second_epoch(dataset: Any, concurrency: Any = "auto", **options: Any) -> lazyres.LoaderStats:
    options = {**loaders.PERSISTENT, "batch_size": 8, **options}
    loader = lazyres.DataLoader(lazyres.Concurrent(dataset, concurrency), **options)
    for _ in range(2):
        if torch.cat(list(loader)).tolist() != list(range(len(dataset))):
            raise AssertionError("an epoch has the wrong samples")
    return loader.stats()


def follow_advice(root: Path) -> None:
    with (
        epochs.https_server(root, cloud=True, static=True) as server,
        thin_link(server.url, 20e6) as thin,
        tempfile.TemporaryDirectory() as folder,
    ):
        url, count = server.url, 384
        starting = {"multiprocessing_context": "spawn", "persistent_workers": False}
        set_ups: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
            "decoding": (
                "num_workers",
                {"dataset": Objects(url, count, 0.005), "num_workers": 1},
                {"num_workers": 2},
            ),
            "latency": (
                "concurrency",
                {"dataset": Objects(url, count), "concurrency": 4},
                {"concurrency": "auto"},
            ),
            "bandwidth": (
                "cache",
                {"dataset": Objects(thin, count)},
                {"dataset": Objects(thin, count, cache_dir=folder)},
            ),
            "starting workers": (
                "persistent_workers",
                {"dataset": Objects(url, count), **starting},
                {"persistent_workers": True},
            ),
        }
        rows = []
        for cause, (name, options, change) in set_ups.items():
            before, after = second_epoch(**options), second_epoch(**options | change)
            rows.append((cause, before.advice, before.seconds, after.seconds))
            gain = before.seconds / after.seconds if f"`{name}" in before.advice else 0.0
            target(f"Speed-up from the advice, bound by {cause}", gain, at_least=1.2)
    table("Seconds for a second epoch", ["Bound by", "Advice", "Before", "After"], rows)


def main() -> None:
    warnings.filterwarnings("ignore", ".*use of fork")
    seconds = {name: epochs.in_new_process(seconds_to_resume, name) for name in SAMPLERS}
    table("Resuming at the last batch of 10 million", ["Sampler", "Seconds"], seconds.items())
    for name, figure in seconds.items():
        target(f"Seconds to resume, {name}", figure, at_most=5)

    seeds = {"no seed": None, "seed=0": 0}
    cases = {n: epochs.Case(functools.partial(shuffled, seed=s), 1) for n, s in seeds.items()}
    with epochs.objects() as root:
        results = epochs.compare(root, cases, rounds=2 * epochs.ROUNDS + 1)
        rows = [(name, first.per_second, first.cpu_ms) for name, (first,) in results.items()]
        table("A first epoch on the cloud profile", ["", "Samples a second", "CPU ms each"], rows)
        plain = results["no seed"][0].cpu_ms
        target("% of CPU for seed=", 100 * seed_ms() / plain, at_most=5)
        target("% of CPU for statistics", 100 * statistics_ms() / plain, at_most=2)
        follow_advice(root)
