"""`check` as it runs on Windows and macOS: inspection in the caller, and spawned children."""

import ctypes
import gc
import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import lazyres
from tests.support import ROOT, WINDOWS, eventually, run_script
from tests.support.check import (
    WITHOUT_FORK,
    Holder,
    Stream,
    example_in,
    found,
    global_state,
    inspect_only,
    is_alive,
    paste,
)

pytestmark = pytest.mark.usefixtures("without_fork")

AMPLE = 300  # a busy machine takes many seconds to import torch in each child


def spawning(dataset, **options):
    return DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", **options)


def test_open_file_is_named_and_after_its_fix_workers_read_it(data_file):
    with data_file.open("rb") as file:
        dataset = Holder(read_byte, file=file)
        file.seek(5)
        report = lazyres.check(dataset)
        assert found(report) == [("unpicklable", "dataset.file")]
        assert report.start_methods == []
        paste(report.findings[0].fix, dataset=dataset)
        report = lazyres.check(dataset, num_workers=1, timeout=AMPLE)
        assert (report.findings, report.start_methods) == ([], ["spawn"])
        assert "compared with a spawned copy" in report.notes[-1]
        assert file.tell() == 5


def read_byte(self, index):
    self.file.seek(index)
    assert self.file.read(1) == bytes([index])
    return index


class Labelled(lazyres.LazyDataset):
    labels = lazyres.pickle_dict(lambda self: self.path)

    def __init__(self, path):
        self.path = path
        self.names = lazyres.share([f"{i:01000}" for i in range(5000)])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        assert self.labels[index] == int(self.names[index])
        return torch.tensor(index), random.random()


def test_healthy_dataset_with_fields_and_shared_containers_has_no_findings(tmp_path):
    (tmp_path / "labels.pkl").write_bytes(pickle.dumps({i: i for i in range(50)}))
    dataset = lazyres.Concurrent(Labelled(tmp_path / "labels.pkl"), "auto")
    loader = lazyres.DataLoader(dataset, 4, shuffle=True, num_workers=1, seed=0)
    report = lazyres.check(loader, start_methods=["spawn"], num_workers=1, timeout=AMPLE)
    assert (report.findings, report.start_methods, len(report.notes)) == ([], ["spawn"], 1), report
    assert loader.epoch == 0


def test_report_says_what_was_not_tried():
    report = lazyres.check(Holder(lock=threading.Lock()), start_methods=["fork", "spawn"])
    assert found(report) == [("unpicklable", "dataset.lock")]
    words = ["under fork", "under spawn", "no fix was tried", "not unpickled"]
    assert [each in note for each, note in zip(words, report.notes, strict=True)] == [True] * 4


class Careless(Holder):
    """Each method changes whatever it can reach."""

    def __setstate__(self, state):
        vars(self).update(state)
        self.rows.reverse()
        self.array += 1

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        assert self.views[1].data_ptr() == self.images[1].data_ptr()
        assert self.images[index].neg_().abs().tolist() == [2 * index, 2 * index + 1]
        return self.rng.random()

    def __del__(self):
        (self.folder / str(os.getpid())).touch()


def collate_three(batch):
    assert len(batch) == 3
    assert get_worker_info() is None or multiprocessing.current_process().daemon


def test_caller_keeps_its_data_its_sampler_and_its_global_state(tmp_path):
    images = torch.arange(40).view(20, 2)
    reads = multiprocessing.get_context("spawn").Value("i")
    dataset = Careless(rows=list(range(5000)), array=np.zeros(3), folder=tmp_path, reads=reads)
    vars(dataset).update(images=images, views=list(images), rng=np.random.default_rng(0))
    indices = iter([7, 3, 19, 4])
    loader = spawning(dataset, sampler=indices, batch_size=3, collate_fn=collate_three)
    gc.unfreeze()  # what conftest has frozen dies bit by bit, which would change the count
    before = global_state()
    report = lazyres.check(loader, timeout=AMPLE)
    assert found(report) == [("repeated-randomness", "dataset.rng")]
    assert reads.value > 0, "what is made to be shared is, as with a real loader"
    assert global_state() == before
    assert not images.is_shared()
    assert images.flatten().tolist() == list(range(40))
    assert (dataset.rows[0], dataset.array.tolist(), list(indices)) == (0, [0] * 3, [7, 3, 19, 4])
    assert list(tmp_path.iterdir()) == []


def test_inspection_shares_no_tensor_of_a_subclass_or_of_a_lambda():
    class Image(torch.Tensor):
        pass

    image = torch.ones(3).as_subclass(Image)
    mean = torch.ones(3)
    scale = eval("lambda x: x - mean", {"mean": mean})
    inspect_only(lazyres.DataLoader(Holder(image=image)))
    assert inspect_only(lazyres.adopt(Holder(scale=scale))).ok
    assert (image.is_shared(), mean.is_shared()) == (False, False)


def test_workers_have_ids_and_seeds_and_get_a_local_function_from_our_loader(tmp_path):
    def items(self):
        info = get_worker_info()
        if info:
            (tmp_path / f"{info.id} of {info.num_workers}").write_text(str(torch.initial_seed()))
        return range(20)

    loader = lazyres.DataLoader(Stream(items), num_workers=1, multiprocessing_context="spawn")
    assert found(lazyres.check(loader, timeout=AMPLE)) == [("duplicate-samples", "dataset")]
    assert int((tmp_path / "1 of 2").read_text()) == int((tmp_path / "0 of 2").read_text()) + 1


def fails_in_two_ways(self, index):
    info = get_worker_info()
    if info and info.id == 1:
        os._exit(3)
    return list(range(19))[index]


def test_error_and_crash_are_shown_and_a_sampler_that_cannot_be_copied_is_not_advanced():
    dataset = Holder(fails_in_two_ways)
    indices = (index for index in range(20))
    report = lazyres.check(spawning(dataset, sampler=indices), timeout=AMPLE)
    error, crash = report.findings
    assert "return list(range(19))[index]" in error.message
    assert "without workers" not in error.message, "this process has not tried"
    with pytest.raises(IndexError):
        paste(example_in(error.fix), dataset=dataset)
    assert "exited with code 3 while loading sample 0" in crash.message
    assert "sampler cannot be copied" in str(report)
    assert next(indices) == 0


class OldVersion(Holder):
    def __setstate__(self, state):
        raise ValueError("no such version")


def test_object_that_fails_to_load_is_found_by_a_worker():
    (finding,) = lazyres.check(Holder(part=OldVersion()), num_workers=1, timeout=AMPLE).findings
    assert finding.code == "unpicklable"
    assert 'raise ValueError("no such version")' in finding.message


def test_pickling_that_hangs_ends_on_time_with_its_stack():
    class Stuck(Holder):
        def __getstate__(self):
            release.wait()

    release = threading.Event()
    try:
        (finding,) = lazyres.check(Stuck(), timeout=2).findings
    finally:
        release.set()
    assert finding.code == "worker-hang"
    assert "release.wait()" in finding.message


def stubborn(self, index):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (self.folder / f"{os.getpid()} {helper.pid}").touch()
    # A PyDLL keeps the GIL.
    if WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(600_000)
    else:
        ctypes.PyDLL(None).sleep(600)


def started_in(folder):
    return [int(pid) for path in folder.iterdir() for pid in path.name.split()]


def test_hang_is_shown_with_its_stack_and_no_process_is_left(tmp_path):
    timeout = 8
    while True:  # until the time is enough for both children to reach the line
        folder = tmp_path / str(timeout)
        folder.mkdir()
        report = lazyres.check(Holder(stubborn, folder=folder), num_workers=1, timeout=timeout)
        assert found(report) == [("worker-hang", "dataset")]
        if "ctypes.PyDLL(" in report.findings[0].message and len(started_in(folder)) == 4:
            break
        timeout *= 2
        assert timeout < AMPLE, report
    eventually(lambda: not any(map(is_alive, started_in(folder))))


@pytest.mark.programs
def test_caller_that_is_killed_leaves_no_process(tmp_path):
    source = f"""
    import pathlib, sys, lazyres
    from {__name__} import Holder, stubborn

    {WITHOUT_FORK}
    lazyres.check(Holder(stubborn, folder=pathlib.Path(sys.argv[1])), num_workers=1, timeout=600)
    """
    folder = tmp_path / "pids"
    folder.mkdir()
    command = [sys.executable, "-c", textwrap.dedent(source), folder]
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "TMPDIR": str(tmp_path)}) as caller:
        try:
            eventually(lambda: len(started_in(folder)) == 4, AMPLE)
            assert all(map(is_alive, started_in(folder)))
        finally:
            caller.kill()
    eventually(lambda: not any(map(is_alive, started_in(folder))))


SCRIPT = f"""
    import json, multiprocessing, os, psutil, sys, torch, lazyres

    {WITHOUT_FORK}
    with open("runs", "a") as runs:
        runs.write("x")

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            print("from a sample")
            return SCALE * index, Rows

    def show():
        report = lazyres.check(Rows(), num_workers=1, timeout=300)
        left = [child.pid for child in psutil.Process().children(recursive=True)]
        left += [name for name in os.listdir() if name.startswith(("lazy", "pymp"))]
        method = multiprocessing.get_start_method(allow_none=True)
        print(json.dumps([json.loads(report.to_json()), left, method]))
"""


def run_in_odd_folder(tmp_path, ending):
    folder = tmp_path / "users" / "xavier's données"
    folder.mkdir(parents=True)
    printed = run_script(folder, SCRIPT + ending, timeout=AMPLE, env={"TMPDIR": str(folder)})
    report, *after = json.loads(printed)
    assert after == [[], None]
    assert report["start_methods"] == ["spawn"]
    return report, len((folder / "runs").read_text())


@pytest.mark.programs
def test_script_without_a_guard_runs_once_and_keeps_no_process_or_file(tmp_path):
    report, runs = run_in_odd_folder(tmp_path, "    SCALE = 3; show()")
    assert (report["findings"], runs) == ([], 1)
    assert "__main__" in report["notes"][0]


@pytest.mark.programs
def test_script_with_a_guard_is_imported_without_what_the_guard_sets(tmp_path):
    report, runs = run_in_odd_folder(tmp_path, '    if __name__ == "__main__": SCALE = 3; show()')
    (finding,) = report["findings"]
    assert "NameError: name 'SCALE'" in finding["message"]
    assert "what an import sets up" in finding["fix"].replace("\n#", "")
    assert runs == 3
