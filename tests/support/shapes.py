"""Datasets as research code writes them. None knows of lazyres, and each gives `row(i)`."""

import collections
import dataclasses
import functools
import os
import tarfile
import threading
import types
import zipfile

import fsspec
import h5py
import lmdb
import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

COUNT, WIDTH = 12, 16


def row(index, salt=0):
    return bytes((index * 17 + column + salt) % 256 for column in range(WIDTH))


ROWS = [row(index) for index in range(COUNT)]


def write_files(folder, salt=0):
    rows = [row(index, salt) for index in range(COUNT)]
    array = np.frombuffer(b"".join(rows), np.uint8).reshape(COUNT, WIDTH)
    with h5py.File(folder / "rows.h5", "w") as file:
        file["group/rows"] = array
        file["hex"] = [data.hex() for data in rows]
        file.attrs["count"] = COUNT
    (folder / "rows.bin").write_bytes(array.tobytes())
    np.save(folder / "rows.npy", array)
    np.savez(folder / "rows.npz", rows=array)
    with (
        zipfile.ZipFile(folder / "rows.zip", "w") as archive,
        tarfile.open(folder / "rows.tar", "w") as tar,
    ):
        for index, data in enumerate(rows):
            archive.writestr(str(index), data)
            (folder / f"{index}.bin").write_bytes(data)
            tar.add(folder / f"{index}.bin", str(index))
    with lmdb.open(str(folder / "db"), sync=False) as env, env.begin(write=True) as txn:
        for index, data in enumerate(rows):
            txn.put(b"%d" % index, data)
    with lmdb.open(str(folder / "named"), max_dbs=2, sync=False) as env:
        # Alike in everything that lmdb tells about a database, except the contents.
        for name, values in ((b"decoys", rows[::-1]), (b"rows", rows)):
            with env.begin(env.open_db(name), write=True) as txn:
                for index, data in enumerate(values):
                    txn.put(b"%d" % index, data)


def open_db(folder, name="db", **options):
    return lmdb.open(str(folder / name), readonly=True, **options)


class Rows(Dataset):
    def __len__(self):
        return COUNT


class H5File(Rows):
    def __init__(self, folder, **options):
        self.path = folder / "rows.h5"
        self.file = h5py.File(self.path, "r", **options)

    def __getitem__(self, index):
        return self.file["group/rows"][index].tobytes()


class OnlyTheH5Dataset(Rows):
    def __init__(self, folder):
        self.rows = h5py.File(folder / "rows.h5", "r", driver="stdio")["group/rows"]

    def __getitem__(self, index):
        return self.rows[index].tobytes()


class H5Family(Rows):
    def __init__(self, folder):
        file = h5py.File(folder / "rows.h5", "r")
        self.rows, self.group = file["group/rows"], file["group"]
        self.file = self.alias = file
        self.hex, self.attrs = file["hex"].asstr(), file.attrs

    def __getitem__(self, index):
        assert self.file is self.alias
        assert self.rows.file.id == self.group.file.id == self.file.id
        assert self.rows[index].tobytes().hex() == self.hex[index]
        return self.group["rows"][index % self.attrs["count"]].tobytes()


class Zip(Rows):
    def __init__(self, folder):
        self.archive = zipfile.ZipFile(folder / "rows.zip")
        self.members = self.archive.infolist()

    def __getitem__(self, index):
        return self.archive.read(self.members[index])


class Tar(Rows):
    def __init__(self, folder):
        self.archive = tarfile.open(folder / "rows.tar")  # noqa: SIM115
        self.members = self.archive.getmembers()

    def __getitem__(self, index):
        return self.archive.extractfile(self.members[index]).read()


class Npz(Rows):
    def __init__(self, folder):
        self.arrays = np.load(folder / "rows.npz")

    def __getitem__(self, index):
        return self.arrays["rows"][index].tobytes()


class Binary(Rows):
    def __init__(self, folder):
        self.file = (folder / "rows.bin").open("rb", buffering=0)

    def __getitem__(self, index):
        self.file.seek(index * WIDTH)
        return self.file.read(WIDTH)


class SlicedMemmap(Rows):
    def __init__(self, folder):
        whole = np.load(folder / "rows.npy", mmap_mode="r")
        self.left, self.right = whole[::-1, :5], np.asarray(whole)[:, 5:].T

    def __getitem__(self, index):
        assert type(self.left) is np.memmap
        return self.left[COUNT - 1 - index].tobytes() + self.right[:, index].tobytes()


class BufferOfAMemmap(Rows):
    def __init__(self, folder):
        self.buffer = memoryview(np.memmap(folder / "rows.bin", mode="r"))
        self.tail = np.frombuffer(self.buffer, np.uint8, offset=1)

    def __getitem__(self, index):
        assert np.shares_memory(self.tail, np.asarray(self.buffer))
        return np.frombuffer(self.buffer, np.uint8, WIDTH, index * WIDTH).tobytes()


class Filesystem(Rows):
    def __init__(self, folder):
        self.fs = fsspec.filesystem("dir", path=str(folder), fs=fsspec.filesystem("file"))

    def __getitem__(self, index):
        return self.fs.cat_file(f"{index}.bin")


class Lmdb(Rows):
    def __init__(self, folder, env=None):
        self.path = str(folder / "db")
        self.env = env or open_db(folder)

    def __getitem__(self, index):
        with self.env.begin() as txn:
            return txn.get(b"%d" % index)


def two_on_one_lmdb(folder):
    env = open_db(folder)
    halves = range(COUNT // 2), range(COUNT // 2, COUNT)
    return ConcatDataset([Subset(Lmdb(folder, env), half) for half in halves])


class OnlyTheTransaction(Rows):
    def __init__(self, folder):
        self.txn = open_db(folder, lock=False, max_readers=1).begin(buffers=True)

    def __getitem__(self, index):
        return self.txn.get(b"%d" % index).tobytes()


class NamedDatabases(Rows):
    def __init__(self, folder):
        env = open_db(folder, "named", max_dbs=2)
        self.decoys, self.rows = env.open_db(b"decoys"), env.open_db(b"rows")
        self.txn, self.rows_txn = env.begin(), env.begin(db=self.rows)

    def __getitem__(self, index):
        data = self.txn.get(b"%d" % index, db=self.rows)
        assert data == self.rows_txn.get(b"%d" % index)
        assert data == self.txn.get(b"%d" % (COUNT - 1 - index), db=self.decoys)
        return data


Shard = collections.namedtuple("Shard", "file width")


class Containers(Rows):
    def __init__(self, folder):
        files = [(folder / f"{index}.bin").open("rb") for index in range(COUNT)]
        self.as_list, self.as_tuple = files, tuple(files)
        self.by_name = {"files": {str(index): file for index, file in enumerate(files)}}
        self.records = [{"shard": Shard(file, WIDTH)} for file in files]
        self.ordered = collections.OrderedDict(enumerate(files))
        self.space = types.SimpleNamespace(files=files, first=files[0])

    def __getitem__(self, index):
        file, width = self.records[index]["shard"]
        assert file is self.as_list[index] is self.as_tuple[index] is self.ordered[index]
        assert file is self.by_name["files"][str(index)]
        assert self.space.files is self.as_list
        assert self.space.first is self.as_list[0]
        file.seek(0)
        return file.read(width)


class Reader:
    def __init__(self, folder, owner):
        self.archive, self.owner = zipfile.ZipFile(folder / "rows.zip"), owner

    def read(self, index):
        return self.archive.read(str(index))


class Helpers(Rows):
    def __init__(self, folder):
        self.readers = [Reader(folder, self) for _ in range(2)]
        self.read = zipfile.ZipFile(folder / "rows.zip").read
        self.last = functools.partial(self.read, str(COUNT - 1))

    def __getitem__(self, index):
        assert self.last() == self.read(str(COUNT - 1))
        return self.readers[index % 2].read(index)


class OpensByHand(Rows):
    """The usual fix, which `__len__` defeats."""

    _archive = None

    def __init__(self, folder):
        self.path = folder / "rows.zip"

    @property
    def archive(self):
        if self._archive is None:
            self._archive = zipfile.ZipFile(self.path)
        return self._archive

    def __len__(self):
        return len(self.archive.namelist())

    def __getitem__(self, index):
        return self.archive.read(str(index))


class OpensByHandInInit(OpensByHand):
    def __init__(self, folder):
        super().__init__(folder)
        self.count = len(self)


class CachesByHand(Rows):
    def __init__(self, folder):
        self.folder, self.files = folder, {}

    def __getitem__(self, index):
        if index not in self.files:
            self.files[index] = (self.folder / f"{index}.bin").open("rb", buffering=0)
        self.files[index].seek(0)
        return self.files[index].read()


class CachesForEachThread(Rows):
    def __init__(self, folder):
        self.path, self.local = (folder / "rows.zip").absolute(), threading.local()
        self[0]

    def __getitem__(self, index):
        if not hasattr(self.local, "archive"):
            self.local.archive = zipfile.ZipFile(self.path)
        return self.local.archive.read(str(index))


class CachedProperty(Zip):
    def __init__(self, folder):
        self.path = folder / "rows.zip"
        self.members = self.archive.infolist()

    @functools.cached_property
    def archive(self):
        return zipfile.ZipFile(self.path)


class StateIsItsDict(H5File):
    def __getstate__(self):
        return dict(self.__dict__)


class StateIsReadFromAttributes(H5File):
    def __getstate__(self):
        return self.path, self.file

    def __setstate__(self, state):
        self.path, self.file = state


class StateDropsTheHandle(H5File):
    def __getstate__(self):
        return {**self.__dict__, "file": None}


class StateDropsMoreThanTheHandle(Rows):
    def __init__(self, folder):
        self.path = folder / "rows.zip"
        self.open()

    def open(self):
        self.archive = zipfile.ZipFile(self.path)
        self.name = lambda index: str(index)

    def __getstate__(self):
        return {"path": self.path, "archive": None}

    def __getitem__(self, index):
        if self.archive is None:
            self.open()
        return self.archive.read(self.name(index))


class OwnReduce(H5File):
    def __reduce__(self):
        return type(self), (self.path.parent,)


class Forwards(Rows):
    def __init__(self, folder):
        self.rows = np.load(folder / "rows.npy", mmap_mode="r")

    def __getattr__(self, name):
        return getattr(self.rows, name)

    def __getitem__(self, index):
        return self.take(index, axis=0).tobytes()


class ForwardsFromItsDict(H5File):
    def __getattr__(self, name):
        return getattr(self.__dict__["file"], name)

    def __getitem__(self, index):
        assert len(vars(self)["file"]) == len(list(vars(self)["file"])) == 2
        return self.get("group/rows")[index].tobytes()


class Closes(Lmdb):
    def close(self):
        if self.env is not None:
            self.env.close()
            self.env = None

    def __del__(self):
        self.close()


@dataclasses.dataclass
class Record(Dataset):
    folder: os.PathLike
    file: h5py.File = dataclasses.field(init=False, default=None)

    def __post_init__(self):
        self.file = h5py.File(self.folder / "rows.h5", "r")

    __len__, __getitem__ = Rows.__len__, H5File.__getitem__


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenRecord:
    file: h5py.File

    __len__, __getitem__ = Rows.__len__, H5File.__getitem__


def frozen_record(folder):
    return FrozenRecord(h5py.File(folder / "rows.h5", "r"))


class Slots:
    __slots__ = ("file", "path")
    __init__, __len__, __getitem__ = H5File.__init__, Rows.__len__, H5File.__getitem__


class SlotsWithOwnState:
    __slots__ = ("file", "path")
    __init__, __len__, __getitem__ = H5File.__init__, Rows.__len__, H5File.__getitem__

    def __getstate__(self):
        return {name: getattr(self, name) for name in self.__slots__}

    def __setstate__(self, state):
        for name, value in state.items():
            setattr(self, name, value)


SHAPES = [
    *(H5File, OnlyTheH5Dataset, H5Family, Zip, Tar, Npz, Binary, SlicedMemmap, Filesystem),
    *(Lmdb, two_on_one_lmdb, OnlyTheTransaction, NamedDatabases, Containers, Helpers),
    *(OpensByHand, OpensByHandInInit, CachesByHand, CachedProperty),
    *(BufferOfAMemmap, CachesForEachThread),
    *(StateIsItsDict, StateIsReadFromAttributes, StateDropsTheHandle, StateDropsMoreThanTheHandle),
    *(OwnReduce, Forwards, ForwardsFromItsDict, Closes),
    *(Record, frozen_record, Slots, SlotsWithOwnState),
]


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]
