"""A call that misses is repeated. That changes no answer, and leaves nothing behind."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import lazyres
from lazyres._formats.hdf5 import calls, objects
from lazyres._formats.hdf5.file_object import FileObject
from lazyres._formats.hdf5.objects import RemoteH5File
from lazyres._os.private.data_libraries import holds_global_lock
from lazyres._storage import blocks
from lazyres._storage.backend import Version
from lazyres._storage.file import File
from tests.formats.hdf5.trees import SAMPLES, survey, visited, write_tree
from tests.support import epoch, loader
from tests.support.hdf5 import FileRows, assert_same, numbers, on_s3, write

FORMATS = pytest.mark.parametrize("libver", [None, "latest"])


class InMemory(File):
    """A remote file that notes its reads, and fails them on demand."""

    is_remote, name, identity = True, "a.h5", "a.h5"

    def __init__(self, path):
        self.data, self.reads, self.in_place = path.read_bytes(), 0, 0
        self.size, self.version = len(self.data), Version(len(self.data), "")
        self.is_down = lambda: False

    def is_version(self, version):
        return True

    def _read(self, start, stop):
        self.reads += 1
        self.in_place += holds_global_lock()
        if self.is_down():
            raise ConnectionError("down")
        return self.data[start:stop]


@pytest.fixture
def memory_of(monkeypatch):
    """Limits what the process keeps. With 0, every read of every call misses once."""

    def limit(size):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", 512)
        monkeypatch.setattr(objects, "READ_AHEAD", 1024)
        for cache in (blocks.chunk_cache(), blocks.block_cache()):
            for name, value in vars(blocks.ChunkCache(size)).items():
                monkeypatch.setattr(cache, name, value)

    return limit


def surveys(file, seed=0):
    return [survey(file, i, seed) for i in range(SAMPLES)]


def expected(path):
    with h5py.File(path) as file:
        return surveys(file)


@FORMATS
@pytest.mark.parametrize("user_block", [None, 512])
def test_a_miss_at_every_read_changes_no_answer(tmp_path, memory_of, libver, user_block):
    path = write_tree(tmp_path / "a.h5", 1, libver, userblock_size=user_block)
    memory_of(0)
    with RemoteH5File(InMemory(path)) as file:
        assert isinstance(file, h5py.File)
        assert surveys(file) == expected(path)
        with h5py.File(path) as local:
            assert visited(file.visit) == visited(local.visit)


def test_hdf5_never_misses_a_later_part_of_an_object_header(tmp_path, memory_of, monkeypatch):
    """HDF5 2 bears that, but 1.14 then loses attributes or crashes."""
    remote = InMemory(write_tree(tmp_path / "a.h5", 1, "latest"))
    begun, ended, read = [], [], FileObject.read

    def noting(self, size):
        begun.append(signature := remote.data[self.tell() :][:4])
        data = read(self, size)
        ended.append(signature)
        return data

    memory_of(0)
    monkeypatch.setattr(FileObject, "read", noting)
    survey(RemoteH5File(remote), 0)
    assert begun.count(b"OHDR") > ended.count(b"OHDR")
    assert begun.count(b"OCHK") == ended.count(b"OCHK") > 0


class Surveys(FileRows):
    def __getitem__(self, i):
        return survey(self.file, i, 2)


@pytest.mark.parametrize(("libver", "concurrency"), [(None, 4), ("latest", "auto")])
def test_every_answer_equals_h5py_under_concurrent_with_faults_and_a_tiny_cache(
    serve_s3, tmp_path, memory_of, libver, concurrency
):
    (tmp_path / "data").mkdir()
    path = write_tree(tmp_path / "data" / "a.h5", 2, libver)
    server = serve_s3(tmp_path, faults={"503": 0.01, "reset": 0.01, "truncate": 0.01}, seed=1)
    memory_of(8000)
    dataset = lazyres.Concurrent(on_s3(server, path, SAMPLES, kind=Surveys), concurrency)
    assert epoch(loader(dataset, workers=0, batch_size=SAMPLES)) == expected(path)
    assert any(name.startswith("fault") for name in server.stats())


@FORMATS
@pytest.mark.parametrize("in_place", [False, True])
def test_an_outage_is_an_error_and_spoils_no_later_answer(
    tmp_path, memory_of, monkeypatch, libver, in_place
):
    path = write_tree(tmp_path / "a.h5", 3, libver)
    memory_of(0)
    if in_place:  # from each call's second attempt on
        monkeypatch.setattr(calls, "_COSTLY_SECONDS", -1)
    file, draws, failures = RemoteH5File(remote := InMemory(path)), random.Random(0), 0
    with h5py.File(path) as local:
        for ask in QUESTIONS:
            for i in range(SAMPLES):
                remote.is_down = lambda: draws.random() < 0.1
                try:
                    assert ask(file, f"s{i}") == ask(local, f"s{i}")
                except ConnectionError:
                    failures += 1
    remote.is_down = lambda: False
    assert failures > 5
    assert surveys(file) == expected(path)


QUESTIONS = [
    lambda file, name: f"{name}/deep/ragged" in file,
    lambda file, name: file.get(f"{name}/x") is not None,
    lambda file, name: file[name]["virtual"][3].tolist(),
    lambda file, name: [key in file[name].attrs for key in ("x", "a9")],
    lambda file, name: list(file[name].keys()),
    lambda file, name: visited(file[name].visit),
]


def test_an_outage_does_not_leave_a_referenced_object_without_a_name(tmp_path, memory_of):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.attrs["first"] = file.create_group("a/b").create_dataset("x", data=1).ref
    memory_of(0)
    file = RemoteH5File(remote := InMemory(path))
    found = file[file.attrs["first"]]
    remote.is_down = lambda: True
    with pytest.raises(ConnectionError):
        found.name  # noqa: B018
    remote.is_down = lambda: False
    assert found.name == "/a/b/x"


def test_misses_leave_no_identifier_and_no_garbage(tmp_path, memory_of):
    remote = InMemory(write_tree(tmp_path / "a.h5", 4))
    memory_of(0)
    gc.collect()
    before = h5py.h5f.get_obj_count()
    gc.disable()
    try:
        file = RemoteH5File(remote)
        file_object = weakref.ref(file.file_object)
        survey(file, 0)
        del file  # unclosed
        assert file_object() is None
        assert h5py.h5f.get_obj_count() == before
    finally:
        gc.enable()


def test_a_visit_calls_back_once_outside_h5py_and_can_end_early(tmp_path, memory_of):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for i in range(400):
            file[f"{i:03}/x"] = i
    memory_of(0)
    seen, file = [], RemoteH5File(remote := InMemory(path))

    def note(name, member):
        seen.append((name, holds_global_lock()))
        return member[()] if name == "002/x" else None

    assert file.visititems(note) == 2
    assert seen == [(f"00{i}{end}", False) for i in range(3) for end in ("", "/x")]
    assert remote.reads < 300
    assert not any(holds_global_lock() for _ in file["000"].items())


def test_a_call_with_many_misses_is_not_quadratic(tmp_path, memory_of, monkeypatch):
    path = write(tmp_path / "a.h5", data := numbers(300, 200), chunks=(1, 200), compression="lzf")
    memory_of(0)
    dataset = RemoteH5File(InMemory(path), rdcc_nbytes=0)["x"]
    reads, read = [], calls.H5pyCall.read
    monkeypatch.setattr(calls.H5pyCall, "read", lambda *a: reads.append(1) or read(*a))
    monkeypatch.setattr("time.thread_time", lambda: len(reads) / 1000)  # a millisecond a read
    # No chunk is foreseen for a mask, so they are missed one by one.
    assert np.array_equal(dataset[np.ones(300, bool)], data)
    assert 300 < len(reads) < 600


def test_threads_share_a_file_and_wait_outside_h5py(tmp_path, memory_of, monkeypatch):
    monkeypatch.setattr(calls, "_COSTLY_SECONDS", 60)
    memory_of(5000)
    path = write(tmp_path / "a.h5", data := numbers(64, 200), chunks=(2, 100), compression="lzf")
    file = RemoteH5File(remote := InMemory(path))
    with ThreadPoolExecutor(8) as threads:
        assert np.array_equal(np.stack([*threads.map(lambda i: file["x"][i], range(64))]), data)
        assert not remote.in_place
        own = h5py.Dataset(file["x"].id)
        assert np.array_equal(np.stack([*threads.map(own.__getitem__, range(64))]), data)
        assert remote.in_place


def test_a_read_inside_a_callback_of_h5py_is_made_in_place(tmp_path, memory_of):
    memory_of(0)
    path, rows = write(tmp_path / "a.h5", data := numbers(4, 200)), []
    file = RemoteH5File(InMemory(path))
    with h5py.File(path) as local:
        local.visit(lambda name: rows.append(file[name][3]))
    assert_same(rows[0], data[3])


def test_openings_of_one_version_share_blocks(tmp_path):
    remote = InMemory(write_tree(tmp_path / "a.h5", 5))
    first, reads = survey(RemoteH5File(remote), 3), remote.reads
    assert survey(RemoteH5File(remote), 3) == first
    assert remote.reads == reads


def test_idle_files_close_in_hdf5_and_reopen_unnoticed(tmp_path):
    limit, count = 128, 136
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    files = [RemoteH5File(InMemory(write(tmp_path / "a.h5", [i]))) for i in range(count)]
    kept, numbers_of = files[0]["x"], {file: i for i, file in enumerate(files)}
    assert [file["x"][0] for file in files] == list(range(count))
    assert [numbers_of[file] for file in files] == list(range(count))
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) <= before + limit + 1  # and `kept`
    assert kept == files[0]["x"]
    for file in files:
        file.close()
        assert not file
        with pytest.raises((KeyError, ValueError)):
            file["x"]
    assert not kept
