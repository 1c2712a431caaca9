"""The workers of `lazyres.DataLoader` end when the training process dies."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT, WINDOWS, eventually, linux_only

pytestmark = pytest.mark.versions

TRAINER = """
import ctypes, os, signal, sys, time
import lazyres

class Busy(lazyres.LazyDataset):
    def __init__(self, state):
        self.state = state

    @lazyres.resource
    def handle(self):
        state = self.state
        yield
        open(f"{state}.released", "w").close()

    def __getitem__(self, index):
        self.handle
        open(f"{self.state}.reached", "w").close()
        if self.state == "sleeping":
            time.sleep(600)
        while self.state == "computing":
            pass
        while self.state == "reading":
            with lazyres.waiting():
                time.sleep(0.05)
        while self.state == "deaf":
            try:
                time.sleep(600)
            except BaseException:
                pass
        if self.state == "holding":
            ctypes.PyDLL(None).sleep(600)  # a PyDLL keeps the GIL
        return ["x" * 20_000, str(index)]

def ignore_ctrl_c(number):
    signal.signal(signal.SIGINT, signal.SIG_IGN)

if __name__ == "__main__":
    method, *states = sys.argv[1:]
    iterators = []
    for state in states:
        loader = lazyres.DataLoader(
            Busy(state), sampler=range(1 if state == "idle" else 100), num_workers=1,
            multiprocessing_context=method, persistent_workers=state == "idle", prefetch_factor=8,
            concurrency=4 if state == "reading" else None, worker_init_fn=ignore_ctrl_c,
        )
        iterators.append(iter(loader))
    if hasattr(os, "fork") and (survivor := os.fork()):
        print(survivor, flush=True)
    time.sleep(600)
"""


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_trainer(folder, method, states):
    """Kill a trainer whose workers are in these states and whose fork lives on. Wait for them."""
    (folder / "train.py").write_text(TRAINER)
    with open(folder / "stderr", "w") as stderr:
        trainer = subprocess.Popen(
            [sys.executable, "-Wignore", "train.py", method, *states],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
    family = []
    try:
        survivor = None if WINDOWS else int(trainer.stdout.readline())
        eventually(lambda: len(list(folder.glob("*.reached"))) == len(states), 90)
        family = psutil.Process(trainer.pid).children(recursive=True)
        # The resource tracker serves the fork too, so it stays.
        others = [each for each in family if "resource_tracker" not in " ".join(each.cmdline())]
        others = [each for each in others if each.pid != survivor]
        assert len(others) >= len(states)
        trainer.kill()
        eventually(lambda: not any(map(is_running, others)), 40)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        trainer.wait()
        trainer.stdout.close()
    assert (folder / "stderr").read_text() == ""


@pytest.mark.parametrize(
    "method",
    ["spawn"]
    if WINDOWS
    else ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.programs)],
)
def test_workers_release_their_fields_and_end_in_silence(method, tmp_path):
    states = ["idle", "sending", "computing", "reading"]
    if not WINDOWS:  # where no interrupt ends a sleep
        states.append("sleeping")
    kill_trainer(tmp_path, method, states)
    assert sorted(path.stem for path in tmp_path.glob("*.released")) == sorted(states)


@pytest.mark.programs
@linux_only("a signal at the parent's death")
def test_workers_end_even_if_a_sample_takes_no_interrupt_or_holds_the_gil(start_method, tmp_path):
    kill_trainer(tmp_path, start_method, ["deaf", "holding"])
