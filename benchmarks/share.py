"""`share`: the memory of four workers, and lookups beside detectron2's serialized list."""

from __future__ import annotations

import functools
import json
import multiprocessing
import pickle
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

import lazyres
from benchmarks.harness import medians, table, target, total_pss_mb

MEGABYTES = 300
WORKERS = 4
_PARTS = 200


def box(number: int) -> dict[str, Any]:
    """A COCO annotation. Its keys would be a third of its own pickle."""
    corner = [number % 640 + 0.5, number % 480 + 0.5]
    return {
        "id": number,
        "image_id": number // 7,
        "category_id": number % 80,
        "iscrowd": 0,
        "area": number / 3,
        "bbox": [*corner, 64.0, 48.0],
        "segmentation": [corner * 8],
    }


def caption(number: int) -> dict[str, Any]:
    return {"id": number, "caption": f"the caption of image {number:09}, " * 13}


def path(number: int) -> tuple[str, int]:
    return f"train/n{number % 1000:08}/image_{number:09}.JPEG", number % 1000


class InOneTensor:
    """detectron2's way: the pickled items in one tensor, and a tensor of where each ends."""

    def __init__(self, rows: Sequence[Any]) -> None:
        pickles = [np.frombuffer(pickle.dumps(row, -1), np.uint8) for row in rows]
        self.ends = torch.from_numpy(np.cumsum([len(each) for each in pickles])).share_memory_()
        self.data = torch.from_numpy(np.concatenate(pickles)).share_memory_()

    def __getitem__(self, index: int) -> Any:
        start = self.ends[index - 1].item() if index else 0
        return pickle.loads(memoryview(self.data[start : self.ends[index].item()].numpy()))


class InOneArray(InOneTensor):
    """The same memory through NumPy, which indexes faster than torch."""

    def __init__(self, other: InOneTensor) -> None:
        self.ends, self.data = other.ends.numpy(), other.data.numpy()

    def __getitem__(self, index: int) -> Any:
        start = self.ends[index - 1].item() if index else 0
        return pickle.loads(memoryview(self.data[start : self.ends[index].item()]))


def lookups_a_second(rows: Any, count: int, draws: random.Random) -> float:
    indices = draws.choices(range(count), k=5000)
    started = time.process_time()
    for index in indices:
        rows[index]
    return len(indices) / (time.process_time() - started)


def compare_lookups(count: int = 200_000) -> None:
    lines = []
    for make in (box, caption, path):
        rows = list(map(make, range(count)))
        started = time.process_time()
        shared = lazyres.share(rows)
        building = count / (time.process_time() - started)
        tensor = InOneTensor(rows)
        stores = {"share": shared, "tensor": tensor, "array": InOneArray(tensor)}
        for store in stores.values():
            assert all(store[i] == rows[i] for i in range(0, count, 7))
        cases = {
            name: functools.partial(lookups_a_second, store, count, random.Random(name))
            for name, store in stores.items()
        }
        rates = medians(cases, rounds=15)
        lines.append([make.__name__, building, *rates.values()])
        ratio = rates["share"] / max(rates["tensor"], rates["array"])
        target(f"share lookups / one tensor, {make.__name__}", ratio, at_least=0.8)
    table(
        "share: rows a second",
        ["Row", "Sharing", "Lookups", "One tensor", "One tensor, through NumPy"],
        lines,
    )


class Boxes(list[Any]):
    """Makes each row as it is read, so that no freed list lingers in the allocator and counts."""

    def __init__(self, count: int) -> None:
        self.size = count

    def __iter__(self) -> Iterator[Any]:
        return map(box, range(self.size))


class Sums:
    """Each sample reads rows from all over the list."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return _PARTS

    def __getitem__(self, index: int) -> int:
        return sum(self.rows[i]["id"] for i in range(index, len(self.rows), _PARTS))


def epoch_mb(count: int, method: str) -> float:
    """The memory of this process and its workers, once every row has been read."""
    loader = DataLoader(
        Sums(lazyres.share(Boxes(count))),
        batch_size=None,
        num_workers=WORKERS,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    assert sum(loader) == sum(range(count))
    me = psutil.Process()
    return total_pss_mb([me, *me.children()])


def compare_memory(megabytes: float) -> None:
    # As from a JSON file, so that the pickle has each key once and each list in full.
    some = json.loads(json.dumps(list(map(box, range(500_000, 520_000)))))
    count = int(megabytes * 1e6 * len(some) / len(pickle.dumps(some, -1)))
    lines = []
    for method in ("fork", "spawn"):
        totals = []
        for rows in (0, count):  # a new process for each, so that the first leaves nothing behind
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                totals.append(process.submit(epoch_mb, rows, method).result())
        lines.append([method, *totals])
        added = (totals[1] - totals[0]) / megabytes
        target(f"share memory, {method}: added PSS / pickle", added, at_most=1.3)
    title = f"share: {count:,} COCO annotations, {megabytes:.0f} MB pickled, {WORKERS} workers"
    table(title, ["Start", "PSS, no data (MB)", "share"], lines)


def main() -> None:
    compare_lookups()
    compare_memory(MEGABYTES)
