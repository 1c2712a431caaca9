import errno
import functools
import gc
import http.server
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import lazyres
from tests.support import (
    LINUX,
    WINDOWS,
    epoch,
    eventually,
    in_forked_child,
    linux_only,
    loader,
    needs_fork,
    posix_only,
    run_script,
)
from tests.support.dicts import (
    Labels,
    OnLoad,
    cached_files,
    log_pid,
    logged,
    saved,
    through_cache,
)
from tests.support.files import replace

if not WINDOWS:
    import posix
    import resource

needs_child = linux_only("a converting child")
DATA = {f"key {i}": [i] for i in range(12)}


def logging_source(folder, seconds=0.0):
    """A source, and a log with a line for each time that it is loaded."""
    return saved(folder, {**DATA, "spy": OnLoad(log_pid, folder / "log", seconds)}), folder / "log"


def test_racing_workers_convert_once_and_later_epochs_not_at_all(tmp_path, quick_start_method):
    path, log = logging_source(tmp_path, seconds=0.3)
    assert epoch(loader(Labels(path), quick_start_method)) == list(DATA.items())
    assert epoch(loader(lazyres.Concurrent(Labels(path), 4), quick_start_method, 1)) == list(
        DATA.items()
    )
    assert (len(logged(log)), len(cached_files(tmp_path))) == (1, 1)


def test_workers_read_after_use_in_the_parent(tmp_path, quick_start_method):
    dataset = Labels(saved(tmp_path, DATA))
    assert len(dataset.labels) == 12
    assert epoch(loader(dataset, quick_start_method)) == list(DATA.items())


def test_racing_threads_convert_once_and_on_linux_in_a_child(tmp_path):
    path, log = logging_source(tmp_path, seconds=0.1)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda i: Labels(path)[i], range(12))) == list(DATA.items())
    (pid,) = logged(log)
    assert not psutil.pid_exists(pid) if LINUX else pid == os.getpid()


COLLECTED_DURING_THE_FORK = """
    import gc, os, pickle, sys, threading

    # As `logging` and `concurrent.futures` have. Hooks run in reverse, so h5py's lock comes first.
    lock, is_held, is_forking = threading.Lock(), threading.Event(), threading.Event()
    release = lock.release
    os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    os.register_at_fork(before=is_forking.set)

    import h5py, lazyres

    class Data(lazyres.LazyDataset):
        file = lazyres.h5_file("rows.h5")
        labels = lazyres.pickle_dict("labels.pkl")

    class Garbage:
        def __del__(self):
            is_held.set()
            is_forking.wait(2)
            datasets.clear()

    def collect_under_the_lock():
        with lock:
            if sys.argv[1] == "during":
                is_held.set()
                is_forking.wait()
            garbage = Garbage()
            garbage.cycle = garbage
            del garbage
            return [[] for _ in range(100_000)]  # this makes a collection due

    h5py.File("rows.h5", "w").close()
    with open("labels.pkl", "wb") as file:
        pickle.dump({"a": 1}, file)
    datasets = [Data()]
    datasets[0].file
    gc.collect()
    threading.Thread(target=collect_under_the_lock).start()
    is_held.wait()
    print(Data().labels["a"], gc.isenabled())
"""


@linux_only("a conversion in a forked child")
@pytest.mark.parametrize("starts", ["before", "during"])
def test_a_collection_that_closes_an_hdf5_file_does_not_deadlock_the_fork(tmp_path, starts):
    assert run_script(tmp_path, COLLECTED_DURING_THE_FORK, starts, timeout=25) == "1 True\n"


def refuse_to_fork():
    raise OSError(errno.ENOMEM, "Cannot allocate memory")


def test_conversion_in_this_process_keeps_nothing_and_restores_its_settings(tmp_path, monkeypatch):
    def settings():
        return gc.isenabled(), sys.getrecursionlimit(), threading.stack_size()

    if LINUX:  # other systems never use a child
        monkeypatch.setattr(posix, "fork", refuse_to_fork)
    before, depth = settings(), sys.getrecursionlimit() + 100
    nested = b"]" * (depth + 1) + b"a" * depth
    tracemalloc.start()
    try:
        labels = through_cache(tmp_path, {"big": OnLoad(bytes, 60_000_000), "small": 1})
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (labels["small"], held < 10_000_000, peak > 60_000_000) == (1, True, True)
    assert len(through_cache(tmp_path, {0: OnLoad(pickle.loads, nested + b".")})[0]) == 1
    assert settings() == before


@needs_child
def test_dict_never_enters_the_memory_of_this_process(tmp_path):
    path = saved(tmp_path, {"big": OnLoad(bytes.ljust, b"", 60_000_000), "small": 1})

    def growth_in_kb():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert Labels(path).labels["small"] == 1
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    assert in_forked_child(growth_in_kb) < 30_000


@pytest.mark.parametrize("change", ["size", "time"])
def test_changed_source_is_converted_anew_and_only_its_old_copy_goes(tmp_path, change):
    (tmp_path / "cache").mkdir(0o755)
    (tmp_path / "cache" / "notes.lazydict").write_text("the user's")
    other = Labels(saved(tmp_path, {"b": 0}, "other.pkl")).labels
    old = through_cache(tmp_path, {"a": "old"})
    files, before = cached_files(tmp_path), (tmp_path / "labels.pkl").stat().st_mtime_ns
    value, later = ("longer", 0) if change == "size" else ("new", 1000)
    path = saved(tmp_path, {"a": value})
    os.utime(path, ns=(before, before + later))
    assert (Labels(path).labels["a"], old["a"], other["b"]) == (value, "old", 0)
    assert (len(cached_files(tmp_path)), len({*files} & {*cached_files(tmp_path)})) == (3, 2)
    del old
    assert not list((tmp_path / "cache").glob("*.removed"))


def test_relative_path_and_link_share_the_conversion(tmp_path, monkeypatch):
    path, log = logging_source(tmp_path)
    if not WINDOWS:
        (tmp_path / "link.pkl").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    for name in (path, "labels.pkl", "LABELS.PKL" if WINDOWS else "link.pkl", path.as_uri()):
        assert Labels(name, "cache")[0] == ("key 0", [0])
    assert len(logged(log)) == 1


def rewrite(path, content, in_place):
    target = path if in_place else path.with_suffix(".new")
    target.write_bytes(content)
    if not in_place:
        replace(target, path)


@pytest.mark.parametrize("in_place", [True, False])
def test_source_that_changes_during_the_conversion_is_converted_again(tmp_path, in_place):
    change = OnLoad(rewrite, tmp_path / "labels.pkl", pickle.dumps({"new": 1}), in_place)
    assert dict(through_cache(tmp_path, {"old": change, "rest": bytes(3 << 20)})) == {"new": 1}


def grow(path):
    with path.open("ab") as file:
        file.write(b"more")


def test_source_that_never_rests_is_an_error_and_is_not_published(tmp_path):
    with pytest.raises(OSError, match=r"labels\.pkl changed each"):
        through_cache(tmp_path, {"a": OnLoad(grow, tmp_path / "labels.pkl")})
    assert cached_files(tmp_path) == []


def stall_once(log):
    log_pid(log, 0 if log.exists() else 100)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["kill"] if WINDOWS else ["kill", "interrupt"])
def test_killed_conversion_takes_its_child_along_and_the_next_one_cleans_up(tmp_path, how):
    log = tmp_path / "log"
    dataset = Labels(saved(tmp_path, {**DATA, "spy": OnLoad(stall_once, log)}))

    context = multiprocessing.get_context("fork" if LINUX else "spawn")
    victim = context.Process(target=dataset.__getitem__, args=[0])
    victim.start()
    eventually(lambda: logged(log), 90)
    if how == "kill":
        victim.kill()
    else:
        os.kill(victim.pid, signal.SIGINT)
    victim.join()
    eventually(lambda: not LINUX or is_gone(logged(log)[0]))
    assert dataset[3] == ("key 3", [3])
    assert len(cached_files(tmp_path)) == 1


@needs_child
def test_child_that_is_killed_is_an_error_that_suggests_memory(tmp_path):
    with pytest.raises(lazyres.ResourceError, match=r"labels\.pkl was killed by signal 9.*memory"):
        through_cache(tmp_path, {"a": OnLoad(signal.raise_signal, signal.SIGKILL)})
    assert cached_files(tmp_path) == []


@posix_only("a limit on the size of files")
@needs_fork
def test_full_disk_is_a_clear_error_in_the_training_loop_and_leaves_nothing(tmp_path):
    dataset = Labels(saved(tmp_path, {"a": bytes(3 << 20)}), length=1)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(OSError, match=r"labels\.pkl.*/cache: File too large.*cache_dir") as caught:
        epoch(loader(dataset, workers=1, worker_init_fn=lambda _: limit()))
    assert (caught.value.errno, cached_files(tmp_path)) == (errno.EFBIG, [])
    assert len(dataset.labels["a"]) == 3 << 20


LOCK = threading.Lock()


def needs_the_lock():
    with LOCK:
        return "loaded"


@needs_child
def test_lock_held_at_the_fork_does_not_hang_the_conversion(tmp_path, monkeypatch, caplog):
    def fork_while_held(fork=posix.fork):
        LOCK.acquire()
        pid = fork()
        if pid:
            LOCK.release()
        return pid

    monkeypatch.setattr(posix, "fork", fork_while_held)
    monkeypatch.setattr("lazyres._formats.dicts.child.STUCK_SECONDS", 0.2)
    assert through_cache(tmp_path, {"a": OnLoad(needs_the_lock)})["a"] == "loaded"
    assert "stuck" in caplog.text


@needs_child
def test_converts_where_fork_is_refused(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(posix, "fork", refuse_to_fork)
    assert through_cache(tmp_path, DATA) == DATA
    assert "cannot fork" in caplog.text


@needs_child
def test_converts_where_children_are_reaped_by_others(tmp_path):
    def convert():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        return dict(through_cache(tmp_path, DATA))

    assert in_forked_child(convert) == DATA


def test_progress_shows_on_a_terminal_and_nowhere_else(tmp_path, monkeypatch, capfd):
    through_cache(tmp_path, DATA)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    through_cache(tmp_path, {"a": 1})
    reading, writing, rest = capfd.readouterr().err.split("\n")
    assert reading.startswith("\rConverting labels.pkl: reading:   0%")
    assert "\rConverting labels.pkl: reading: 100%" in reading
    assert "\rConverting labels.pkl: writing: 100%" in writing
    assert rest == ""


def test_classes_of_the_script_and_its_private_path_work_in_spawned_workers(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "boxes.py").write_text("class Box(list): pass")
    source = """
        import dataclasses, pickle, sys, lazyres

        @dataclasses.dataclass(frozen=True)
        class Id:
            name: str

        class Holder:
            labels = lazyres.pickle_dict("labels.pkl")

        def read(key):
            return Holder().labels[key]

        if __name__ == "__main__":
            import multiprocessing
            sys.path.append("private")
            from boxes import Box

            with open("labels.pkl", "wb") as file:
                pickle.dump({Id("a"): Box([Id("b")])}, file)
            with multiprocessing.get_context("spawn").Pool(1) as daemon:
                for value in (daemon.apply(read, [Id("a")]), read(Id("a"))):
                    print(type(value) is Box, value == [Id("b")])
    """
    assert run_script(tmp_path, source) == "True True\n" * 2


@needs_child
def test_under_gevent_other_greenlets_run_meanwhile_and_only_in_the_parent(tmp_path):
    source = """
        from gevent import monkey; monkey.patch_all()
        import os, pickle, time, gevent, lazyres

        class Slow:
            def __reduce__(self):
                return nap, ()

        def nap():
            before = os.path.getsize("ticks")
            while os.path.getsize("ticks") < before + 50:
                time.sleep(0.01)
            return os.getpid()

        def tick():
            while True:
                with open("ticks", "a") as file:
                    print(os.getpid(), file=file)
                time.sleep(0.005)

        class Holder:
            labels = lazyres.pickle_dict("labels.pkl")

        with open("labels.pkl", "wb") as file:
            pickle.dump({"converter": Slow()}, file)
        gevent.spawn(tick)
        readers = [gevent.spawn(lambda: Holder().labels["converter"]) for _ in range(3)]
        (converter,) = {reader.get() for reader in readers}
        print(converter != os.getpid(), set(open("ticks").read().split()) == {str(os.getpid())})
    """
    assert run_script(tmp_path, source) == "True True\n"


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_remote_source_is_downloaded_once_until_its_etag_changes(tmp_path, serve_s3, scheme):
    bucket = tmp_path / "bucket"
    bucket.mkdir()
    size = saved(bucket, {**DATA, "filler": bytes(100_000)}).stat().st_size
    server = serve_s3(tmp_path)
    if scheme == "s3":
        dataset = Labels("s3://bucket/labels.pkl", tmp_path / "cache", {"endpoint_url": server.url})
    else:
        dataset = Labels(f"{server.url}/bucket/labels.pkl", tmp_path / "cache")
    assert epoch(loader(dataset, "spawn" if WINDOWS else "fork")) == list(DATA.items())
    assert dataset[0] == ("key 0", [0])
    assert size <= server.stats()["bytes"] < 1.1 * size
    saved(bucket, {"new": 1})
    lazyres.close(dataset)
    assert (dict(dataset.labels), len(cached_files(tmp_path))) == ({"new": 1}, 1)


def test_web_server_without_ranges_will_do(tmp_path):
    saved(tmp_path, DATA)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/labels.pkl"
            assert Labels(url, tmp_path / "cache").labels == DATA
        finally:
            server.shutdown()


def test_other_urls_go_through_fsspec(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("labels.pkl", pickle.dumps(DATA))
    assert Labels(f"zip://labels.pkl::{tmp_path}/all.zip", tmp_path / "cache").labels == DATA
