"""`lazyres check`, as a shell runs it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import LINUX, ROOT, linux_only

pytestmark = pytest.mark.programs

METHOD = "forkserver" if LINUX else "spawn"
SOURCE = """
import time

import torch

print("on import")


class Config:
    def __init__(self):
        self.size = 4

    def __getattr__(self, name):
        return None


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index


class Stuck(Rows):
    def __getitem__(self, index):
        time.sleep(600)


def loader():
    options = {"num_workers": 1, "multiprocessing_context": "METHOD"}
    return torch.utils.data.DataLoader(Rows(), 2, **options)


def foreign():
    dataset = Rows()
    dataset.files = {chr(0x732B): time}
    return dataset


def configured():
    dataset = Rows()
    dataset.cfg = Config()
    return torch.utils.data.ConcatDataset([Rows(), dataset])
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "data.py").write_text(SOURCE.replace("METHOD", METHOD))
    (tmp_path / "broken.py").write_text("def fails(): 1 / 0\nnumber = 3")
    return lambda *arguments: subprocess.run(
        [sys.executable, "-m", "lazyres", "check", *arguments],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=280,
    )


def test_healthy_loader_in_a_file_exits_with_0(check):
    done = check("data.py:loader", "--samples", "2", "--timeout", "250")
    assert done.returncode == 0, done.stdout + done.stderr
    report, *notes = done.stdout.rstrip().split("\n\n")
    assert report == f"on import\nlazyres check: no problems. Workers ran under {METHOD}."
    assert [note[:18] for note in notes] == ["Note: Without fork"] * (not LINUX)
    assert done.stderr == ""


def test_findings_exit_with_1_and_json_is_all_that_is_printed(check):
    done = check("data:configured", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    (finding,) = report["findings"]
    assert (finding["code"], finding["path"]) == ("unpicklable", "dataset.datasets[1].cfg")
    assert "raise AttributeError" in finding["fix"]


@linux_only("a check that forks")
def test_hang_ends_at_the_timeout_with_its_line(check):
    done = check("data:Stuck", "--start-method", "fork", "--num-workers", "1", "--timeout", "3")
    assert done.returncode == 1
    assert "[worker-hang]" in done.stdout
    assert "time.sleep(600)" in done.stdout


def test_absolute_path_and_a_name_that_the_output_cannot_encode(check, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as for a pipe on Windows
    done = check(f"{tmp_path / 'data.py'}:foreign")
    assert done.returncode == 1, done.stderr
    assert r"dataset.files['\u732b']  [unpicklable]" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing:factory"], "no module 'missing'"),
        (["broken:fails"], "ZeroDivisionError"),
        (["broken:number"], "check takes a dataset"),
    ],
)
def test_check_that_cannot_run_exits_with_2(check, arguments, words):
    done = check(*arguments)
    assert done.returncode == 2
    assert words in done.stderr
