"""The classes in the stored pickles, which name them by module. Add to this file; never edit it.

Each reads the files of `data/files` from the working directory.
"""

import collections
import functools
import random
import zipfile

import fsspec
import h5py
import lmdb
import numpy as np
import torch

import lazyres

LENGTH = 4


def open_bytes(owner):
    return open("bytes", "rb")


def open_by_name(owner, name):
    return open(name, "rb")


class Sized:
    def __len__(self):
        return LENGTH


class PlainWithFields(Sized):
    """Without `LazyMixin`, a field that has been used leaves a mark in the pickle."""

    store = lazyres.object_store("store")
    rows = lazyres.h5_array("rows.h5", "x")
    labels = lazyres.pickle_dict("labels.pkl")
    part = lazyres.pool(open_by_name)

    def __getitem__(self, i):
        with self.part("bytes") as file:
            file.seek(i)
            byte = file.read(1)[0]
        return [self.store[str(i)][0], int(self.rows[i]), self.labels[i], byte]


class WithFields(PlainWithFields, lazyres.LazyDataset):
    def __init__(self):
        self.kept = self.labels.values()

    def __getitem__(self, i):
        return [*super().__getitem__(i), list(self.kept)[i]]


class Handles(Sized):
    """Every kind of handle that `adopt` reopens, and every kind of container that may hold one."""

    def __init__(self):
        self.file = open("bytes", "rb")  # noqa: SIM115
        self.h5 = h5py.File("rows.h5", "r")
        self.attrs = self.h5["x"].attrs
        self.zip, self.npz = zipfile.ZipFile("arrays.npz"), np.load("arrays.npz")
        self.map = np.memmap("bytes", "u1", "r")
        self.view, self.memory = self.map[::1], memoryview(self.map)
        self.env = lmdb.open("db", subdir=False, readonly=True, lock=False, max_dbs=2)
        self.db = self.env.open_db(b"named", create=False)
        self.txn = self.env.begin(db=self.db)
        self.fs = fsspec.filesystem("file")
        self.read_member = self.zip.read
        self.first_rows = functools.partial(np.take, self.map)
        x = self.h5["x"]
        self.containers = [
            [x],
            (x,),
            (x,) * 100,
            {0: x},
            collections.OrderedDict({0: x}),
            collections.defaultdict(list, {0: x}),
        ]

    def __getitem__(self, i):
        self.file.seek(i)
        numbers = [
            self.file.read(1)[0],
            self.h5["x"][i],
            self.attrs["numbers"][i],
            self.npz["x"][i],
            self.read_member("x.npy")[i - LENGTH],
            self.map[i],
            self.view[i],
            self.memory[i],
            self.txn.get(b"%d" % i, db=self.db)[0],
            self.fs.cat_file("bytes")[i],
            self.first_rows(i),
            *(container[0][i] for container in self.containers),
        ]
        return list(map(int, numbers))


class Bare(Sized):
    """Gets its fields from `adopt` or `declare`, so that they are in the pickle."""

    def __getitem__(self, i):
        with self.part("bytes") as part:
            part.seek(i)
            byte = part.read(1)[0]
        self.file.seek(i)
        numbers = [self.rows[i], self.h5["x"][i], self.labels[i], self.store[str(i)][0]]
        return [*map(int, numbers), self.fs.cat_file("bytes")[i], self.file.read(1)[0], byte]


def every_field():
    return {
        "file": lazyres.LazyResource(open_bytes, per="thread"),
        "part": lazyres.pool(open_by_name),
        "rows": lazyres.h5_array("rows.h5", "x"),
        "h5": lazyres.h5_file("rows.h5"),
        "labels": lazyres.pickle_dict("labels.pkl"),
        "store": lazyres.object_store("store"),
        "fs": lazyres.filesystem("file"),
        "s3": lazyres.s3_client(endpoint_url="http://127.0.0.1:9"),
        "served": lazyres.rpc_ref("127.0.0.1:9", authkey="unused"),
        "rref": lazyres.torch_rref(),
    }


@lazyres.declare(**every_field())
class Declared(Bare):
    pass


class Draws(lazyres.LazyDataset):
    """Whole numbers from each global generator, before and after a wait."""

    def __len__(self):
        return 20

    def draw(self):
        return [random.getrandbits(30), np.random.randint(2**30), torch.randint(2**30, ()).item()]

    def __getitem__(self, i):
        before = self.draw() if i % 2 else []
        with lazyres.waiting():
            pass
        return [i, *before, *self.draw()]


def collate_with_a_draw(samples):
    return [random.getrandbits(30), samples]


def seeded_batches(kind, workers, method=None):
    """Two shuffled epochs of `Draws` from one seed."""
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    options = {"multiprocessing_context": method, "timeout": 90} if workers else {}
    loader = kind(
        lazyres.Concurrent(Draws(), 3),
        batch_size=4,
        shuffle=True,
        num_workers=workers,
        collate_fn=collate_with_a_draw,
        **options,
    )
    return [list(loader), list(loader)]


def server_of(owner):
    return owner.server


def options_of(owner):
    return {"endpoint_url": owner.server, "anonymous": True}


def open_own_bytes():
    with open("bytes", "rb") as file:
        yield file


def close_file(file):
    file.close()


def fields_with_options():
    """They read `data/files` as the bucket `files` of the server at `owner.server`."""
    cache = {"cache": "10MB", "cache_dir": "cache", "hedge": False}
    return {
        "file": lazyres.LazyResource(open_bytes, close=close_file),
        "part": lazyres.pool(max_open=2, close=close_file)(open_by_name),
        "rows": lazyres.h5_array("s3://files/rows.h5", "x", storage_options=options_of, **cache),
        "h5": lazyres.h5_file(
            "s3://files/rows.h5", storage_options=options_of, rdcc_nbytes=12345, **cache
        ),
        "labels": lazyres.pickle_dict(
            "s3://files/labels.pkl", storage_options=options_of, cache_dir="cache", hedge=False
        ),
        "store": lazyres.object_store(
            "s3://files/store", endpoint_url=server_of, anonymous=True, **cache
        ),
        "fs": lazyres.filesystem("file", auto_mkdir=True),
        "s3": lazyres.s3_client(endpoint_url=server_of, anonymous=True, region_name="eu-west-1"),
        "served": lazyres.rpc_ref("127.0.0.1:9", timeout=5),
        "rref": lazyres.torch_rref(timeout=5),
    }


@lazyres.declare
class DeclaredHandles(Sized):
    def __init__(self):
        self.rows = h5py.File("rows.h5", "r")["x"]

    def __getitem__(self, i):
        return [int(self.rows[i])]


class StandIns(Sized):
    """`per_worker` of a function, of a generator function and of each kind of field."""

    def __init__(self):
        self.plain = lazyres.per_worker(functools.partial(open, "bytes", "rb"))
        self.file = lazyres.per_worker(open_own_bytes, per="thread")
        self.part = lazyres.per_worker(lazyres.pool(open_by_name))
        self.rows = lazyres.per_worker(lazyres.h5_array("rows.h5", "x"))
        self.h5 = lazyres.per_worker(lazyres.h5_file("rows.h5"))
        self.labels = lazyres.per_worker(lazyres.pickle_dict("labels.pkl"))
        self.store = lazyres.per_worker(lazyres.object_store("store"), per="thread")
        self.fs = lazyres.per_worker(lazyres.filesystem("file"))

    def __getitem__(self, i):
        self.plain.seek(i)
        return [self.plain.read(1)[0], *Bare.__getitem__(self, i)]


class Shared(Sized):
    """Each kind of container that `share` takes, and large parts of one."""

    def __init__(self):
        numbers = [10, 11, 12, 13]
        self.rows = lazyres.share([{"x": number} for number in numbers])
        self.tuple = lazyres.share(tuple(numbers))
        self.many_keys = lazyres.share({f"key {i}": 10 + i for i in range(100)})
        self.defaults = lazyres.share(collections.defaultdict(int, enumerate(numbers)))
        self.counts = lazyres.share(collections.Counter(dict(enumerate(numbers))))
        document = lazyres.share({"rows": [(number, bytes(17_000)) for number in numbers]})
        self.section = document["rows"]

    def __getitem__(self, i):
        return [
            self.rows[i]["x"],
            self.tuple[i],
            self.many_keys[f"key {i}"],
            self.defaults[i] + self.defaults["missing"],
            self.counts[i] + self.counts["missing"],
            self.section[i][0],
        ]


class KeptViews(Sized, lazyres.LazyDataset):
    labels = lazyres.pickle_dict("labels.pkl", cache_dir="cache", hedge=False)

    def __init__(self):
        self.mapping = self.labels
        self.keys = self.labels.keys()
        self.values = self.labels.values()
        self.items = self.labels.items()

    def __getitem__(self, i):
        return [self.mapping[list(self.keys)[i]], list(self.values)[i], list(self.items)[i][1]]


class OneBad(Sized):
    def __getitem__(self, i):
        if i == 2:
            raise ValueError("sample 2 is damaged")
        return i
