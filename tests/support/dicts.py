import bz2
import functools
import gzip
import io
import lzma
import os
import pickle
import time
import zlib
from pathlib import Path

import joblib
import torch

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


def bytes_of(save, data, **options):
    buffer = io.BytesIO()
    save(data, buffer, **options)
    return buffer.getvalue()


old_torch_save = functools.partial(torch.save, _use_new_zipfile_serialization=False)


SAVERS = {
    **{f"protocol {p}": functools.partial(pickle.dumps, protocol=p) for p in range(6)},
    **{
        module.__name__: lambda data, module=module: module.compress(pickle.dumps(data))
        for module in (gzip, bz2, lzma, zlib)
    },
    **{
        f"joblib {method}": functools.partial(bytes_of, joblib.dump, compress=method)
        for method in (0, "zlib", "gzip", "bz2", "lzma", "xz")
    },
    "torch": functools.partial(bytes_of, torch.save),
    "old torch": functools.partial(bytes_of, old_torch_save),
    "gzip torch": lambda data: gzip.compress(bytes_of(torch.save, data)),
    "gzip old torch": lambda data: gzip.compress(bytes_of(old_torch_save, data)),
}
