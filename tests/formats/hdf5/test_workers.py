"""Local files in workers: start methods, plugins, locks and descriptors."""

import contextlib
import errno
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest

import lazyres
from tests.support import epoch, loader, needs_fork, posix_only, run_script
from tests.support.hdf5 import FileRows, Rows, assert_same, numbers, write
from tests.support.servers import WORKERS, owner_of

DATA = numbers(64, 16)


class Both(FileRows):
    def __getitem__(self, i):
        return self.x[i] + self.file["x"][i]


def test_workers_read_right_after_use_in_the_parent(tmp_path, quick_start_method):
    rows = Both(write(tmp_path / "a.h5", DATA), 64)
    rows[0]
    assert_same(np.stack(epoch(loader(rows, quick_start_method))), 2 * DATA)
    assert_same(rows[9], 2 * DATA[9])


class Buffered(FileRows):
    file = lazyres.h5_file(lambda self: self.path, driver="stdio")


def test_forked_workers_do_not_share_the_parents_file_position(tmp_path):
    rows = Buffered(write(tmp_path / "a.h5", data := numbers(2000, 1500)), 2000)
    assert rows.file.driver == "stdio"
    order = np.random.default_rng(0).permutation(2000).tolist()
    samples = epoch(loader(rows, workers=4, batch_size=100, sampler=order))
    assert np.array_equal(samples, data[order])


PLUGIN_SCRIPT = """
    import multiprocessing, sys, lazyres

    class Data:
        file, x = lazyres.h5_file("a.h5"), lazyres.h5_array("a.h5", "x")

    def read(field):
        assert "hdf5plugin" not in sys.modules
        data = Data()
        return float((data.x if field == "x" else data.file["x"])[63, 15])

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            print(pool.map(read, ["x", "file"], chunksize=1))
        sys.modules["hdf5plugin"] = None
        try:
            Data().x[0]
        except OSError as error:
            print(error)
"""


def test_plugin_filters_work_in_spawned_workers_and_a_missing_one_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # netCDF4 sets it as it is imported
    write(tmp_path / "a.h5", DATA, chunks=(32, 16), **hdf5plugin.Zstd())
    results, error = run_script(tmp_path, PLUGIN_SCRIPT).splitlines()
    assert results == "[1023.0, 1023.0]"
    assert "a.h5 needs HDF5 filter 32015" in error
    assert "pip install hdf5plugin" in error


def test_read_only_folder_stays_untouched(tmp_path):
    path = write(tmp_path / "data" / "a.h5", data := numbers(600, 4), chunks=(1, 4))
    path.chmod(0o444)
    path.parent.chmod(0o555)
    try:
        assert_same(
            np.stack(epoch(loader(Both(path, 600), workers=WORKERS, batch_size=100))), 2 * data
        )
        assert os.listdir(path.parent) == ["a.h5"]
    finally:
        path.parent.chmod(0o755)


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver=sys.argv[2]) as file:
    file.create_dataset("x", (9,), "i8", chunks=(1,))[:3] = 1
    if sys.argv[2] == "latest":
        file.swmr_mode = True
    file.flush()
    print(flush=True)
    sys.stdin.read()
    file["x"][3:] = 2
"""


@contextlib.contextmanager
def being_written(path, libver="earliest"):
    command = [sys.executable, "-c", WRITER, path, libver]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield


@posix_only("flock")
def test_file_that_a_writer_has_locked_is_refused_until_it_is_closed(tmp_path):
    path = tmp_path / "a.h5"
    arrays = [owner_of(lazyres.h5_array(path, "x", cache=cache)) for cache in (None, "1MB")]
    files = [owner_of(lazyres.h5_file(path, cache=cache)) for cache in (None, "1MB")]
    with being_written(path):
        for owner in arrays + files:
            with pytest.raises(BlockingIOError, match=r"a\.h5 is locked"):
                owner.value  # noqa: B018
        with pytest.raises(BlockingIOError, match=r"a\.h5 is locked"):
            h5py.File(f"{lazyres.mount(tmp_path)}/a.h5")
    for owner in arrays + files:
        lazyres.close(owner)
    assert (
        [owner.value[8] for owner in arrays] == [owner.value["x"][8] for owner in files] == [2, 2]
    )


@posix_only("flock")
def test_file_of_a_swmr_writer_is_read_with_swmr(tmp_path):
    with being_written(path := tmp_path / "a.h5", "latest"):
        with pytest.raises(OSError, match="swmr=True"):
            FileRows(path)[8]
        owner = owner_of(lazyres.h5_file(path, swmr=True))
        assert owner.value["x"][2] == 1


@posix_only("flock")
def test_file_system_without_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "unable to lock file")

    def open_file(file, name, *args, original=h5py.File.__init__, **options):
        if isinstance(name, str) and options.get("locking") is not False:
            no_locks()
        original(file, name, *args, **options)

    rows = Both(write(tmp_path / "a.h5", DATA))
    monkeypatch.setattr("fcntl.flock", no_locks)
    monkeypatch.setattr(h5py.File, "__init__", open_file)
    assert_same(rows[3], 2 * DATA[3])


@posix_only("a lock that lets a copy through")
def test_h5_file_that_is_overwritten_in_place_has_changed(tmp_path):
    rows = FileRows(path := write(tmp_path / "a.h5", DATA))
    path.chmod(0o600)
    assert_same(rows[3], DATA[3])
    path.write_bytes(write(tmp_path / "b.h5", -DATA).read_bytes())
    os.utime(path, (1, 1))  # whatever the resolution of the file system's clock
    with pytest.raises(lazyres.ChangedError, match=r"a\.h5"):
        rows[3]


@pytest.mark.parametrize("locking", [None, False])
def test_the_programs_own_handle_of_the_file_is_no_conflict(tmp_path, locking):
    rows = Both(path := write(tmp_path / "a.h5", DATA, compression="lzf"))
    with h5py.File(path, locking=locking) as before:
        assert_same(rows[3], 2 * DATA[3])
        with h5py.File(path, locking=locking) as after:
            lazyres.close(rows)
            assert before["x"][0, 1] == after["x"][0, 1] == 1


def test_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", DATA)
    monkeypatch.chdir(tmp_path)
    array = (rows := Rows("a.h5")).x
    monkeypatch.chdir("/")
    array.close()
    assert_same(rows[3], DATA[3])


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if str(folder) in file.path]


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_files_close_with_the_field_and_with_the_owner(tmp_path, compression):
    rows = Both(write(tmp_path / "a.h5", DATA, compression=compression))
    gc.disable()
    try:
        rows[0]
        assert open_files(tmp_path)
        lazyres.close(rows)
        assert not open_files(tmp_path)
        rows[0]
        del rows
        assert not open_files(tmp_path)
    finally:
        gc.enable()


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_eviction_never_closes_a_file_under_a_reading_thread(tmp_path, monkeypatch, limit):
    monkeypatch.setattr("lazyres._storage.file.MAX_OPEN", limit)
    shards = [
        Rows(write(tmp_path / f"{i}.h5", DATA + i, compression=(None, "gzip", "lzf")[i % 3]))
        for i in range(6)
    ]
    with ThreadPoolExecutor(6) as threads:
        firsts = list(threads.map(lambda i: shards[i // 2 % 6][0][0], range(400)))
    assert firsts == [i // 2 % 6 for i in range(400)]
    assert len(open_files(tmp_path)) <= limit


SHARDS_SCRIPT = """
    import os, resource, h5py, lazyres, numpy as np
    from torch.utils.data import ConcatDataset, DataLoader

    templates = []
    for options in ({}, {"chunks": (1,)}, {"compression": "lzf"}):
        with h5py.File("template.h5", "w") as file:
            file.create_dataset("x", data=np.frombuffer(b"12345678", "<i8"), **options)
        templates.append(open("template.h5", "rb").read())
    for i in range(3000):
        with open(f"{i}.h5", "wb") as file:
            file.write(templates[i % 3].replace(b"12345678", i.to_bytes(8, "little")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    class Shard(lazyres.LazyDataset):
        x = lazyres.h5_array(lambda self: self.path, "x")
        def __init__(self, path): self.path = path
        def __len__(self): return 1
        def __getitem__(self, i): return self.x[i]

    class Pooled(lazyres.LazyDataset):
        @lazyres.pool
        def shard(self, i): return h5py.File(f"{i}.h5")
        def __len__(self): return 3000
        def __getitem__(self, i):
            with self.shard(i) as file:
                return file["x"][0]

    order = np.random.default_rng(0).permutation(3000).tolist()
    for dataset in (ConcatDataset([Shard(f"{i}.h5") for i in range(3000)]), Pooled()):
        assert [dataset[i] for i in range(300)] == list(range(300))  # the workers inherit these
        batches = DataLoader(
            dataset, 100, sampler=order, num_workers=2, multiprocessing_context="fork"
        )
        assert np.concatenate(list(batches)).tolist() == order
        assert [dataset[i] for i in range(300)] == list(range(300))
"""


@needs_fork
def test_3000_files_under_a_limit_of_256_descriptors(tmp_path):
    run_script(tmp_path, SHARDS_SCRIPT)


class KeepsGroup(FileRows):
    def __getitem__(self, i):
        return self.group["x"][i]


def test_group_that_is_kept_in_an_attribute_can_be_adopted(tmp_path, quick_start_method):
    rows = KeepsGroup(write(tmp_path / "a.h5", DATA), 64)
    rows.group = rows.file["/"]
    assert_same(np.stack(epoch(loader(lazyres.adopt(rows), quick_start_method))), DATA)
