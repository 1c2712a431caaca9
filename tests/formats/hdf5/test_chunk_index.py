"""The chunk index is listed once, cheaply, and its cache can only save time."""

import os

import h5py
import numpy as np
import pytest
from torch.utils.data import Subset

from tests.support import epoch, loader
from tests.support.hdf5 import Rows, assert_same, numbers, on_s3, write

DATA = numbers(600, 4)


@pytest.fixture(scope="module")
def many(root):
    return write(root / "many" / "a.h5", numbers(120_000, 16), chunks=(1, 16))


def test_120000_chunks_are_listed_once_for_all_workers_and_epochs(server, many):
    picks = list(range(0, 120_000, 7_500))
    dataset = Subset(on_s3(server, many, 120_000), picks)
    requests = [server.stats()["requests"]]
    for _ in range(2):
        assert_same(np.stack(epoch(loader(dataset, workers=4))), numbers(120_000, 16)[picks])
        requests.append(server.stats()["requests"])
    first, second = np.diff(requests)
    nodes = many.read_bytes().count(b"TREE\x01")
    assert first < nodes + 50
    assert second < 50


def test_scattered_index_is_fetched_side_by_side_without_the_data(serve_s3, tmp_path):
    path = tmp_path / "data" / "a.h5"
    path.parent.mkdir()
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", data=(data := numbers(5000, 256)), chunks=(1, 256))
    server = serve_s3(tmp_path)
    server.hold(8, after=6)
    assert_same(on_s3(server, path)[4321], data[4321])
    stats = server.stats()
    assert stats["peak_in_flight"] >= 8
    assert stats["requests"] < path.read_bytes().count(b"TREE\x01") + 10
    assert stats["bytes"] < path.stat().st_size / 10


def test_index_in_one_piece_is_read_ahead(server, bucket):
    data = numbers(60_000, 32)
    path = write(bucket / "a.h5", data, "latest", chunks=(1, 32))
    before = server.stats()
    assert_same(on_s3(server, path)[59_999], data[59_999])
    moved = server.stats() - before
    assert moved["requests"] < 15  # of 60 pages
    assert moved["bytes"] < path.stat().st_size / 5


DAMAGE = {
    "empty": lambda data: b"",
    "cut off": lambda data: data[:-16],
    "two entries swapped": lambda data: data[:-32] + data[-16:] + data[-32:-16],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_cache_is_rebuilt(tmp_path, cache, damage):
    path = write(tmp_path / "a.h5", DATA, chunks=(1, 4))
    Rows(path)[0]
    (file,) = cache.iterdir()
    sound = file.read_bytes()
    file.write_bytes(damage(sound))
    assert_same(Rows(path)[:], DATA)
    assert file.read_bytes() == sound


def test_new_version_replaces_the_cached_index(tmp_path, cache):
    path = write(tmp_path / "a.h5", DATA, chunks=(1, 4))
    Rows(path)[0]
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", DATA.shape, DATA.dtype, chunks=(1, 4))
        for i in reversed(range(len(DATA))):
            x[i] = DATA[i]
            file.flush()
    os.utime(path, (1, 1))
    assert_same(Rows(path)[:], DATA)
    assert len(list(cache.iterdir())) == 1


def test_datasets_of_one_file_have_their_own_index(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5", DATA, chunks=(1, 4)), "a") as file:
        file.create_dataset("y", data=-DATA, chunks=(1, 4))
    assert_same(Rows(path)[:], DATA)
    assert_same(Rows(path, name="y")[:], -DATA)


@pytest.mark.parametrize("obstacle", ["no folder", "no file"])
def test_unusable_cache_costs_only_a_warning(tmp_path, cache, caplog, obstacle):
    path = write(tmp_path / "a.h5", DATA, chunks=(1, 4))
    if obstacle == "no folder":
        cache.write_text("a file is in the way")
    else:
        Rows(path)[0]
        (file,) = cache.iterdir()
        file.unlink()
        file.mkdir()
    assert_same(Rows(path)[:], DATA)
    assert "a.h5" in caplog.text


def test_small_indexes_leave_no_files(tmp_path, cache):
    assert_same(Rows(write(tmp_path / "a.h5", DATA, chunks=(10, 4)))[:], DATA)
    assert not cache.exists()
