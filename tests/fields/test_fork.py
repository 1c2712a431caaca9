import ctypes
import gc
import os
import threading

import h5py
import lmdb
import numpy as np
import pytest

import lazyres
from tests.support import epoch, in_forked_child, linux_only, loader, needs_fork, run_script
from tests.support.fields import Owner

pytestmark = [pytest.mark.versions, pytest.mark.quick]


class Builds(lazyres.LazyDataset):
    def __init__(self, log):
        self.log = log

    @lazyres.resource
    def pid(self):
        yield os.getpid()
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.pid, os.getpid(), lazyres.stats(self)["pid"]


@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_builds_once_after_use_in_the_parent(tmp_path, quick_start_method, persistent):
    dataset = Builds(tmp_path / "log")
    assert dataset.pid == os.getpid()
    batches = loader(dataset, quick_start_method, persistent_workers=persistent)
    samples = epoch(batches) + epoch(batches)
    del batches
    assert all(built == used != os.getpid() for built, used, _ in samples)
    assert {(stats.builds, stats.worker_id) for *_, stats in samples} == {(1, 0), (1, 1)}
    pids = {str(pid) for pid, *_ in samples}
    assert len(pids) == (2 if persistent else 4)
    assert sorted(dataset.log.read_text().split()) == sorted(pids), "each cleans up its own"


@pytest.mark.parametrize("fork", [None, lambda: ctypes.PyDLL(None).fork()], ids=["python", "c"])
def test_plain_forked_child_builds_its_own_and_leaves_the_parents_alone(fork):
    owner = Owner()
    parents = [owner.handle, owner.local]

    def child():
        own = owner.handle.pid, owner.local.pid
        lazyres.close(owner)
        return own == (os.getpid(),) * 2, [handle.closed for handle in parents]

    assert in_forked_child(child, fork) == (True, [0, 0])


@needs_fork
def test_a_fork_is_noticed_where_the_kernel_wipes_no_page(tmp_path):
    source = """
        import ctypes, os, sys
        from lazyres._os import memory

        memory.page_wiped_on_fork = lambda: None  # as on macOS
        from lazyres import LazyResource

        class Owner:
            pid = LazyResource(lambda self: os.getpid())

        owner = Owner()
        owner.pid
        if ctypes.PyDLL(None).fork() == 0:
            os._exit(owner.pid != os.getpid())
        print(os.wait()[1], sys.modules["lazyres._runtime.scopes"]._page)
    """
    assert run_script(tmp_path, source).split() == ["0", "None"]


@needs_fork
def test_fork_during_another_threads_build_does_not_hang_the_child():
    started, release, parent = threading.Event(), threading.Event(), os.getpid()

    class Slow:
        @lazyres.resource
        def value(self):
            if os.getpid() == parent:
                started.set()
                release.wait(60)
            return os.getpid()

    owner = Slow()
    thread = threading.Thread(target=lambda: owner.value)
    thread.start()
    started.wait()
    assert in_forked_child(lambda: owner.value == os.getpid())
    release.set()
    thread.join()


@needs_fork
def test_child_runs_no_finalizer_of_the_parents_even_at_its_exit(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import gc, os, sys, tempfile, threading, lazyres

        class Owner:
            writer = lazyres.LazyResource(lambda self: open("out", "a"))
            local = lazyres.LazyResource(lambda self: open("out", "a"), per="thread")
            scratch = lazyres.LazyResource(lambda self: tempfile.NamedTemporaryFile())

            @lazyres.resource
            def session(self):
                try:
                    yield
                finally:
                    print("session ended", flush=True)

        owner, ready, done = Owner(), threading.Event(), threading.Event()
        owner.session, owner.writer.write("a")
        name = owner.scratch.name
        work = lambda: (owner.local.write("b"), ready.set(), done.wait())
        thread = threading.Thread(target=work)
        thread.start(), ready.wait()
        if os.fork() == 0:
            del owner
            gc.collect()
            sys.exit()
        os.wait()
        print(os.path.exists(name), flush=True)
        done.set(), thread.join()
        """,
    )
    assert printed.splitlines() == ["True", "session ended"]
    assert sorted((tmp_path / "out").read_text()) == ["a", "b"]


class Stored(lazyres.LazyDataset):
    env = lazyres.LazyResource(lambda self: lmdb.open(f"{self.folder}/db", readonly=True))
    parts = lazyres.LazyResource(
        lambda self: {"x": h5py.File(f"{self.folder}/f.h5", driver="stdio")["x"]}
    )

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        with self.env.begin() as transaction:
            return transaction.get(b"key"), int(self.parts["x"][index, 0])


@linux_only("fork and /proc")
def test_child_releases_inherited_lmdb_and_hdf5_handles_before_it_reopens(tmp_path):
    with lmdb.open(str(tmp_path / "db")) as env, env.begin(write=True) as transaction:
        transaction.put(b"key", b"value")
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["x"] = np.arange(2000).repeat(2048).reshape(2000, -1)
    dataset, order = Stored(tmp_path), np.random.default_rng(0).permutation(2000).tolist()
    assert dataset[7] == (b"value", 7)
    assert epoch(loader(dataset, batch_size=100, sampler=order)) == [(b"value", i) for i in order]
    assert dataset[8] == (b"value", 8)
    del dataset
    gc.collect()


@linux_only("fork and /proc")
def test_child_leaves_the_parents_lmdb_reader_slot_alone(tmp_path):
    lmdb.open(str(tmp_path / "db")).close()
    dataset = Stored(tmp_path)
    with dataset.env.begin():
        readers = dataset.env.readers()
        assert in_forked_child(lambda: dataset.env.stat()["entries"]) == 0
        assert dataset.env.readers() == readers
    lazyres.close(dataset)


@needs_fork
def test_child_that_cannot_copy_the_reader_table_leaves_the_lmdb_open(
    tmp_path, monkeypatch, caplog
):
    lmdb.open(str(tmp_path / "db")).close()
    dataset = Stored(tmp_path)
    monkeypatch.setattr("lazyres._os.memory.mapped_files", list)  # as without /proc

    def child():
        with pytest.raises(lmdb.Error, match="already open"):
            dataset.env.stat()
        return caplog.text

    with dataset.env.begin():
        readers = dataset.env.readers()
        assert "cannot safely close" in in_forked_child(child)
        assert dataset.env.readers() == readers
    lazyres.close(dataset)
    Stored.env.stand_in(dataset, lmdb.open(str(tmp_path / "db"), readonly=True, lock=False))
    assert in_forked_child(lambda: dataset.env.stat()["entries"]) == 0, "it has no table to protect"
    lazyres.close(dataset)


@linux_only("fork and /proc")
def test_the_rules_for_lmdb_and_hdf5_hold_in_a_program_that_imports_only_resource(tmp_path):
    source = """
        import os, sys, threading, h5py, lmdb
        from lazyres import resource

        class Owner:
            env = resource(per="thread")(lambda self: lmdb.open("db"))
            file = resource(lambda self: h5py.File("f.h5"))

        h5py.File("f.h5", "w").close()
        owner = Owner()
        env, file = owner.env, owner.file
        thread = threading.Thread(target=lambda: print(owner.env is env, flush=True))
        thread.start(), thread.join()
        if os.fork() == 0:
            print(owner.env is not env, not file, bool(owner.file), flush=True)
            os._exit(0)
        os.wait()
        others = ["torch", "lazyres._adopt", "lazyres._loader", "lazyres._formats"]
        print(not any(name in sys.modules for name in others))
    """
    assert run_script(tmp_path, source).split() == ["True"] * 5


class Frozen:
    count = lazyres.LazyResource(lambda self: gc.get_freeze_count())

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return gc.get_freeze_count(), self.count


def test_only_a_worker_freezes_its_heap_and_before_its_first_build():
    gc.unfreeze()  # what conftest has frozen would pass for the worker's doing
    frozen = gc.get_freeze_count()
    assert Frozen()[0] == (frozen, frozen)
    ((before, during),) = epoch(loader(Frozen(), workers=1))
    assert before <= frozen < during


@linux_only("fork and /proc")
def test_lmdb_with_a_relative_path_is_released_after_a_change_of_folder(tmp_path, monkeypatch):
    class Reader:
        env = lazyres.LazyResource(lambda self: lmdb.open(os.path.relpath(tmp_path / "db")))

    monkeypatch.chdir(tmp_path)
    reader = Reader()
    with reader.env.begin(write=True) as writing:
        writing.put(b"key", b"value")
    kept = reader.env.begin()
    monkeypatch.chdir("/")
    assert in_forked_child(lambda: reader.env.begin().get(b"key")) == kept.get(b"key") == b"value"
    assert str(os.getpid()) in reader.env.readers()
