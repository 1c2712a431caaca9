"""The threads of samples: under a limit on their number, and at the program's end."""

import os
import threading
import time

import pytest

import lazyres
from lazyres._os import limits
from tests.support import LINUX, epoch, in_forked_child, loader, posix_only, run_script
from tests.support.samples import Function, library_threads

pytestmark = pytest.mark.versions


def slowly(index):
    with lazyres.waiting():
        time.sleep(0.05)
    return index, threading.active_count()


def overlapped(size, concurrency="auto", workers=0):
    """The most threads that a worker had in an epoch, whose samples must be right."""
    options = {"workers": workers, "batch_size": 16, "concurrency": concurrency}
    samples = epoch(loader(Function(slowly, size), kind=lazyres.DataLoader, **options))
    assert [index for index, _ in samples] == list(range(size))
    return max(threads for _, threads in samples)


def refuse_threads_beyond(monkeypatch, count):
    start = threading.Thread.start
    earlier = set(library_threads())

    def start_or_refuse(thread):
        if len(set(library_threads()) - earlier) >= count:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    return earlier


@pytest.mark.parametrize("concurrency", ["auto", 40])
def test_an_epoch_goes_on_with_half_of_the_threads_that_could_start(concurrency, monkeypatch):
    earlier = refuse_threads_beyond(monkeypatch, 12)
    batches = iter(lazyres.DataLoader(Function(slowly, 64), 16, concurrency=concurrency))
    indices = [index for _ in range(4) for index in next(batches)[0].tolist()]
    assert indices == list(range(64))
    assert len(set(library_threads()) - earlier) == 6


def test_the_error_for_no_thread_at_all_names_the_limit(monkeypatch):
    refuse_threads_beyond(monkeypatch, 0)
    with pytest.raises(lazyres.ResourceError, match="ulimit -u"):
        overlapped(4)


@pytest.mark.skipif(not LINUX or os.getuid() != 0, reason="needs to become another user")
def test_workers_leave_room_under_a_real_limit_on_threads():
    overlapped(4, workers=1)  # another user may not be able to import what this needs

    def as_limited_user():
        import resource

        resource.setrlimit(resource.RLIMIT_NPROC, (120, 120))
        os.setuid(50_000 + os.getpid() % 10_000)
        return overlapped(600, workers=3)

    assert 16 <= in_forked_child(as_limited_user) <= 45


@pytest.mark.parametrize(
    ("line", "folder"),
    [("0::/pod/job", "pod"), ("0::/on/the/host", ""), ("8:pids:/job", "pids/job")],
)
def test_auto_leaves_room_under_a_containers_limit(line, folder, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"{line}\n")
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / folder / "pids.max").write_text("100\n")
    (tmp_path / folder / "pids.current").write_text("60\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    before = threading.active_count()
    assert overlapped(96) <= before + 20


@posix_only("a signal for one process")
def test_cancelled_samples_end_or_stay_in_their_waits_before_python_shuts_down(tmp_path):
    source = """
        import os, signal, time, torch, lazyres

        class Dataset(lazyres.LazyDataset):
            def __len__(self):
                return 200

            def __getitem__(self, index):
                try:
                    with lazyres.waiting():
                        if index == 199:
                            os.kill(os.getpid(), signal.SIGINT)
                        time.sleep(0.3 + index / 150)  # some end at every stage of the exit
                finally:
                    for _ in range(200):
                        torch.ones(8).sum()
                    if index == 0:
                        os.write(1, b"cleaned up\\n")  # two threads would mix their prints

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            list(lazyres.DataLoader(Dataset(), 200, concurrency=200))
        except KeyboardInterrupt:
            os.write(1, b"saved\\n")
    """
    assert sorted(run_script(tmp_path, source).splitlines()) == ["cleaned up", "saved"]
