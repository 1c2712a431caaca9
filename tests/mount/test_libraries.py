"""The table's lighter libraries, and `local`. tests/integrations has the others."""

import errno
import filecmp
import os
import pickle
import shutil
import sqlite3
import tempfile
import threading
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest

import lazyres
from lazyres._mount.patching import stand_in_class
from tests.support import PICKLING, WINE, epoch, libraries, loader, run_script
from tests.support.buckets import content
from tests.support.cache import in_another_job
from tests.support.libraries import Reads
from tests.support.mount import mount

MB = 1 << 20
WRITERS = {
    libraries.by_cv2: libraries.write_cv2,
    libraries.by_lmdb: libraries.write_lmdb,
    libraries.by_parquet: libraries.write_parquet,
    libraries.by_safetensors: libraries.write_safetensors,
    libraries.by_video_capture: libraries.write_cv2,
}
if WINE:  # where it does not load
    del WRITERS[libraries.by_safetensors]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.mark.versions
@pytest.mark.parametrize("read", WRITERS)
def test_library_reads_what_it_reads_from_the_folder(data, read):
    WRITERS[read](data)
    np.testing.assert_equal(read(lazyres.mount(data)), read(str(data)))


def test_overlapping_samples_in_workers_read_the_same(data, server, tmp_path, quick_start_method):
    for write in set(WRITERS.values()):
        write(data)
    reads = [*WRITERS] * 3
    dataset = Reads(mount(server, cache="30MB", cache_dir=tmp_path / "cache"), reads)
    batches = loader(dataset, quick_start_method, 2, 8, lazyres.DataLoader, concurrency="auto")
    np.testing.assert_equal(epoch(batches), list(Reads(str(data), reads)))


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_libraries_read_the_members_of_an_archive(data, tmp_path, kind):
    for write in set(WRITERS.values()):
        write(data)
    archive = shutil.make_archive(str(tmp_path / "all"), kind, data)
    root = lazyres.mount(archive, cache="30MB", cache_dir=tmp_path / "cache")
    with lazyres.local(root) as folder:
        assert files_below(folder) == files_below(data)
    np.testing.assert_equal(list(Reads(root, [*WRITERS])), list(Reads(str(data), [*WRITERS])))


def test_row_group_costs_about_its_bytes(data, server):
    from pyarrow import parquet

    libraries.write_parquet(data)
    root = mount(server)
    assert parquet.ParquetFile(f"{root}/a.parquet").read_row_group(5).num_rows == 40_000
    assert server.stats()["bytes"] < (data / "a.parquet").stat().st_size / 3


class Rows:
    def __init__(self, path):
        self.env = lmdb.open(path, readonly=True, lock=False)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with self.env.begin() as txn:
            return txn.get(b"%d" % index)


def test_threads_still_share_an_lmdb_environment_after_a_mount(data):
    libraries.write_lmdb(data)
    lazyres.mount(data)

    class Lazy(Rows):
        env = lazyres.LazyResource(lambda self: lmdb.open(f"{data}/rows.lmdb", readonly=True))

        def __init__(self):
            pass

    dataset = Lazy()
    batches = loader(dataset, None, batch_size=2, kind=lazyres.DataLoader, worker_type="thread")
    assert epoch(batches) == [libraries.noise(9000, seed=number).tobytes() for number in range(8)]
    assert lazyres.stats(dataset)["env"].builds == 1


def test_lmdb_that_the_first_sample_opens_is_opened_once(data, server):
    libraries.write_lmdb(data)
    path = f"{mount(server)}/rows.lmdb"

    attempts = []

    class Lazy(Rows):
        def __init__(self):
            self.env = None

        def __getitem__(self, index):
            if self.env is None:
                attempts.append(index)
                self.env = lmdb.open(path, readonly=True)
            return super().__getitem__(index)

    rows = lazyres.Concurrent(Lazy(), 8).__getitems__(list(range(8)))
    assert attempts == [0]
    assert rows == [libraries.noise(9000, seed=number).tobytes() for number in range(8)]


@pytest.mark.timeout(20)
def test_call_under_the_datasets_own_lock_keeps_the_turn(data, server):
    libraries.write_video(data / "a.avi")
    path = f"{mount(server)}/a.avi"

    class Locked:
        lock = threading.Lock()

        def __getitem__(self, index):
            with self.lock:
                return len(libraries.frames_of(cv2.VideoCapture(path)))

    assert lazyres.Concurrent(Locked(), 4).__getitems__([0, 1, 2, 3]) == [12] * 4


@pytest.mark.parametrize("cache", [None, "9MB"])
def test_adopted_lmdb_is_reopened_in_workers(data, server, tmp_path, cache, monkeypatch):
    monkeypatch.setattr("lazyres._storage.copies._KEPT_BYTES", 0)
    libraries.write_lmdb(data)
    root = mount(server, cache=cache, cache_dir=cache and tmp_path / "cache")
    dataset = lazyres.adopt(Rows(f"{root}/rows.lmdb"))
    with lazyres.local(f"{root}/rows.mdb"):  # which takes the room of the earlier copy
        rows = epoch(loader(dataset, PICKLING, workers=1))
    assert rows == [libraries.noise(9000, seed=number).tobytes() for number in range(8)]


def test_what_would_go_wrong_in_silence_is_refused(data):
    libraries.write_lmdb(data)
    root = lazyres.mount(data)
    for call, code in [
        (lambda: lmdb.open(f"{root}/rows.lmdb"), errno.EROFS),
        (lambda: cv2.FileStorage(f"{root}/a.yml", cv2.FILE_STORAGE_WRITE), errno.EROFS),
        (lambda: cv2.VideoCapture(f"{root}/frame%04d.png"), errno.ENOTSUP),
    ]:
        with pytest.raises(OSError, match=r"Read-only|lazyres\.local") as caught:
            call()
        assert caught.value.errno == code
    assert not cv2.VideoCapture(f"{root}/none.avi").isOpened()
    with pytest.raises(lmdb.Error, match="none"):
        lmdb.open(f"{root}/none", readonly=True)
    assert pickle.loads(pickle.dumps(lmdb.open)) is lmdb.Environment


def test_subclass_of_a_stand_in_is_a_subclass_of_the_original():
    stand_in = stand_in_class(dict, lambda: "patched", __name__)

    class Subclass(stand_in):
        pass

    assert (stand_in(), Subclass(a=1), stand_in.fromkeys("a")) == ("patched", {"a": 1}, {"a": None})
    assert issubclass(Subclass, stand_in)


def test_files_of_one_size_are_compared_by_content(data):
    for name, text in {"a/x": "one", "a/y": "one", "b/x": "one", "b/y": "two"}.items():
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_text(text)
    root = lazyres.mount(data)
    assert filecmp.cmp(f"{root}/a/x", f"{root}/a/y")
    assert not filecmp.cmp(f1=f"{root}/b/x", f2=f"{root}/b/y", shallow=True)
    assert filecmp.dircmp(f"{root}/a", f"{root}/b").diff_files == ["y"]


def test_file_can_be_reopened_through_its_type(data):
    (data / "a").write_bytes(b"data")
    with open(f"{lazyres.mount(data)}/a", "rb") as file:
        pass
    with type(file)(file.name, "rb") as again:
        assert (again.name, again.read()) == (file.name, b"data")


def test_large_copy_for_a_few_bytes_is_announced_once_in_a_job(data, tmp_path):
    with open(data / "tokens.bin", "wb") as file:
        file.truncate(40 * MB)
    source = """
        import logging, sys, lazyres, numpy

        logging.basicConfig(stream=sys.stdout)
        for path in sys.argv[1:]:
            root = lazyres.mount(path)
            if path.endswith("asked"):
                with lazyres.local(f"{root}/tokens.bin"):
                    print("no warning")
            numpy.memmap(f"{root}/tokens.bin", "u2", "r")[9]
    """
    folders = [tmp_path / name for name in ("asked", "first", "second")]
    for folder in folders:
        folder.mkdir()
        os.link(data / "tokens.bin", folder / "tokens.bin")
    silent, warning = run_script(tmp_path, source, *folders).splitlines()
    assert silent == "no warning"
    assert "first/tokens.bin (41.9 MB) is copied" in warning
    assert "lazyres.array" in warning


@pytest.mark.quick
def test_local_gives_an_ordinary_path_back(tmp_path):
    for path in (tmp_path, "relative/none", b"bytes", "s3://bucket/key"):
        with lazyres.local(path) as same:
            assert same is path


@pytest.mark.quick
@pytest.mark.parametrize("spell", [str, Path, os.fsencode])
def test_local_gives_a_real_file_in_the_same_spelling(data, temporary, spell):
    with sqlite3.connect(data / "rows.v1.db") as database:
        database.execute("create table rows as select 7")
    database.close()
    root = lazyres.mount(data)
    with lazyres.local(spell(f"{root}/rows.v1.db")) as path:
        assert type(path) is type(spell("a"))
        assert os.fsdecode(path).endswith(".v1.db")
        database = sqlite3.connect(path)
        assert database.execute("select * from rows").fetchall() == [(7,)]
        database.close()
    assert os.listdir(temporary) == []
    with pytest.raises(FileNotFoundError, match="none"):
        lazyres.local(spell(f"{root}/none")).__enter__()


FILES = {"model/large": MB, "model/empty": 0, "model/deep/small": 99, "model2/other": 9, "top": 9}


def write(folder):
    for name, size in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content(name, size))


def files_below(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def refuse(*_):
    raise OSError(errno.EXDEV, "no link")


@pytest.mark.versions
@pytest.mark.parametrize("cache", [None, "9MB"])
@pytest.mark.parametrize("refused", [[], ["link"], ["link", "symlink"]])
def test_local_gives_a_real_folder(data, tmp_path, temporary, monkeypatch, cache, refused):
    write(data)
    root = lazyres.mount(data, cache=cache, cache_dir=cache and tmp_path / "cache")
    monkeypatch.setattr("lazyres._storage.copies._SMALL", 2 * MB)  # so that no copy is kept
    for name in refused:
        monkeypatch.setattr(os, name, refuse)
    for rest in ("", "/model", "/model2/../model/deep/"):
        with lazyres.local(root + rest) as folder:
            assert files_below(folder) == files_below(f"{data}{rest}")
            assert Path(folder).is_relative_to(temporary)
        assert os.listdir(temporary) == []


def test_folder_is_fetched_once_on_a_machine(data, server, tmp_path):
    write(data)
    options = {"endpoint_url": server.url, "cache": "9MB", "cache_dir": tmp_path / "cache"}

    def job():
        root = lazyres.mount("s3://bucket/data", **options)
        with lazyres.local(f"{root}/model") as folder:
            return files_below(folder)

    assert in_another_job(job) == in_another_job(job) == files_below(data / "model")
    assert server.stats()["get"] == 2
