"""Record what a release stores, into `data/<commit>`. Recorded files never change afterwards.

PYTHONPATH=<checkout of the release>:. python -P tests/released/record.py <commit>
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import cloudpickle
import fsspec
import torch

import lazyres
from tests.released import datasets
from tests.released.relocate import STORED_FOLDER, relocated, set_times, stored_inodes

DATA = Path(__file__).parent.resolve() / "data"


def record_datasets(output, folder):
    stored = {
        "plain-with-fields": datasets.PlainWithFields(),
        "with-fields": datasets.WithFields(),
        "concurrent": lazyres.Concurrent(datasets.WithFields(), 3),
        "adopted": lazyres.adopt(datasets.Handles()),
        "adopted-with-fields": lazyres.adopt(datasets.Bare(), **datasets.every_field()),
        "declared": datasets.Declared(),
    }
    stored["concurrent-adopted"] = lazyres.Concurrent(stored["adopted"], 3)
    for name, dataset in stored.items():
        list(torch.utils.data.DataLoader(dataset, batch_size=2))  # so that its fields are open
        data = relocated(
            pickle.dumps(dataset, 2), str(folder), STORED_FOLDER, stored_inodes(folder)
        )
        (output / f"{name}.pkl").write_bytes(data)
    torch.save({"dataset": stored["adopted-with-fields"]}, output / "checkpoint.pt")


def record_classes_by_value(output):
    """cloudpickle stores a local class whole, with the methods that lazyres has wrapped."""

    class Local(lazyres.LazyDataset):
        store = lazyres.object_store(lambda self: "store")

        def __getitem__(self, i):
            return self.store[str(i)][0]

    @lazyres.declare(rows=lazyres.h5_array("rows.h5", "x"))
    class Declared:
        def __init__(self):
            self.fs = fsspec.filesystem("file")

        def __getitem__(self, i):
            return int(self.rows[i]) if i % 2 else self.fs.cat_file("bytes")[i]

        def close(self):
            pass

    name = "by-value-{}.{}.pkl".format(*sys.version_info)  # bytecode is for one Python only
    (output / name).write_bytes(cloudpickle.dumps([Local(), Declared()]))


def record_batches(output):
    kinds = {"stock": torch.utils.data.DataLoader, "lazyres": lazyres.DataLoader}
    batches = {
        f"{name} {workers}": datasets.seeded_batches(kind, workers)
        for name, kind in kinds.items()
        for workers in (0, 2)
    }
    (output / "batches.json").write_text(json.dumps(batches) + "\n")


if __name__ == "__main__":
    (output := DATA / sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["LAZYRES_CACHE_DIR"] = f"{temporary}/cache"
        os.chdir(folder := shutil.copytree(DATA / "files", Path(temporary).resolve() / "files"))
        set_times(folder)
        record_datasets(output, folder)
        record_classes_by_value(output)
    record_batches(output)
