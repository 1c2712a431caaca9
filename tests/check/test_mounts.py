"""`check` on datasets that read a mounted folder."""

import os
import sqlite3
import subprocess
import threading
import zipfile

import cv2
import h5py
import netCDF4
import numpy as np
import pytest
import torch

import lazyres
from tests.support import WINDOWS, epoch, loader
from tests.support.check import (
    Holder,
    example_with_threads,
    forked,
    found,
    inspect_only,
    needs_forking_check,
    paste,
    under_fork,
)
from tests.support.folder_datasets import All, ByPil, write_files
from tests.support.mount import data, mount, server  # noqa: F401

# ruff: noqa: F811


class Reader(Holder):
    def __getitem__(self, index):
        return self.read(self.paths[0])


@needs_forking_check
def test_healthy_dataset_has_no_findings_with_the_stock_loader_and_pickling(data, server):
    write_files(data)
    dataset = All(mount(server, cache="9MB"))
    report = lazyres.check(dataset, start_methods=["fork", "forkserver"], samples=2)
    assert (report.findings, report.start_methods) == ([], ["fork", "forkserver"])
    assert not [note for note in report.notes if "mount" in note]
    assert server.stats()["list"] == 1
    assert under_fork(lazyres.Concurrent(dataset), samples=2) == lazyres.Report([], [], ["fork"])


@pytest.mark.parametrize(
    "read",
    [
        netCDF4.Dataset,
        sqlite3.connect,  # whose error names no file
        lambda path: torch.load(path, mmap=True),
        lambda path: subprocess.run(["cat", path]).returncode,  # which only complains
    ],
)
def test_library_that_does_not_see_the_folder_is_one_finding(data, server, read):
    torch.save(torch.ones(2), data / "a file")
    root = mount(server, aws_access_key_id="key", aws_secret_access_key="hush-hush")
    (finding,) = forked(Reader(read, paths=[f"{root}/a file"]), samples=1).findings
    assert "does not see the mount of s3://bucket/data" in finding.message
    assert "store.path(" in finding.fix
    assert "aws_secret_access_key=..." in finding.fix


def reads_then_misses(path):
    with open(path, "rb") as file:
        assert file.read() == b"data"
    netCDF4.Dataset(path)


def test_without_fork_a_worker_has_the_mount_and_a_library_that_misses_it_is_found(
    data, without_fork
):
    (data / "a file").write_bytes(b"data")
    dataset = Reader(reads_then_misses, paths=[os.path.join(lazyres.mount(data), "a file")])
    (finding,) = lazyres.check(dataset, num_workers=1, timeout=300).findings
    assert "does not see the mount" in finding.message


@pytest.mark.parametrize("read", [open, netCDF4.Dataset])
def test_file_that_is_really_missing_is_no_librarys_fault(data, read):
    (data / "a").touch()
    (finding,) = forked(Reader(read, paths=[f"{lazyres.mount(data)}/a.nc"]), samples=1).findings
    assert (finding.code, "store.path" in finding.fix) == ("worker-error", False)


def test_library_that_says_nothing_gets_a_note(data):
    (data / "a.avi").touch()
    dataset = Reader(
        lambda p: cv2.VideoCapture(p).read()[1], paths=[f"{lazyres.mount(data)}/a.avi"]
    )
    (note,) = forked(dataset, samples=1).notes
    assert note.startswith("dataset.paths leads into a mount, but no sample opened a file")
    assert forked(Holder(root=lazyres.mount(data)), samples=1).notes == []  # it has read its data


@needs_forking_check
def test_mount_that_spawned_workers_cannot_read_is_a_finding(data):
    write_files(data, 2)
    dataset = ByPil(lazyres.mount(data, lock=threading.Lock()))
    report = lazyres.check(dataset, start_methods=["forkserver"], num_workers=1, samples=1)
    (finding,) = report.findings
    assert finding.code == "unpicklable"
    assert "A spawned worker cannot read the mount" in finding.message
    batches = paste(example_with_threads(finding.fix), dataset=dataset)["loader"]
    assert [sample for (sample,) in batches] == list(ByPil(data))


class Opened(Holder):
    def __getitem__(self, index):
        self.file.seek(index), self.text.seek(0)
        rows = int(self.npz["x"][index]), int(self.h5["x"][index])
        return self.file.read(2), self.text.read(), self.zip.namelist(), rows


@pytest.mark.filterwarnings("ignore:Workers would share this")  # until the last fix
def test_files_that_the_dataset_keeps_open_are_safe_under_fork_and_get_fields(data, server):
    np.savez(data / "a.npz", x=np.arange(4_000_000))
    (data / "a.txt").write_text("text")
    with h5py.File(data / "a.h5", "w") as file:
        file["x"] = np.arange(4)
    root = mount(server)
    path, text = f"{root}/a.npz", open(f"{root}/a.txt")  # noqa: SIM115
    dataset = Opened(length=2, text=text, zip=zipfile.ZipFile(path), npz=np.load(path))
    dataset.file, dataset.h5 = open(path, "rb"), h5py.File(f"{root}/a.h5")  # noqa: SIM115
    report = inspect_only(dataset)
    assert server.stats()["bytes"] < 2_000_000
    names = ("file", "h5", "npz", "text", "zip")
    assert sorted(found(report)) == [("unpicklable", f"dataset.{name}") for name in names]
    dataset.npz = {"x": [0, 1]}  # or each sample would fetch 32 MB
    expected = epoch(loader(dataset, workers=0 if WINDOWS else 2))
    for finding in report.findings:
        if finding.path != "dataset.npz":
            paste(finding.fix, dataset=dataset)
        assert repr(root)[1:-1] in finding.fix
    assert epoch(loader(dataset, "forkserver", 1)) == expected
