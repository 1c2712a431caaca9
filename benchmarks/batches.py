"""Batches of local data, large and small: `lazyres.DataLoader` beside the stock loader and SPDL's.

Each has two workers and otherwise its default arguments, and runs one shuffled epoch in a new
process. The samples are cut from one mapped file. BENCH_WORK picks rows by a part of their name.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

import lazyres
from benchmarks import workloads
from benchmarks.epochs import ROUNDS, in_new_process
from benchmarks.harness import medians, table, target
from benchmarks.workloads import Kind

DISTINCT = 64
STOCK, OURS, SPDL = "Stock", "lazyres", "SPDL"


def stack_arrays(samples: list[tuple[Any, int]]) -> tuple[Any, Any]:
    arrays, indices = zip(*samples, strict=True)
    return np.stack(arrays), np.array(indices)


class Work(NamedTuple):
    kind: Kind
    batch_size: int
    batches: int
    #: The target, as times the stock loader's speed.
    at_least: float
    collate: Callable[[Any], Any] | None = None


WORKS = {
    "64 x 36 x 2048 floats": Work(workloads.FEATURES, 64, 400, 4),
    "The same by np.stack": Work(workloads.FEATURE_ARRAYS, 64, 200, 3, stack_arrays),
    "8 video clips": Work(workloads.CLIPS, 8, 100, 3),
    "64 decoded JPEGs": Work(workloads.JPEGS, 64, 48, 1.2),
    "32 x 3 x 32 x 32 floats": Work(workloads.floats(3, 32, 32), 32, 1500, 1),
    "32 x 128 floats": Work(workloads.floats(128), 32, 1500, 1),
}
# Memory is also measured with a step so slow that the workers fill their queues.
SLOW_STEP_SECONDS = 0.25


class Samples(torch.utils.data.Dataset[Any]):
    def __init__(self, work: Work, path: str, count: int) -> None:
        self.decode = work.kind.decode
        self.path = path
        self.count = count

    @functools.cached_property
    def stored(self) -> Any:
        return np.asarray(np.load(self.path, mmap_mode="r"))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.decode(self.stored[index % DISTINCT].data), index


def write_samples(kind: Kind, path: str) -> None:
    """One row of bytes for each. JPEGs differ in length, and a decoder ignores what follows one."""
    rows = [kind.encode(number) for number in range(DISTINCT)]
    longest = max(map(len, rows))
    np.save(path, np.stack([np.frombuffer(row.ljust(longest, b"\0"), np.uint8) for row in rows]))


def make_loader(name: str, work: Work, path: str, batches: int) -> Any:
    from spdl.dataloader import get_pytorch_dataloader

    workloads.imagenet_transform()  # as a script would, at its top
    kind = {
        STOCK: torch.utils.data.DataLoader,
        OURS: lazyres.DataLoader,
        SPDL: get_pytorch_dataloader,
    }[name]
    dataset = Samples(work, path, batches * work.batch_size)
    return kind(dataset, work.batch_size, shuffle=True, num_workers=2, collate_fn=work.collate)


def per_second(name: str, work: Work, path: str) -> float:
    loader = make_loader(name, work, path, work.batches)
    trained = workloads.train(loader, len(loader.dataset), step_seconds=0)
    workloads.check_sums(work.kind, trained.sums, DISTINCT)
    return trained.per_second


def peak_mb(name: str, work: Work, path: str, step_seconds: float) -> float:
    """The most that the trainer and its workers held, with what all processes share.

    Shared memory is read for the whole machine, since a batch in a queue may be mapped by nobody.
    """
    loader = make_loader(name, work, path, batches=12 if step_seconds else 24)
    shared_before = _kilobytes("/proc/meminfo", "Shmem")
    sizes = []
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.02):
            processes = [psutil.Process(), *psutil.Process().children()]
            own = sum(_own_kilobytes(process.pid) for process in processes)
            sizes.append(own + _kilobytes("/proc/meminfo", "Shmem") - shared_before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        workloads.train(loader, len(loader.dataset), step_seconds)
    finally:
        has_ended.set()
        watcher.join()
    return max(sizes) / 1000


def _own_kilobytes(pid: int) -> int:
    with contextlib.suppress(OSError):  # it has just ended
        return _kilobytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon|Pss_File")
    return 0


def _kilobytes(path: str, names: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}): +(\d+)", Path(path).read_text(), re.M)))


def measure(work: Work) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/samples.npy"
        write_samples(work.kind, path)
        speeds = {
            name: functools.partial(in_new_process, per_second, name, work, path)
            for name in (STOCK, OURS, SPDL)
        }
        peaks = [
            {name: in_new_process(peak_mb, name, work, path, step) for name in (STOCK, OURS)}
            for step in (0, SLOW_STEP_SECONDS)
        ]
        return {"speeds": medians(speeds, ROUNDS), "peaks": peaks}


def main() -> None:
    rows = []
    for title, result in workloads.run_with_torchvision(__name__).items():
        speeds = result["speeds"]
        ratio = speeds[OURS] / speeds[STOCK]
        memory = [peak[OURS] / peak[STOCK] for peak in result["peaks"]]
        rows.append((title, speeds[STOCK], speeds[SPDL], speeds[OURS], ratio, *memory))
        target(f"{title}: lazyres / stock", ratio, at_least=WORKS[title].at_least)
        target(f"{title}: lazyres / stock, peak memory", max(memory), at_most=1.2)
    header = ["Batch", STOCK, SPDL, OURS, "Times stock", "Memory, times stock", "With a slow step"]
    table("Samples a second of local data", header, rows)


if __name__ == "__main__":
    chosen = os.environ.get("BENCH_WORK", "")
    print(json.dumps({title: measure(work) for title, work in WORKS.items() if chosen in title}))
