"""An adopted dataset against the same class fixed by hand, and what the call itself costs."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
import zipfile
from pathlib import Path

import h5py
import lmdb
import numpy as np
from torch.utils.data import DataLoader, Dataset

import lazyres
from benchmarks.harness import interleave, table, target

# Small rows and no decoding, so that nothing hides the cost of reaching the handle.
COUNT, WIDTH, SHARDS = 4096, 256, 64
BATCH, WORKERS, ROUNDS, SECONDS_A_ROUND = 64, 2, 31, 0.15
ROWS = np.random.default_rng(0).integers(256, size=(COUNT, WIDTH), dtype=np.uint8)


def write_files(folder: Path) -> None:
    np.save(folder / "rows.npy", ROWS)
    with h5py.File(folder / "rows.h5", "w") as file:
        file["rows"] = ROWS
    for shard in range(SHARDS):
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            file["rows"] = ROWS[shard::SHARDS]
    with zipfile.ZipFile(folder / "rows.zip", "w") as archive:
        for index, row in enumerate(ROWS):
            archive.writestr(str(index), row.tobytes())
    with lmdb.open(str(folder / "db"), sync=False) as env, env.begin(write=True) as txn:
        for index, row in enumerate(ROWS):
            txn.put(b"%d" % index, row.tobytes())


# How each kind of handle is opened, and the expression that reads a row from it.
KINDS = {
    "h5py dataset": (
        lambda folder: h5py.File(folder / "rows.h5")["rows"],
        "self.handle[i]",
    ),
    f"list of {SHARDS} h5py datasets": (
        lambda folder: [h5py.File(folder / f"{shard}.h5")["rows"] for shard in range(SHARDS)],
        "self.handle[i % SHARDS][i // SHARDS]",
    ),
    "lmdb": (
        lambda folder: lmdb.open(str(folder / "db"), readonly=True, lock=False),
        "np.frombuffer(self.handle.begin().get(b'%d' % i), np.uint8).copy()",
    ),
    "zip": (
        lambda folder: zipfile.ZipFile(folder / "rows.zip"),
        "np.frombuffer(self.handle.read(str(i)), np.uint8).copy()",
    ),
    "memmap": (
        lambda folder: np.load(folder / "rows.npy", mmap_mode="r"),
        "np.array(self.handle[i])",
    ),
}

# From source, so that neither class pays for a call that real code would not make.
CLASSES = """
class Original(Dataset):
    def __init__(self, folder):
        self.handle = open_handle(folder)
    def __getitem__(self, i):
        return {read}

class FixedByHand(Dataset):
    def __init__(self, folder):
        self.folder, self.handle = folder, None
    def __getitem__(self, i):
        if self.handle is None:
            self.handle = open_handle(self.folder)
        return {read}
"""


def samples_a_second(loader: DataLoader, order: list[int]) -> float:
    started = time.perf_counter()
    batches = list(loader)
    seconds = time.perf_counter() - started
    assert np.array_equal(np.concatenate(batches), ROWS[order])
    return len(order) / seconds


def compare(folder: Path, open_handle: object, read: str, workers: int) -> tuple[float, ...]:
    """Median rates by hand and adopted, and the median ratio between neighbouring runs."""
    names = {**globals(), "open_handle": open_handle}
    exec(CLASSES.format(read=read), names)
    order = np.random.default_rng(1).permutation(COUNT).tolist()
    cases = {}
    for name, make in (
        ("by hand", lambda: names["FixedByHand"](folder / "by hand")),
        ("adopted", lambda: lazyres.adopt(names["Original"](folder / "adopted"))),
    ):
        options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        loader = DataLoader(make(), BATCH, sampler=order, num_workers=workers, **options)
        cases[name] = functools.partial(samples_a_second, loader, order)
        cases[name]()
    order *= max(round(cases["by hand"]() * SECONDS_A_ROUND / COUNT), 1)
    hand, adopted = interleave(cases, ROUNDS).values()
    ratios = [ours / theirs for ours, theirs in zip(adopted, hand, strict=True)]
    return statistics.median(hand), statistics.median(adopted), statistics.median(ratios)


class Indexed(Dataset):
    def __init__(self, folder: Path, items: list[object]) -> None:
        self.file, self.items = h5py.File(folder / "rows.h5"), items


def seconds_to_adopt(dataset: Dataset) -> float:
    started = time.perf_counter()
    lazyres.adopt(dataset)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for side in ("by hand", "adopted"):  # lmdb opens a path once in a process
            (folder / side).mkdir()
            write_files(folder / side)
        rows = [(kind, *compare(folder, *how, WORKERS)) for kind, how in KINDS.items()]
        title = f"Samples a second: {WIDTH}-byte rows, {WORKERS} workers, batches of {BATCH}"
        table(title, ["Handle", "Fixed by hand", "Adopted", "Ratio"], rows)
        for kind, *_, ratio in rows:
            target(f"adopted {kind} against the class fixed by hand", ratio, at_least=0.9)
        lists = {
            "strings": lambda: list(map(str, range(10_000_000))),
            "(label, path) pairs": lambda: list(enumerate(["a.jpg"] * 10_000_000)),
        }
        costs = [
            (kind, seconds_to_adopt(Indexed(folder / "adopted", make())))
            for kind, make in lists.items()
        ]
        table("Adopting a dataset that holds ten million items", ["Items", "Seconds"], costs)
