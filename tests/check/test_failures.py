"""Forked children that raise, crash or hang. `check` reports each once and leaves nothing."""

import ctypes
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.utils.data import Dataset, get_worker_info

import lazyres
from tests.support.check import (
    Holder,
    example_in,
    forked,
    found,
    inspect_only,
    needs_forking_check,
    paste,
    reading,
    says_none_is_known,
    under_fork,
)

pytestmark = needs_forking_check


def off_by_one(self, index):
    return list(range(19))[index]


def test_one_error_is_one_finding_under_several_start_methods_with_the_line_to_debug():
    dataset = Holder(off_by_one)
    (finding,) = lazyres.check(dataset, start_methods=["fork", "forkserver"]).findings
    assert finding.code == "worker-error"
    assert "fork and forkserver" in finding.message
    assert "sample 19" in finding.message
    assert "return list(range(19))[index]" in finding.message
    assert "without workers" in finding.message
    assert says_none_is_known(finding.fix)
    with pytest.raises(IndexError):
        paste(example_in(finding.fix), dataset=dataset)


def test_error_that_would_hang_the_stock_loader_is_shown():
    def read(self, index):
        if get_worker_info():
            raise type("NoSuchKey", (Exception,), {})(f"no key in {os.getpid()}")

    (finding,) = forked(reading(read)).findings
    assert "NoSuchKey: no key" in finding.message
    assert "without workers" not in finding.message


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "memory runs out"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_worker_that_dies_is_reported(die, words):
    (finding,) = forked(reading(lambda self, index: die())).findings
    assert finding.code == "worker-error"
    assert words in finding.message


def test_sample_that_cannot_leave_its_worker_is_reported():
    (finding,) = forked(reading(lambda self, index: {"lines": (i for i in "ab")})).findings
    assert finding.code == "worker-error"
    assert "cannot send it" in finding.message


def test_dataset_that_works_only_in_workers_is_healthy():
    report = forked(reading(lambda self, index: get_worker_info().num_workers))
    assert report.ok
    assert "not compared" in report.notes[-1]


class Keyed(Dataset):
    def __getitem__(self, key):
        return {"a": 1}[key]


class Pairs(Holder):
    def __getitem__(self, index):
        number, size = index
        return number * size


def test_dataset_with_keys_of_its_own_or_no_samples_is_healthy():
    for dataset in (Keyed(), Pairs()):
        report = under_fork(dataset)
        assert report.ok
        assert "Check the loader" in report.notes[0]
    assert under_fork(Holder(length=0)).ok


def stubborn(self, index):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    for pid in (os.getpid(), os.getppid(), helper.pid):
        (self.folder / str(pid)).touch()
    ctypes.PyDLL(None).sleep(600)  # with the GIL held


def never_yields(self):
    return (i for i in itertools.count() if i < 0)


class StuckState(Holder):
    def __getstate__(self):
        time.sleep(600)


class StuckReduce:
    def __reduce__(self):
        while True:
            time.sleep(0.01)


class Crashes:
    def __reduce__(self):
        ctypes.string_at(0)


def test_whatever_hangs_is_shown_with_its_stack_and_nothing_is_left(tmp_path):
    stuck = {
        "stubborn": Holder(stubborn, folder=tmp_path),
        "<genexpr>": reading(never_yields),
        "__getstate__": StuckState(),
        "__reduce__": Holder(part=StuckReduce()),
    }
    with ThreadPoolExecutor(len(stuck)) as threads:
        reports = threads.map(lambda dataset: under_fork(dataset, timeout=6), stuck.values())
    for function, report in zip(stuck, reports, strict=True):
        assert found(report) == [("worker-hang", "dataset")]
        assert f"in {function}" in report.findings[0].message
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) >= 6
    assert [pid for pid in pids if psutil.pid_exists(pid)] == []


def test_semaphores_of_a_worker_that_died_are_unlinked(tmp_path):
    def read(self, index):
        lock = multiprocessing.get_context("spawn").Lock()
        name = f"sem.{lock._semlock.name[1:]}"
        if os.path.exists(f"/dev/shm/{name}"):
            (tmp_path / name).touch()
        os._exit(1)

    forked(reading(read))
    assert [os.path.exists(f"/dev/shm/{path.name}") for path in tmp_path.iterdir()] == [False] * 3


def test_crash_while_pickling_is_a_finding():
    (finding,) = inspect_only(Holder(part=Crashes())).findings
    assert "SIGSEGV while pickling" in finding.message
    assert "in __reduce__" in finding.message
