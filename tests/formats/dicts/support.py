import os
import pickle
import time
from pathlib import Path

import lazyres


class Labels(lazyres.LazyDataset):
    labels = lazyres.pickle_dict(
        lambda self: self.path,
        cache_dir=lambda self: self.cache,
        storage_options=lambda self: self.options,
        trusted=lambda self: self.trusted,
    )

    def __init__(self, path, cache=None, options=None, length=12, trusted=False):
        self.trusted = trusted
        self.path, self.options, self.length = path, options, length
        self.cache = cache or Path(path).parent / "cache"

    def __len__(self):
        return self.length  # not the dict's, so that its first use is in a worker

    def __getitem__(self, index):
        key = self.labels.key_at(index)
        return key, self.labels[key]


def saved(folder, data, name="labels.pkl"):
    path = folder / name
    path.write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return path


def through_cache(folder, data):
    return Labels(saved(folder, data)).labels


def cached_files(folder):
    """All but the machines' records, and what Windows deletes as soon as nothing maps it."""
    paths = (folder / "cache").iterdir()
    return sorted(path for path in paths if path.suffix not in (".json", ".removed"))


class OnLoad:
    """Unpickles as `function(*args)`, so a test can act in the middle of a conversion."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def log_pid(log, seconds=0.0):
    with open(log, "a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(seconds)


def logged(log):
    return [int(pid) for pid in log.read_text().split()] if log.exists() else []
