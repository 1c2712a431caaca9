"""A `check` that forks, in the places that it is called from."""

import bdb
import json
import multiprocessing
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import lazyres
from tests.support import ROOT, eventually, in_forked_child, run_script
from tests.support.check import (
    Holder,
    example_with_threads,
    forked,
    found,
    is_alive,
    needs_forking_check,
    paste,
    reading,
    under_fork,
)

pytestmark = needs_forking_check

ROWS = """
    import json, multiprocessing, os, psutil, torch, lazyres

    SCALE = 3

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            print("from a sample")
            return torch.tensor(index * SCALE)
"""


@pytest.mark.programs
def test_script_without_a_guard_runs_once_and_keeps_no_process_or_file(tmp_path):
    source = """
    import ctypes, enum

    class Side(enum.Enum):
        LEFT = 0

    class Sided(Rows):
        def __getitem__(self, index):
            return super().__getitem__(index), Side.LEFT

    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # any orphan would become our child
    with open("runs", "a") as runs:
        runs.write("x")
    print("[", end="")
    report = lazyres.check(Sided())
    left = [child.pid for child in psutil.Process().children(recursive=True)]
    left += [name for name in os.listdir(os.environ["TMPDIR"]) if name.startswith(("lazy", "pymp"))]
    method = multiprocessing.get_start_method(allow_none=True)
    print(report.to_json(), ",", json.dumps([left, method]), "]")
    """
    report, after = json.loads(run_script(tmp_path, ROWS + source, env={"TMPDIR": str(tmp_path)}))
    assert report["findings"] == []
    assert report["start_methods"] == ["fork", "spawn", "forkserver"]
    assert "__main__" in report["notes"][0]
    assert after == [[], None]
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.programs
def test_script_with_a_guard_is_imported_and_a_class_under_the_guard_is_not(tmp_path):
    source = """
    if __name__ == "__main__":
        class Hidden(Rows):
            pass

        SCALE = 4
        reports = [lazyres.check(kind(), start_methods=["forkserver"]) for kind in (Rows, Hidden)]
        print(json.dumps([[finding.message for finding in r.findings] for r in reports]))
    """
    (rows,), (hidden,) = json.loads(run_script(tmp_path, ROWS + source))
    assert "differs in a worker under forkserver" in rows
    assert "Hidden is defined under" in hidden


def test_module_that_checks_as_it_is_imported_does_not_recurse(module):
    user = module(ROWS + "\n    report = lazyres.check(Rows(), start_methods=['forkserver'])")
    assert user.report.findings == []
    assert user.report.start_methods == ["forkserver"]


def test_notebook_class_is_reported_and_still_tried_under_fork(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=ROOT)
    try:
        cell = textwrap.dedent(ROWS) + (
            f"open({str(tmp_path / 'report')!r}, 'w').write(lazyres.check(Rows()).to_json())"
        )
        assert client.execute_interactive(cell, timeout=100)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    report = json.loads((tmp_path / "report").read_text())
    (finding,) = report["findings"]
    assert "Rows is defined in a notebook" in finding["message"]
    assert report["start_methods"] == ["fork"]


def test_gevent_is_one_finding_its_greenlets_stay_here_and_the_fix_loads(tmp_path):
    patch = "\n    from gevent import monkey; monkey.patch_all()"
    source = """
    import gevent, time

    class Waits(Rows):
        def __getstate__(self):
            time.sleep(0.2)

    def tick():
        while True:
            open(f"{os.getpid()}.tick", "w").close()
            time.sleep(0.01)

    gevent.spawn(tick)
    dataset = Waits()
    (finding,) = gevent.spawn(lazyres.check, dataset).get().findings
    exec(finding.fix)
    print(finding.code, "gevent" in finding.message, [int(batch) for batch in loader])
    """
    assert run_script(tmp_path, patch + ROWS + source).endswith("unsafe-host True [0, 3, 6, 9]\n")
    assert len(list(tmp_path.glob("*.tick"))) == 1


def check_and_fix(code_of=str):
    dataset = Holder(length=3)
    report = under_fork(dataset)
    loader = paste(code_of(report.findings[0].fix), dataset=dataset)["loader"]
    return report, [int(batch) for batch in loader]


def test_daemonic_parent_is_one_finding_and_the_fix_loads():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        report, samples = pool.apply(check_and_fix)
    assert found(report) == [("unsafe-host", "dataset")]
    assert "daemonic" in report.findings[0].message
    assert report.start_methods == ["fork"]
    assert samples == [0, 1, 2]


def test_attached_debugger_is_reported_and_the_fix_loads():
    class Debugger(bdb.Bdb):
        def trace_dispatch(self, frame, event, argument):
            return None

    def debugged():
        sys.settrace(Debugger().trace_dispatch)
        return check_and_fix(example_with_threads)

    report, samples = in_forked_child(debugged)
    assert found(report) == [("unsafe-host", "dataset")]
    assert "debugger" in report.findings[0].message
    assert samples == [0, 1, 2]


def test_caller_that_ignores_sigchld_gets_its_report():
    def ignoring():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        return under_fork(Holder())

    assert in_forked_child(ignoring) == lazyres.Report([], [], ["fork"])


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_caller_that_is_stopped_leaves_no_process(tmp_path, name):
    def hang(self, index):
        (tmp_path / str(psutil.Process().pid)).touch()
        subprocess.run(["sleep", "600"])

    caller = multiprocessing.get_context("fork").Process(target=lambda: forked(reading(hang)))
    caller.start()
    try:
        eventually(lambda: len(list(tmp_path.iterdir())) == 3, 60)
        family = [child.pid for child in psutil.Process(caller.pid).children(recursive=True)]
        psutil.Process(caller.pid).send_signal(signal.Signals[name])
        caller.join()
    finally:
        caller.kill()
    eventually(lambda: not any(map(is_alive, family)))
    assert len(family) >= 6
