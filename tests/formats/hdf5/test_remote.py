"""Remote files: exact ranges, overlap, retries, and the chunk index."""

import gc
import random
import threading

import fsspec
import h5py
import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import lazyres
from tests.support import epoch, loader, run_script
from tests.support.hdf5 import FileRows, Rows, assert_same, numbers, on_s3, write

pytestmark = pytest.mark.versions

NOISE = np.random.default_rng(0).random((64, 8, 128), "f4")
LAYOUTS = {
    "contiguous": {},
    "chunks of rows": {"chunks": (16, 8, 128)},
    "rows of chunks": {"chunks": (16, 2, 128)},
    "gzip": {"chunks": (1, 8, 128), "compression": "gzip", "shuffle": True},
}
every_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)


def cost(server, action):
    before = server.stats()
    action()
    return server.stats() - before


@every_layout
@pytest.mark.parametrize("index", [7, slice(14, 19), [3, 5, 40], slice(None, None, 9)], ids=str)
def test_only_the_wanted_bytes_move(server, bucket, options, index):
    rows = on_s3(server, write(bucket / "a.h5", NOISE, **options))
    assert cost(server, lambda: rows.x)["bytes"] < 40_000
    moved = cost(server, lambda: assert_same(rows[index], NOISE[index]))
    assert 0 < moved["bytes"] <= NOISE[index].nbytes


def test_a_column_of_narrow_rows_is_one_request(server, bucket):
    rows = on_s3(server, write(bucket / "a.h5", data := numbers(5000, 2)))
    rows[0]
    assert cost(server, lambda: assert_same(rows[:, 1], data[:, 1].copy()))["requests"] == 1


@every_layout
def test_rows_overlap_under_concurrent(serve_s3, tmp_path, options):
    server = serve_s3(tmp_path)
    rows = on_s3(server, write(tmp_path / "data" / "a.h5", NOISE, **options), 32)
    assert rows.x.shape == NOISE.shape
    server.hold(8)
    samples = epoch(loader(lazyres.Concurrent(rows, 32), workers=0, batch_size=32))
    assert_same(np.stack(samples), NOISE[:32])
    assert server.stats()["peak_in_flight"] >= 8


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_chunks_of_one_row_are_fetched_side_by_side(serve_s3, tmp_path, compression):
    server = serve_s3(tmp_path)
    path = tmp_path / "data" / "a.h5"
    path.parent.mkdir()
    with h5py.File(path, "w", rdcc_nbytes=0) as file:
        x = file.create_dataset("x", (4, 8, 128), "f4", chunks=(1, 1, 128), compression=compression)
        for column in range(8):  # so that a row's chunks lie apart
            x[:, column] = NOISE[:4, column]
    rows = on_s3(server, path)
    assert rows.x.shape == (4, 8, 128)
    server.hold(4)
    assert_same(rows[2], NOISE[2])
    assert server.stats()["peak_in_flight"] >= 4


def test_samples_that_share_a_compressed_chunk_fetch_it_once(server, bucket):
    path = write(bucket / "a.h5", NOISE, chunks=(16, 8, 128), compression="gzip")
    rows = on_s3(server, path, 64)
    batches = loader(lazyres.Concurrent(rows, 8), workers=0, batch_size=8)
    assert rows.x.shape == NOISE.shape
    assert cost(server, lambda: assert_same(np.stack(epoch(batches)), NOISE))["requests"] == 4


@pytest.mark.parametrize("kind", [Rows, FileRows])
def test_workers_read_right_after_use_in_the_parent(server, bucket, kind, quick_start_method):
    rows = on_s3(server, write(bucket / "a.h5", NOISE, **LAYOUTS["rows of chunks"]), 64, kind=kind)
    rows[0]
    samples = epoch(loader(lazyres.Concurrent(rows, 8), quick_start_method, batch_size=8))
    assert_same(np.stack(samples), NOISE)
    assert_same(rows[63], NOISE[63])


class Stashing(Rows):
    def __init__(self, *args):
        super().__init__(*args)
        self.kept = self.x

    def __getitem__(self, i):
        return self.kept[i]


@pytest.mark.parametrize("compression", [None, "lzf"])
def test_array_kept_in_an_attribute_shares_no_socket_after_a_fork(server, bucket, compression):
    path = write(bucket / "a.h5", NOISE, chunks=(1, 8, 128), compression=compression)
    rows = on_s3(server, path, 64, kind=Stashing)
    rows[0]
    assert_same(np.stack(epoch(loader(rows, "fork", workers=4))), NOISE)


class Mixed(FileRows):
    """Direct reads, reads through h5py, and random draws between them."""

    def __getitem__(self, i):
        first = self.x[i]
        draws = random.random(), np.random.rand(), torch.rand(()).item()
        return np.stack([first, self.file["x"][i], self.x[np.arange(64) == i][0]]), draws


@pytest.mark.parametrize("layout", ["contiguous", "gzip", "shared gzip"])
def test_faults_and_concurrency_change_no_sample(serve_s3, server, root, bucket, layout):
    options = LAYOUTS.get(layout, {"chunks": (4, 2, 128), "compression": "gzip"})
    path = write(bucket / "a.h5", NOISE, **options)
    faulty = serve_s3(root, faults={"503": 0.04, "reset": 0.04, "truncate": 0.04}, seed=1)
    draws = []
    for endpoint, concurrency in ((server, 1), (faulty, 8)):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        dataset = lazyres.Concurrent(on_s3(endpoint, path, 16, kind=Mixed), concurrency)
        samples = epoch(loader(dataset, workers=0, batch_size=16))
        assert all((rows == NOISE[i]).all() for i, (rows, _) in enumerate(samples))
        draws.append([numbers for _, numbers in samples])
    assert draws[0] == draws[1]
    assert any(name.startswith("fault") for name in faulty.stats())


def test_failed_fetch_of_a_shared_chunk_fails_every_reader_and_is_not_kept(server, bucket):
    path = write(bucket / "a.h5", NOISE, chunks=(16, 8, 128), compression="gzip")
    rows = on_s3(server, path, 16)
    assert rows.x.shape == NOISE.shape
    path.rename(bucket / "away")
    with pytest.raises(OSError, match=r"a\.h5"):
        epoch(loader(lazyres.Concurrent(rows, 8), workers=0, batch_size=8))
    (bucket / "away").rename(path)
    assert_same(rows[3], NOISE[3])


@pytest.mark.parametrize("kind", [Rows, FileRows])
def test_fsspec_url(tmp_path, kind):
    url = f"memory://{tmp_path.name}/a.h5"
    with fsspec.open(url, "wb") as file:
        file.write(write(tmp_path / "a.h5", NOISE).read_bytes())
    assert_same(kind(url)[5], NOISE[5])


def test_file_system_that_reads_on_its_own_thread_does_not_deadlock_h5py(tmp_path):
    class Threaded(MemoryFileSystem):
        protocol = "threaded"
        finished = []  # noqa: RUF012

        def cat_file(self, *args, **kwargs):
            thread = threading.Thread(target=lambda: [[] for _ in range(50_000)], daemon=True)
            garbage = [h5py.h5s.create_simple((1,))]
            garbage.append(garbage)
            del garbage
            thread.start()
            thread.join(10)
            self.finished.append(not thread.is_alive())
            return super().cat_file(*args, **kwargs)

    fsspec.register_implementation("threaded", Threaded, clobber=True)
    Threaded().pipe_file("threaded://a.h5", write(tmp_path / "a.h5", NOISE).read_bytes())
    assert_same(FileRows("threaded://a.h5")[5], NOISE[5])
    assert set(Threaded.finished) == {True}
    assert gc.isenabled()


def test_s3_and_http_need_neither_s3fs_nor_aiohttp_and_exit_cleanly(server, bucket, tmp_path):
    write(bucket / "a.h5", numbers(4, 2), compression="lzf")
    script = """
        import os, sys
        sys.modules.update(s3fs=None, aiohttp=None, fsspec=None)
        import lazyres
        kept = []
        for url in (f"s3://{sys.argv[1]}/a.h5", f"{sys.argv[2]}/{sys.argv[1]}/a.h5"):
            class Data:
                file, x = lazyres.h5_file(url), lazyres.h5_array(url, "x")
            kept.append(data := Data())
            assert data.file["x"][3, 1] == data.x[3, 1] == 7
        if hasattr(os, "fork") and os.fork():
            assert os.wait()[1] == 0
    """
    run_script(tmp_path, script, bucket.name, server.url, env={"AWS_ENDPOINT_URL": server.url})


def test_greenlets_do_not_get_in_each_others_way_inside_hdf5(serve_s3, tmp_path):
    data = numbers(64, 2048)  # large, so that few rows come along with the metadata
    write(tmp_path / "data" / "a.h5", data, chunks=(1, 2048), compression="lzf")
    script = """
        from gevent import monkey; monkey.patch_all()
        import sys, gevent, h5py, lazyres

        class Data:
            file, x = lazyres.h5_file(sys.argv[1]), lazyres.h5_array(sys.argv[1], "x")

        def request(open_array, first):
            array = open_array()
            for i in range(first, 64, 8):
                assert array[i].tolist() == list(range(2048 * i, 2048 * (i + 1)))

        def serve(open_array):
            jobs = [gevent.spawn(request, open_array, first) for first in range(8)]
            gevent.joinall(jobs)
            print(sorted({str(job.exception)[:13] for job in jobs} - {"None"}))

        shared, owners = Data(), [Data() for _ in range(8)]
        serve(lambda: Data().x)
        serve(lambda: shared.x)
        serve(lambda each=iter(owners): next(each).file["x"])
        serve(lambda dataset=(fresh := Data()).file["x"]: dataset)
        owners = [Data() for _ in range(9)]  # h5py's own datasets read in place
        serve(lambda each=iter(owners): h5py.Dataset(next(each).file["x"].id))
        serve(lambda dataset=h5py.Dataset(owners[8].file["x"].id): dataset)
    """
    printed = run_script(tmp_path, script, f"{serve_s3(tmp_path, delay_ms=1).url}/data/a.h5")
    assert printed.splitlines() == [*["[]"] * 5, "['Two greenlets']"]
