"""Record what a release stores, into `data/<commit>`. Recorded files never change afterwards.

PYTHONPATH=<a folder with only the release's package>:. python -P tests/released/record.py <commit>
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
import types
from pathlib import Path

import cloudpickle
import fsspec
import torch

import lazyres
from testbed import isolate_aws, slow_s3
from tests.released import datasets, loaders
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
        "declared-handles": datasets.DeclaredHandles(),
        "stand-ins": datasets.StandIns(),
        "shared": datasets.Shared(),
        "kept-views": datasets.KeptViews(),
        "concurrent-default": lazyres.Concurrent(datasets.WithFields()),
        "concurrent-auto": lazyres.Concurrent(datasets.WithFields(), "auto", max_bytes="1MB"),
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
        rows = lazyres.per_worker(lambda: [10, 11, 12, 13])

        def __getitem__(self, i):
            assert self.rows[i] == 10 + i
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


def record_options(output, folder):
    with slow_s3.running(folder.parent) as server:
        dataset = lazyres.adopt(datasets.Bare(), **datasets.fields_with_options())
        dataset.server = server.url
        dataset[0]
        dataset.server = None
        (output / "options.pkl").write_bytes(pickle.dumps(dataset, 2))
    stored = {
        "max-failures": lazyres.Concurrent(datasets.OneBad(), 2, max_failures=1),
        "reseed": lazyres.Concurrent(loaders.Numbers(), 2, reseed=True),
    }
    for name, dataset in stored.items():
        list(torch.utils.data.DataLoader(dataset, batch_size=2))
        (output / f"{name}.pkl").write_bytes(pickle.dumps(dataset, 2))


def saved_states(loader):
    """States from the second epoch, each with the two epochs that the loader gives after it."""
    list(loader)
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    after = loader.state_dict()
    third, fourth = list(loader), list(loader)
    return {
        "mid-epoch": {"state": states[1], "epochs": [batches[2:], third]},
        "last batch": {"state": states[-1], "epochs": [[], third]},
        "between epochs": {"state": after, "epochs": [third, fourth]},
    }


def states_of_rank(rank):
    orders = ("shuffle", "distributed")
    return {order: saved_states(loaders.seeded_loader(order, rank)) for order in orders}


def record_loaders(output):
    states = {order: saved_states(loaders.seeded_loader(order)) for order in loaders.ORDERS}
    write_json(output / "states.json", states)
    with tempfile.TemporaryDirectory() as folder:
        write_json(output / "states-of-ranks.json", loaders.in_two_ranks(states_of_rank, folder))
    loader = loaders.seeded_loader("shuffle")
    list(loader)
    (output / "loader.pkl").write_bytes(pickle.dumps(loader, 2))
    loader.load_state_dict(states["shuffle"]["mid-epoch"]["state"])
    (output / "loader-mid-epoch.pkl").write_bytes(pickle.dumps(loader, 2))


def record_batches(output):
    batches = {
        f"{seeding} {workers}": loaders.held_batches(seeding, workers)
        for seeding in loaders.SEEDINGS
        for workers in (0, 2)
    }
    write_json(output / "held-batches.json", batches)


def write_json(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def hide_source_paths():
    """Stored bytecode names its source file, which is a path on the recording machine."""
    reduce_code = cloudpickle.Pickler.dispatch_table[types.CodeType]

    def reduce_without_path(code):
        return reduce_code(code.replace(co_filename=os.path.basename(code.co_filename)))

    cloudpickle.Pickler.dispatch_table[types.CodeType] = reduce_without_path
    for name, module in list(sys.modules.items()):
        if name == "__main__" or name.startswith("lazyres"):
            module.__file__ = os.path.basename(module.__file__)


if __name__ == "__main__":
    output = DATA / sys.argv[1]
    output.mkdir()
    isolate_aws()
    record_batches(output)
    record_loaders(output)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["LAZYRES_CACHE_DIR"] = f"{temporary}/cache"
        folder = shutil.copytree(DATA / "files", Path(temporary).resolve() / "files")
        os.chdir(folder)
        set_times(folder)
        record_datasets(output, folder)
        hide_source_paths()
        record_classes_by_value(output)
        record_options(output, folder)
