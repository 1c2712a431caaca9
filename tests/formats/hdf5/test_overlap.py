"""Every layout overlaps under `Concurrent`, at few requests."""

import functools
import itertools
import threading
import types

import h5py
import hdf5plugin
import numpy as np
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from lazyres._os.private.data_libraries import guard_lock_at_fork, holds_global_lock
from lazyres._storage.file import RemoteFile
from tests.support import epoch, eventually, in_forked_child, loader, needs_fork, run_script
from tests.support.hdf5 import FileRows, Rows, assert_same, numbers, on_s3, write
from tests.support.samples import shorten_watchdog

pytestmark = pytest.mark.quick

NOISE = np.random.default_rng(0).random((32, 20_000), "f4")  # a row is more than is read ahead


@pytest.fixture(scope="module")
def groups(root):
    (root / "groups").mkdir()
    with h5py.File(path := root / "groups" / "a.h5", "w") as file:
        for i, row in enumerate(NOISE):
            group = file.create_group(str(i))
            group["text"], group.attrs["label"] = f"text {i}", i
            group.create_dataset("x", data=row, chunks=row.shape, compression="lzf")
    return path


class Groups(FileRows):
    def __getitem__(self, i):
        group = self.file[str(i)]
        assert (group["text"].asstr()[()], group.attrs["label"]) == (f"text {i}", i)
        return group["x"][()]


class Overlap:
    """Counts the reads of remote files, and how many are in flight at once."""

    def __init__(self, monkeypatch):
        self.reads = self.peak = 0
        self.hold(0)
        active, lock = [], threading.Lock()

        def counted(method):
            def call(file, start, stop):
                with lock:
                    active.append(1)
                    self.reads, self.peak = self.reads + 1, max(self.peak, len(active))
                    is_held = self.reads > self._after and self._size in (None, stop - start)
                if is_held and self.peak < self._wanted:
                    self._released.wait(30)
                if is_held or self.peak >= self._wanted:
                    self._released.set()
                try:
                    return method(file, start, stop)
                finally:
                    active.pop()

            return call

        monkeypatch.setattr(RemoteFile, "_read", counted(RemoteFile._read))

    def hold(self, count, after=0, size=None):
        """Let `after` reads pass, and hold the next ones of `size` until `count` are in flight."""
        self._wanted, self._after, self._size = count, after, size
        self._released = threading.Event()

    def reset(self):
        self.reads = self.peak = 0


@pytest.fixture
def overlap(monkeypatch):
    return Overlap(monkeypatch)


def load(dataset, concurrency=32):
    return epoch(loader(lazyres.Concurrent(dataset, concurrency), workers=0, batch_size=32))


@pytest.mark.parametrize("concurrency", [32, "auto"])
def test_a_group_for_each_sample(server, groups, overlap, concurrency):
    overlap.hold(8, size=NOISE[0].nbytes)
    assert np.array_equal(
        np.stack(load(on_s3(server, groups, 32, kind=Groups), concurrency)), NOISE
    )
    assert overlap.peak >= 8
    assert overlap.reads <= 3 * 32


LAYOUTS = {
    "lzf": (NOISE, {"chunks": (1, 20_000), "compression": "lzf"}),
    "zstd": (NOISE, {"chunks": (1, 20_000), **hdf5plugin.Zstd()}),
    "strings": (np.array([b"%d" % i * 70_000 for i in range(32)], object), {}),
}


@pytest.mark.parametrize("kind", [Rows, FileRows])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_that_only_h5py_can_decode(server, bucket, overlap, kind, layout):
    data, options = LAYOUTS[layout]
    overlap.hold(8, after=1)
    samples = load(on_s3(server, write(bucket / "a.h5", data, **options), 32, kind=kind))
    assert all(np.array_equal(*pair) for pair in zip(samples, data, strict=True))
    assert overlap.peak >= 8


@pytest.mark.parametrize("kind", [Rows, FileRows])
def test_the_fields_of_a_file_for_each_sample_open_side_by_side(server, bucket, overlap, kind):
    paths = [write(bucket / f"{i}.h5", [[i]], compression="lzf") for i in range(16)]
    parts = [on_s3(server, path, 1, kind=kind) for path in paths]
    overlap.hold(8)
    assert load(ConcatDataset(parts * 2)) == [*range(16)] * 2
    assert overlap.peak >= 8
    assert overlap.reads == 16
    assert {sum(field.builds for field in lazyres.stats(part).values()) for part in parts} == {1}


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_fields_arguments_are_worked_out_once(server, bucket, is_remote):
    path, calls = write(bucket / "a.h5", [0, 1, 2]), []
    url = f"{server.url}/{bucket.name}/a.h5" if is_remote else path

    class Counting(Rows):
        x = lazyres.h5_array(lambda self: calls.append(1) or url, "x")

    assert (load(Counting(None, 3)), calls) == ([0, 1, 2], [1])


@pytest.mark.filterwarnings("ignore:A sample set Shards.path")
@pytest.mark.parametrize("concurrency", [4, "auto"])
@pytest.mark.parametrize("kind", [Rows, FileRows])
def test_each_sample_gets_the_shard_that_it_pointed_the_field_at(server, bucket, kind, concurrency):
    class Shards(kind):
        def __getitem__(self, i):
            if (path := f"s3://{bucket.name}/{i // 2}.h5") != self.path:
                self.path = path  # while the samples before it are opening theirs
                lazyres.close(self)
            opened.append(self.file if kind is FileRows else None)
            return (opened[-1]["x"] if kind is FileRows else self.x)[i % 2]

    opened, paths = [], [write(bucket / f"{i}.h5", [2 * i, 2 * i + 1]) for i in range(4)]
    shards = on_s3(server, paths[0], 8, kind=Shards)
    assert load(shards, concurrency) == [*range(8)]
    lazyres.close(shards)
    eventually(lambda: not any(opened))


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("kind", [Rows, FileRows])
def test_a_sample_that_reads_the_field_again_still_gets_its_shard(server, bucket, kind, closes):
    class Shards(kind):
        def __getitem__(self, i):
            self.path = f"s3://{bucket.name}/{i}.h5"
            if closes:
                lazyres.close(self)
            return [super(Shards, self).__getitem__(row)[0] for row in (0, 3)]

    paths = [write(bucket / f"{i}.h5", np.full((4, 30_000), i)) for i in range(8)]
    assert load(on_s3(server, paths[0], 8, kind=Shards)) == [[i, i] for i in range(8)]


@pytest.mark.parametrize("question", ["get", "__contains__", "__getitem__"])
def test_a_file_that_another_sample_closes_is_an_error_and_no_missing_key(server, groups, question):
    class Closing(FileRows):
        def __getitem__(self, i):
            return file.close() if i else getattr(file, question)("20/x")

    file = (dataset := on_s3(server, groups, 2, kind=Closing)).file
    with pytest.raises(ValueError, match=r"a\.h5 is closed"):
        load(dataset)


GLOBAL_LOCK = threading.RLock()


class LockedByClass(Groups):
    shared = types.SimpleNamespace(lock=threading.Lock())

    def __getitem__(self, i):
        with self.shared.lock:
            return super().__getitem__(i)


class LockedByField(Groups):
    lock = lazyres.LazyResource(lambda self: threading.Lock())

    def __getitem__(self, i):
        with self.lock:
            return super().__getitem__(i)


class LockedByGlobal(Groups):
    def __getitem__(self, i):
        if i % 2 == 0:  # these begin to open the file before the others ask for it
            return super().__getitem__(i)
        GLOBAL_LOCK.acquire()
        try:
            return super().__getitem__(i)
        finally:
            GLOBAL_LOCK.release()


class LockedByProperty(Groups):
    @functools.cached_property  # which holds a lock before Python 3.12
    def names(self):
        return sorted(self.file, key=int)

    def __getitem__(self, i):
        return self.file[self.names[i]]["x"][()]


@pytest.mark.parametrize("concurrency", [4, "auto"])
@pytest.mark.parametrize("kind", [LockedByClass, LockedByField, LockedByGlobal, LockedByProperty])
def test_a_sample_that_holds_a_lock_keeps_its_turn(server, groups, kind, concurrency):
    dataset = lazyres.Concurrent(on_s3(server, groups, 6, kind=kind), concurrency)
    assert np.array_equal(dataset.__getitems__(range(6)), NOISE[:6])


def test_a_lock_that_is_free_during_the_read_costs_no_overlap(server, groups, overlap):
    class Counting(Groups):
        lock, count = threading.Lock(), itertools.count()

        def __getitem__(self, i):
            with self.lock:
                next(self.count)
            return super().__getitem__(i)

    overlap.hold(3, size=NOISE[0].nbytes)
    rows = lazyres.Concurrent(on_s3(server, groups, 8, kind=Counting), 8).__getitems__(range(8))
    assert np.array_equal(rows, NOISE[:8])
    assert overlap.peak > 2


def test_a_hidden_lock_around_a_read_is_an_error_that_names_the_fix(server, groups, monkeypatch):
    class Locked(Groups):
        locks = ((threading.Lock(),),)

        def __getitem__(self, i):
            with self.locks[0][0]:
                return super().__getitem__(i)

    shorten_watchdog(monkeypatch)
    with pytest.raises(lazyres.ResourceError, match=r"deadlocked.*HDF5 field.*remove"):
        load(on_s3(server, groups, 2, kind=Locked))


def test_greenlets_may_hold_a_lock_around_a_read(server, groups, tmp_path):
    script = """
        from gevent import monkey; monkey.patch_all()
        import functools, sys, threading, unittest.mock, lazyres
        from lazyres._runtime.scheduler import Scheduler  # which needs no torch

        class Locked:
            file, x = lazyres.h5_file(sys.argv[1]), lazyres.h5_array(sys.argv[1], "3/x")
            lock = threading.Lock()

            def __getitem__(self, i):
                with self.lock:
                    return self.file[str(i)].attrs["label"], len(self.x[:i])

        for concurrency in (4, "auto"):
            scheduler = Scheduler(concurrency, 1 << 20, unittest.mock.Mock(), None)
            dataset = Locked()
            loads = [functools.partial(dataset.__getitem__, i) for i in (9, 19, 29)]
            assert scheduler.finish(scheduler.submit(loads, loads)) == [(9, 9), (19, 19), (29, 29)]
    """
    run_script(tmp_path, script, f"{server.url}/groups/a.h5", timeout=30)


def test_samples_in_flight_can_end_before_a_fork(server, groups):
    dataset = lazyres.Concurrent(on_s3(server, groups, 16, kind=Groups), 8)
    batches = iter(lazyres.DataLoader(dataset, batch_size=2))
    first = next(batches)
    guard_lock_at_fork.__wrapped__()  # as if h5py were imported last, so that its hook runs first
    assert in_forked_child(holds_global_lock) is False
    assert np.array_equal(np.concatenate([first, *batches]), NOISE[:16])


def test_a_field_that_fails_to_open_fails_each_time(server, bucket):
    rows = on_s3(server, bucket / "a.h5", 4, kind=FileRows)
    with pytest.raises(FileNotFoundError, match=r"a\.h5"):
        load(rows)
    write(bucket / "a.h5", [0, 1, 2, 3])
    assert load(rows) == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 5000), "compression": "lzf"}], ids=str)
@pytest.mark.parametrize("index", [slice(4, None, 2), (list(range(3, 32, 2)), slice(9))], ids=str)
def test_the_pieces_of_one_read_are_fetched_side_by_side(server, bucket, overlap, options, index):
    rows = on_s3(server, write(bucket / "a.h5", NOISE, **options), kind=FileRows)
    overlap.hold(8, after=3)
    assert np.array_equal(rows[index], NOISE[index])
    assert overlap.peak >= 8


def test_the_strings_of_one_read_are_fetched_side_by_side(server, bucket, overlap):
    words = LAYOUTS["strings"][0]
    overlap.hold(8, after=1)
    assert on_s3(server, write(bucket / "a.h5", words))[::2].tolist() == words[::2].tolist()
    assert overlap.peak >= 8


def test_a_long_list_of_names_is_fetched_side_by_side(server, bucket, overlap):
    with h5py.File(path := bucket / "a.h5", "w") as file:
        for i in range(300):
            file[f"{i:03}"] = NOISE[0, :4000]
    overlap.hold(16, after=3)
    before, file = server.stats(), (rows := on_s3(server, path, kind=FileRows)).file
    assert list(file) == [f"{i:03}" for i in range(300)]
    assert overlap.peak >= 16
    assert (server.stats() - before)["bytes"] < path.stat().st_size / 10
    lazyres.close(rows)


def test_samples_that_miss_one_chunk_share_its_request(server, bucket, overlap):
    rows = on_s3(server, write(bucket / "a.h5", NOISE, chunks=(16, 20_000), compression="lzf"), 32)
    assert rows.x.shape == NOISE.shape
    overlap.reset()
    assert np.array_equal(np.stack(load(rows)), NOISE)
    assert overlap.reads == 2


def test_a_replaced_file_is_an_error_and_no_missing_key(server, bucket, groups):
    (path := bucket / "a.h5").write_bytes(groups.read_bytes())
    file = (rows := on_s3(server, path, kind=FileRows)).file
    write(path, [1])
    for question in (file.get, file.__contains__, lambda _: list(file)):
        with pytest.raises(lazyres.ChangedError):
            question("20/x")
    lazyres.close(rows)
    assert rows[0] == 1


@needs_fork
def test_groups_cost_no_request_once_they_are_in_the_disk_cache(server, groups, tmp_path):
    class Cached(Groups):
        file = lazyres.h5_file(
            lambda self: self.path,
            storage_options=lambda self: self.options,
            cache="50MB",
            cache_dir=tmp_path,
        )

    dataset, requests = lazyres.Concurrent(on_s3(server, groups, 32, kind=Cached), 8), []
    for seed in range(2):
        order, before = np.random.default_rng(seed).permutation(32).tolist(), server.stats()
        assert np.array_equal(np.stack(epoch(loader(dataset, sampler=order))), NOISE[order])
        requests.append((server.stats() - before)["requests"])
    assert requests[0] > requests[1] == 0


@pytest.mark.parametrize("where", ["local", "remote", "linked"])
def test_an_array_has_attrs(server, bucket, where):
    with h5py.File(path := write(bucket / "a.h5", numbers(3)), "a") as file:
        file["x"].attrs.update(mean=numbers(2), unit="m")
    with h5py.File(link := bucket / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    rows = {"local": Rows(path), "remote": on_s3(server, path), "linked": Rows(link)}
    attrs = rows[where].x.attrs
    attrs["mean"][:] = -1
    assert_same(attrs["mean"], numbers(2))
    assert (list(attrs), len(attrs), attrs["unit"]) == (["mean", "unit"], 2, "m")
    assert ("unit" in attrs, "no" in attrs, attrs.get("no")) == (True, False, None)
    with pytest.raises(TypeError):
        attrs["unit"] = "km"


def test_objects_that_outlive_their_file_are_harmless_at_fork_and_exit(server, groups, tmp_path):
    script = """
        import ctypes, os, sys
        from lazyres._formats.hdf5.objects import RemoteH5File
        from lazyres._storage.location import Location, open_file

        opener = open_file(Location.of(sys.argv[1]))
        remote = opener.__enter__()
        opened = lambda: RemoteH5File(remote)
        kept = opened()["3/text"], opened()["4"].attrs, opened().id
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # as a daemon thread's frame would
        assert (kept[0][()], kept[1]["label"]) == (b"text 3", 4)
        if hasattr(os, "fork") and os.fork():
            assert os.wait()[1] == 0
    """
    run_script(tmp_path, script, f"{server.url}/groups/a.h5")
