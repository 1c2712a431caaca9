"""Pools and `close` among samples that are in flight together, and among thread workers."""

import io
import threading

import h5py
import lmdb
import numpy as np
import pytest

import lazyres
from tests.support import epoch, eventually, loader
from tests.support.fields import Handle

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def batch(dataset, size):
    return lazyres.Concurrent(dataset, size).__getitems__(list(range(size)))


def test_samples_that_lease_one_key_overlap_and_keep_their_own_position():
    together, opened = threading.Barrier(8, timeout=60), []

    class Shards:
        @lazyres.pool(max_open=3)
        def part(self, key):
            opened.append(io.BytesIO(bytes(range(8))))
            return opened[-1]

        def __getitem__(self, i):
            with self.part(0) as file:
                file.seek(i)
                with lazyres.waiting():
                    together.wait()
                with self.part(0) as again:
                    return again.read(1)[0]

    dataset = Shards()
    assert batch(dataset, 8) == list(range(8))
    assert (len(opened), sum(not file.closed for file in opened)) == (8, 3)
    lazyres.close(dataset)
    assert all(file.closed for file in opened)


def test_samples_that_lease_inside_their_waits_get_a_value_each():
    together = threading.Barrier(4, timeout=60)

    class Shards:
        part = lazyres.pool(lambda self, key: Handle())

        def __getitem__(self, i):
            with lazyres.waiting():
                together.wait()
                with self.part(0) as handle:
                    together.wait()
                    return handle

    assert len(set(batch(Shards(), 4))) == 4


@pytest.mark.parametrize(
    ("open_part", "builds"),
    [
        (lambda folder: b"bytes", 1),
        (lambda folder: np.frombuffer(b"ab", "u1"), 1),
        (lambda folder: h5py.File(folder / "a.h5", "w"), 1),
        (lambda folder: lmdb.open(str(folder)), 1),
        (lambda folder: np.empty(2), 4),
    ],
    ids=["bytes", "read-only array", "h5py", "lmdb", "buffer"],
)
def test_only_a_value_without_state_is_leased_to_several_samples(tmp_path, open_part, builds):
    class Shards:
        part = lazyres.pool(lambda self, key: open_part(tmp_path))

        def __getitem__(self, i):
            with self.part(0), lazyres.waiting():
                pass

    dataset = Shards()
    batch(dataset, 4)
    assert lazyres.stats(dataset)["part"].builds == builds


class Reconnecting:
    """Each sample takes the connection and waits. Then sample 0 replaces it."""

    def __getitem__(self, i):
        old = self.db
        with lazyres.waiting():
            pass
        if i == 0:
            lazyres.close(self, "db")
        with lazyres.waiting():
            pass
        return old, bool(old.closed), self.db


def test_a_sample_closes_only_its_own_threads_value():
    class Data(Reconnecting):
        db = lazyres.LazyResource(lambda self: Handle(), per="thread")

    dataset = lazyres.Concurrent(Data(), 4)
    samples = dataset.__getitems__(range(4))
    outcomes = [(closed, new is old) for old, closed, new in samples]
    assert outcomes == [(True, False)] + [(False, True)] * 3
    lazyres.close(dataset.dataset)  # from outside, all of them
    assert [new.closed for *_, new in samples] == [1] * 4


@pytest.mark.parametrize("field", [lazyres.LazyResource, lambda make: lazyres.per_worker(make)])
def test_a_workers_value_is_replaced_at_once_and_closed_after_the_samples_that_had_it(field):
    built = []

    class Data(Reconnecting):
        db = field(lambda *self: built.append(Handle()) or built[-1])

        def __getitem__(self, i):
            assert not self.db.closed
            super().__getitem__(i)
            return self.db.closed, len(built), built[0].closed

    dataset = Data()
    assert batch(dataset, 4) == [(0, 2, 0)] * 4
    eventually(lambda: built[0].closed)
    assert (built[0].closed, dataset.db.closed) == (1, 0)


def test_a_sample_gets_a_new_client_although_other_fields_share_the_old_one():
    class Data(Reconnecting):
        other = lazyres.s3_client(endpoint_url="http://127.0.0.1:9")
        db = lazyres.s3_client(endpoint_url="http://127.0.0.1:9")

        def __getitem__(self, i):
            assert self.other is not None
            with lazyres.waiting():
                pass
            if i == 0:
                assert self.db is self.other
                lazyres.close(self, "db")
            return self.db is self.other

    assert batch(Data(), 2) == [False, False]


def test_a_thread_worker_closes_only_its_own_values():
    together = threading.Barrier(2, timeout=60)

    class Data:
        db = lazyres.LazyResource(lambda self: Handle())

        def __len__(self):
            return 2

        def __getitem__(self, i):
            mine = self.db
            together.wait()
            if i == 0:
                lazyres.close(self)
            together.wait()
            return mine.closed

    dataset = Data()
    parents = dataset.db
    options = {"kind": lazyres.DataLoader, "worker_type": "thread"}
    assert epoch(loader(dataset, None, batch_size=1, **options)) == [1, 0]
    assert (dataset.db, parents.closed) == (parents, 0)
