"""How soon four workers that are not forked give their first batch."""

import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import interleave, table, target

LOADERS = {"stock": "The stock loader", "spdl": "SPDL's loader", "lazyres": "lazyres.DataLoader"}
SMALL_ROWS = 256
LARGE_ROWS = 500_000

# A worker imports the script again, so this is one of its own, with only the usual imports.
SCRIPT = """
import json
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Annotations(Dataset):
    def __init__(self, count):
        self.rows = [{"path": f"train/{i:08}.jpg", "label": i % 1000} for i in range(count)]

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return torch.from_numpy(np.zeros(128, np.float32)), self.rows[index]["label"]


if __name__ == "__main__":
    name, method, rows, epochs = sys.argv[1:]
    make = DataLoader
    if name == "lazyres":
        from lazyres import DataLoader as make
    if name == "spdl":
        from spdl.dataloader import get_pytorch_dataloader as make
    loader = make(Annotations(int(rows)), 32, num_workers=4, multiprocessing_context=method)
    seconds = []
    for _ in range(int(epochs)):
        started = time.perf_counter()
        batches = iter(loader)
        labels = next(batches)[1].tolist()
        seconds.append(time.perf_counter() - started)
        for batch in batches:
            labels += batch[1].tolist()
        assert sorted(labels) == list(range(256))
    print(json.dumps(seconds))
"""


def first_batches(loader: str, method: str, rows: int, epochs: int) -> list[float]:
    """Return each epoch's seconds from `iter` to its first batch, in a new interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "train.py"
        script.write_text(SCRIPT)
        arguments = [loader, method, str(rows), str(epochs)]
        output = subprocess.check_output([sys.executable, "-Wignore", script, *arguments])
    seconds: list[float] = json.loads(output)
    return seconds


def measure(method: str, rows: int, epochs: int) -> list[dict[str, float]]:
    """Return each epoch's median for each loader."""
    runs = interleave(
        {name: partial(first_batches, name, method, rows, epochs) for name in LOADERS}
    )
    return [
        {name: statistics.median(run[epoch] for run in runs[name]) for name in LOADERS}
        for epoch in range(epochs)
    ]


def main() -> None:
    first, later = measure("forkserver", SMALL_ROWS, epochs=2)
    cases = {
        "forkserver, first epoch": first,
        "forkserver, a later epoch": later,
        "spawn, a small dataset": measure("spawn", SMALL_ROWS, epochs=1)[0],
        f"spawn, a list of {LARGE_ROWS:,} rows": measure("spawn", LARGE_ROWS, epochs=1)[0],
    }
    table(
        "Seconds from `iter` to the first batch, with four workers",
        ["Start", *LOADERS.values()],
        [[case, *seconds.values()] for case, seconds in cases.items()],
    )
    for epoch, seconds, bound in (("first", first, 3), ("a later", later, 10)):
        name = f"Four forkserver workers to the first batch of {epoch} epoch, over the stock loader"
        target(name, seconds["stock"] / seconds["lazyres"], at_least=bound)
