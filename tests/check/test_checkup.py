"""`check` as a whole: its arguments, its report, and that it changes nothing."""

import gc
import json
import math
import os
import shutil
import threading
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch

import lazyres
from tests.support import run_script
from tests.support.check import (
    Holder,
    forked,
    global_state,
    inspect_only,
    needs_forking_check,
    reading,
    under_fork,
)

pytestmark = pytest.mark.quick


class Watched(lazyres.LazyDataset):
    table = lazyres.LazyResource(lambda self: list(range(5)))

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.calls = []
        self.numbers = iter(range(1000))

    def __len__(self):
        self.calls.append("len")
        return 5

    def __getitem__(self, index):
        self.calls.append(index)
        return self.table[index], self.rng.random(), next(self.numbers), torch.rand(1)

    def __getstate__(self):
        self.calls.append("getstate")
        return super().__getstate__()


def test_dataset_and_global_state_are_unchanged():
    gc.unfreeze()  # what conftest has frozen dies bit by bit, which would change the count
    dataset = Watched()
    before = global_state()
    assert under_fork(dataset).start_methods == ["fork"]
    assert global_state() == before
    assert dataset.calls == []
    assert lazyres.stats(dataset)["table"].builds == 0
    assert dataset.rng.random() == np.random.default_rng(0).random()
    assert next(dataset.numbers) == 0


@needs_forking_check
def test_position_of_a_descriptor_that_inspection_cannot_see_is_unchanged(data_file):
    with data_file.open("rb", buffering=0) as file:
        file.seek(5)
        forked(reading(lambda self, index: os.read(self.number, 1), number=file.fileno()))
        assert file.tell() == 5


class Scratch:
    def __init__(self, folder):
        self.folder = folder

    def __del__(self):
        shutil.rmtree(self.folder, ignore_errors=True)


@needs_forking_check
def test_no_copy_runs_its_finalizer_or_unlinks_shared_memory(tmp_path):
    memory = SharedMemory(create=True, size=16)
    try:
        dataset = Holder(scratch=Scratch(tmp_path), memory=memory)
        report = lazyres.check(dataset, start_methods=["forkserver"])
        assert report.start_methods == ["forkserver"]
        assert report.ok, report
        assert tmp_path.exists()
        SharedMemory(memory.name).close()
    finally:
        memory.close()
        memory.unlink()


def test_fields_built_for_the_check_are_cleaned_up(tmp_path):
    class Staged(Holder):
        @lazyres.resource
        def staged(self):
            (tmp_path / f"{os.getpid()}.open").touch()
            yield 1
            (tmp_path / f"{os.getpid()}.open").rename(tmp_path / f"{os.getpid()}.closed")

    assert forked(Staged(lambda self, index: self.staged)).ok
    assert [path.suffix for path in tmp_path.iterdir()] == [".closed"] * 3


def test_no_sample_is_read_without_start_methods(tmp_path):
    inspect_only(reading(lambda self, index: (tmp_path / "read").touch()))
    assert not (tmp_path / "read").exists()


def test_report_shows_raises_and_converts():
    report = inspect_only(Holder(lock=threading.Lock()))
    (finding,) = report.findings
    assert not report.ok
    assert isinstance(report, lazyres.Report)
    assert str(report).startswith("lazyres check: 1 problem.")
    assert str(finding) in str(report)
    with pytest.raises(lazyres.ResourceError, match=r"dataset\.lock"):
        report.raise_if_failed()
    data = json.loads(report.to_json())
    assert data["ok"] is False
    assert [lazyres.Finding(**fields) for fields in data["findings"]] == [finding]
    assert inspect_only(list(range(3))).raise_if_failed() is None


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Holder, {}, "not its class"),
        (None, {}, "NoneType is not one"),
        ([1], {"start_methods": ["thread"]}, "not 'thread'"),
        ([1], {"ignore": "large"}, "not 'large'"),
        ([1], {"num_workers": 0}, r"start_methods=\[\]"),
        ([1], {"samples": 1.5}, "samples must be"),
        ([1], {"timeout": math.nan}, "timeout must be"),
    ],
)
def test_bad_argument_is_explained(dataset, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        lazyres.check(dataset, **options)


def test_importing_check_imports_neither_torch_nor_psutil(tmp_path):
    source = "import lazyres, sys; lazyres.check; print(sys.modules.keys() & {'torch', 'psutil'})"
    assert run_script(tmp_path, source) == "set()\n"
