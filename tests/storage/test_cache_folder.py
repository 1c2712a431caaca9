import ctypes
import errno
import mmap
import multiprocessing
import os
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyres._os import files
from lazyres._storage.cache_folder import atomic_write, cache_folder, file_lock
from tests.support import eventually, in_forked_child, needs_fork, posix_only, run_script
from tests.support.cache import start_job

needs_modes = posix_only("mode bits")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_folder_is_the_argument_then_the_variable_then_xdg_then_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("LAZYRES_CACHE_DIR", "~/variable")
    assert cache_folder(tmp_path / "a" / "b") == tmp_path / "a" / "b"
    assert cache_folder() == tmp_path / "variable"
    monkeypatch.setenv("LAZYRES_CACHE_DIR", "")
    assert cache_folder() == tmp_path / "xdg" / "lazyres"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == tmp_path / ".cache" / "lazyres"


def test_new_folder_and_its_files_are_private_whatever_the_umask(tmp_path):
    def modes():
        os.umask(0)
        path = cache_folder(tmp_path / "cache") / "file"
        with atomic_write(path) as temporary:
            temporary.write_text("secret")
        return mode(path.parent), mode(path)

    assert in_forked_child(modes) == (0o700, 0o600)


@needs_modes
def test_shared_folder_keeps_its_mode_and_gets_a_private_subfolder(tmp_path):
    tmp_path.chmod(0o1777)
    folder = cache_folder(tmp_path)
    assert (folder.parent, mode(folder), mode(tmp_path)) == (tmp_path, 0o700, 0o1777)


@pytest.mark.parametrize("kind", ["writable", "link"])
@needs_modes
def test_subfolder_that_another_user_could_control_is_refused(tmp_path, kind):
    tmp_path.chmod(0o1777)
    folder = cache_folder(tmp_path)
    if kind == "writable":
        folder.chmod(0o777)
    else:
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(PermissionError, match=f"{folder}.*cache_dir="):
        cache_folder(tmp_path)


def test_unusable_folder_is_named_with_the_setting_that_chose_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"file.cache.*cache_dir="):
        cache_folder(tmp_path / "file" / "cache")
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(OSError, match=r"file.cache.*LAZYRES_CACHE_DIR"):
        cache_folder()


def count_up(path, times=3):
    for _ in range(times):
        with file_lock(path):
            count = int(path.read_text())
            time.sleep(0.002)
            path.write_text(str(count + 1))


def test_lock_excludes_threads_and_processes_and_leaves_no_file(tmp_path):
    path = tmp_path / "count"
    path.write_text("0")
    (ready := tmp_path / "ready").mkdir()

    def count_up_in_threads():
        (ready / str(os.getpid())).touch()
        eventually(lambda: len(os.listdir(ready)) == 4, 90)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(count_up, [path] * 3))

    processes = [start_job(count_up_in_threads) for _ in range(3)]
    count_up_in_threads()
    for process in processes:
        process.join()
    assert (path.read_text(), sorted(os.listdir(tmp_path))) == ("36", ["count", "ready"])


def test_lock_excludes_greenlets_and_lets_them_run(tmp_path):
    pytest.importorskip("gevent")
    script = """
        from gevent import monkey
        monkey.patch_all()
        import gevent
        from lazyres._storage.cache_folder import file_lock

        def work():
            with file_lock("file"):
                print("in")
                gevent.sleep(0.01)
                print("out")

        gevent.joinall([gevent.spawn(work) for _ in range(3)], raise_error=True)
    """
    assert run_script(tmp_path, script, timeout=30).split() == ["in", "out"] * 3


def test_killed_holder_frees_the_lock_and_its_unfinished_file_goes(tmp_path):
    def hold():
        with file_lock(tmp_path / "file"), atomic_write(tmp_path / "file"):
            time.sleep(600)

    holder = start_job(hold)
    eventually(lambda: len(os.listdir(tmp_path)) == 2, 90)
    holder.kill()
    holder.join()
    with file_lock(tmp_path / "file"):
        assert os.listdir(tmp_path) == ["file.lock"]


@needs_fork
@pytest.mark.parametrize("forked_from", ["Python", "C"])
def test_killed_holder_frees_the_lock_although_its_forked_child_lives(tmp_path, forked_from):
    fork = os.fork if forked_from == "Python" else ctypes.PyDLL(None).fork
    path = tmp_path / "file"
    read, write = os.pipe()

    def hold():
        with file_lock(path), atomic_write(path) as temporary:
            if fork() == 0:
                os.close(write)
                os.read(read, 1)  # until the test ends
                os._exit(0)
            temporary.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    holder = multiprocessing.get_context("fork").Process(target=hold)
    holder.start()
    try:
        eventually(lambda: not holder.is_alive())
        assert len(os.listdir(tmp_path)) == 2
        with file_lock(path):
            assert os.listdir(tmp_path) == ["file.lock"]
    finally:
        os.close(read)
        os.close(write)


@needs_fork
def test_child_forked_under_the_lock_gets_it_after_the_parent(tmp_path, monkeypatch):
    path = tmp_path / "count"
    context = multiprocessing.get_context("fork")
    refused = context.Event()
    real_try_lock = files.try_lock

    def try_lock(*args):
        is_locked = real_try_lock(*args)
        if not is_locked:
            refused.set()
        return is_locked

    monkeypatch.setattr(files, "try_lock", try_lock)
    with file_lock(path):
        child = context.Process(target=count_up, args=(path, 1))
        child.start()
        assert refused.wait(30)
        path.write_text("10")
    child.join()
    assert path.read_text() == "11"


def test_without_file_locks_work_goes_on_and_anothers_work_is_left_alone(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(files, "try_lock", refuse)
    path = tmp_path / "file"
    with atomic_write(path) as theirs, file_lock(path):
        assert theirs.exists()


def test_another_machines_unfinished_file_is_removed_only_when_it_is_old(tmp_path):
    fresh, old = (tmp_path / f"file.elsewhere-{number}.unfinished" for number in range(2))
    fresh.touch()
    old.touch()
    os.utime(old, (0, 0))
    with file_lock(tmp_path / "file"):
        assert (fresh.exists(), old.exists()) == (True, False)


def test_file_is_replaced_only_by_a_block_that_succeeds(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")

    def publish(text, fail):
        with atomic_write(path) as temporary:
            temporary.write_text(text)
            assert path.read_text() == "old"
            if fail:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        publish("half", fail=True)
    assert os.listdir(tmp_path) == ["file"]
    publish("new", fail=False)
    assert (path.read_text(), os.listdir(tmp_path)) == ("new", ["file"])


def test_reader_keeps_the_file_that_it_has_mapped(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with (
        open(path, "rb", opener=files.open_descriptor) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        with atomic_write(path) as temporary:
            temporary.write_bytes(b"new")
        assert (mapped[:], file.read(), path.read_bytes()) == (b"old", b"old", b"new")
    assert os.listdir(tmp_path) == ["file"]
