"""A big pickled dict: lookups beside lmdb, the memory of four workers, and growth with size."""

from __future__ import annotations

import functools
import multiprocessing
import pickle
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import psutil
from torch.utils.data import DataLoader

import lazyres
from benchmarks.harness import interleave, medians, table, target, total_pss_mb

ENTRIES = 600_000
WORKERS = 4
ROWS = np.random.default_rng(0).random((64, 36, 2048), np.float32)


def key_of(number: int) -> str:
    return f"image_{number:09}"


def annotation(number: int) -> dict[str, Any]:
    """About 500 bytes, so that 600,000 make 300 MB."""
    caption = f"the caption of image {number:09}, " * 13
    return {"caption": caption, "label": number % 1000, "box": [number / 7, 0.5, 64.0, 48.0]}


#: The kinds of dict that are looked up: how many entries, and the value for a number.
SHAPES: dict[str, tuple[int, Callable[[int], Any]]] = {
    "annotations": (ENTRIES, annotation),
    "annotations, a tenth": (ENTRIES // 10, annotation),
    "class numbers": (ENTRIES // 3, lambda number: number % 1000),
    "512 floats": (20_000, lambda number: ROWS[0, 0, :512] + number),
    "36 x 2048 floats": (200, lambda number: ROWS[number % 64] + number),
}


class Converted(lazyres.LazyDataset):
    """A batch's worth of lookups in each sample. With no path it is the baseline, without data."""

    entries = lazyres.pickle_dict(lambda self: self.path, cache_dir=lambda self: self.cache)

    def __init__(self, path: Path | None) -> None:
        self.path, self.cache = path, path and path.with_suffix(".cache")

    def __len__(self) -> int:
        return ENTRIES // 500

    def __getitem__(self, index: int) -> int:
        numbers = range(index, ENTRIES, len(self))
        if self.path is None:
            return sum(number % 1000 for number in numbers)
        return sum(self.entries[self.entries.key_at(number)]["label"] for number in numbers)


class ByHand:
    """lmdb at its best: full pages, no locks, and one transaction for all lookups."""

    def __init__(self, environment: Any, buffers: bool) -> None:
        self.get = environment.begin(buffers=buffers).get

    def __getitem__(self, key: str) -> Any:
        return pickle.loads(self.get(key.encode()))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that what one measurement allocates or maps does not count in the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *args).result()


def write_sources(path: Path, shape: str) -> None:
    count, value_of = SHAPES[shape]
    data = {key_of(number): value_of(number) for number in range(count)}
    with path.open("wb") as file:
        pickle.dump(data, file, pickle.HIGHEST_PROTOCOL)
    environment = lmdb.open(str(path.with_suffix(".lmdb")), map_size=4 << 30, sync=False)
    with environment, environment.begin(write=True) as transaction:
        for key, value in data.items():
            transaction.put(key.encode(), pickle.dumps(value, pickle.HIGHEST_PROTOCOL), append=True)


def conversion_seconds(path: Path) -> float:
    dataset = Converted(path)
    shutil.rmtree(dataset.cache, ignore_errors=True)
    started = time.perf_counter()
    len(dataset.entries)
    return time.perf_counter() - started


def lookups_a_second(store: Any, count: int, draws: random.Random) -> float:
    keys = [key_of(number) for number in draws.choices(range(count), k=min(count, 2000))]
    started = time.perf_counter()
    for key in keys:
        store[key]
    return len(keys) / (time.perf_counter() - started)


def lookup_rates(paths: dict[str, Path]) -> dict[str, float]:
    cases = {}
    for shape, path in paths.items():
        count, value_of = SHAPES[shape]
        environment = lmdb.open(str(path.with_suffix(".lmdb")), readonly=True, lock=False)
        stores = {
            "lazyres": Converted(path).entries,
            "copies": ByHand(environment, buffers=False),
            "buffers": ByHand(environment, buffers=True),
        }
        for name, store in stores.items():
            for number in range(0, count, max(count // 500, 1)):
                np.testing.assert_equal(store[key_of(number)], value_of(number))
            for number in range(0, count, 4):  # so that the pages are mapped
                store[key_of(number)]
            draws = random.Random(name)  # not the same keys, which the CPU would have cached
            cases[f"{name} {shape}"] = functools.partial(lookups_a_second, store, count, draws)
    rates = medians(cases, rounds=40)
    for shape in paths:  # copies are quicker for small values, buffers for large ones
        rates[f"lmdb {shape}"] = max(rates[f"copies {shape}"], rates[f"buffers {shape}"])
    return rates


def one_epoch(path: Path | None, method: str) -> tuple[float, float]:
    """Seconds to the first batch, and the memory of all processes once every entry was read."""
    started = time.perf_counter()
    loader = DataLoader(
        Converted(path),
        batch_size=None,
        num_workers=WORKERS,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    batches = iter(loader)
    total = next(batches)
    seconds = time.perf_counter() - started
    assert total + sum(batch for batch in batches) == sum(range(1000)) * (ENTRIES // 1000)
    me = psutil.Process()
    return seconds, total_pss_mb([me, *me.children()])


def compare_workers(path: Path) -> None:
    file_mb, rows = path.stat().st_size / 1e6, []
    for method in ("fork", "spawn"):
        cases = {
            name: functools.partial(one_epoch, source, method)
            for name, source in (("no data", None), ("pickle_dict", path))
        }
        runs = interleave(cases, rounds=2)
        (idle_seconds, idle_mb), (seconds, mb) = (
            map(statistics.median, zip(*runs[name], strict=True)) for name in cases
        )
        rows.append([method, idle_seconds, seconds, idle_mb, mb])
        target(f"Dict memory, {method}: added PSS / file", (mb - idle_mb) / file_mb, at_most=1.3)
        target(f"Dict first batch, {method}: added seconds", seconds - idle_seconds, at_most=1)
    table(
        f"A {file_mb:.0f} MB dict, {WORKERS} workers",
        ["Start", "First batch, no data (s)", "pickle_dict", "PSS, no data (MB)", "pickle_dict"],
        rows,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {shape: Path(folder, f"{number}.pkl") for number, shape in enumerate(SHAPES)}
        for shape, path in paths.items():
            in_new_process(write_sources, path, shape)
        conversions = {s: functools.partial(conversion_seconds, path) for s, path in paths.items()}
        seconds = medians(conversions, rounds=1)
        rates = in_new_process(lookup_rates, paths)
        rows = []
        for shape, path in paths.items():
            ours, theirs = rates[f"lazyres {shape}"], rates[f"lmdb {shape}"]
            size = path.stat().st_size / 1e6
            count = f"{SHAPES[shape][0]:,}"
            rows.append([shape, count, size, seconds[shape], ours, theirs, ours / theirs])
        table(
            "Pickled dicts: conversion, and random lookups a second",
            ["Values", "Entries", "MB", "Conversion (s)", "pickle_dict", "lmdb by hand", "Ratio"],
            rows,
        )
        large, small = "annotations", "annotations, a tenth"
        target(
            "Dict lookups / lmdb", rates[f"lazyres {large}"] / rates[f"lmdb {large}"], at_least=0.9
        )
        # "About linear" and "level", with room for a dict that no longer fits the CPU's caches.
        target("Dict conversion time, 10x the entries", seconds[large] / seconds[small], at_most=15)
        level = rates[f"lazyres {large}"] / rates[f"lazyres {small}"]
        target("Dict lookup rate, 10x the entries", level, at_least=0.75)
        compare_workers(paths[large])
