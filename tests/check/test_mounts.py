"""`check` on datasets that read a mounted folder."""

import os
import sqlite3
import subprocess
import threading
import zipfile

import h5py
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
from tests.support.netcdf import netCDF4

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
    assert server.stats()["list"] == 1
    assert under_fork(lazyres.Concurrent(dataset), samples=2) == lazyres.Report([], [], ["fork"])


@pytest.mark.parametrize(
    "read",
    [
        netCDF4.Dataset,
        lambda path: torch.load(path, mmap=True),
        lambda path: subprocess.run(["cat", path], check=True),
    ],
    ids=["netCDF4", "torch.load", "subprocess"],
)
def test_library_that_does_not_see_the_folder_is_one_finding(data, server, read):
    torch.save(torch.ones(2), data / "a file")
    root = mount(server, aws_access_key_id="key", aws_secret_access_key="hush-hush")
    (finding,) = forked(Reader(read, paths=[f"{root}/a file"]), samples=1).findings
    assert finding.code == "worker-error"
    assert "opens files in C, and does not see the mount of s3://bucket/data" in finding.message
    assert "an open file or the bytes" in finding.fix
    assert "lazyres.local(path)" in finding.fix
    assert "hush-hush" not in str(finding)


def test_error_that_names_no_file_is_an_ordinary_finding(data):
    (data / "a.db").touch()
    dataset = Reader(sqlite3.connect, paths=[f"{lazyres.mount(data)}/a.db"])
    (finding,) = forked(dataset, samples=1).findings
    assert finding.code == "worker-error"
    assert "unable to open database file" in finding.message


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
    assert finding.code == "worker-error"
    assert "does not see the mount" not in finding.message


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
        self.file.seek(index)
        self.text.seek(0)
        rows = int(self.npz["x"][index]), int(self.h5["x"][index])
        return self.file.read(2), self.text.read(), self.zip.namelist(), rows


@pytest.mark.filterwarnings("ignore:Workers would share this")  # until the last fix
def test_files_that_the_dataset_keeps_open_are_safe_under_fork_and_get_fields(data, server):
    np.savez(data / "a.npz", x=np.arange(4_000_000))
    (data / "a.txt").write_text("text")
    with h5py.File(data / "a.h5", "w") as file:
        file["x"] = np.arange(4)
    root = mount(server)
    path = f"{root}/a.npz"
    text = open(f"{root}/a.txt")  # noqa: SIM115
    dataset = Opened(length=2, text=text, zip=zipfile.ZipFile(path), npz=np.load(path))
    dataset.file = open(path, "rb")  # noqa: SIM115
    dataset.h5 = h5py.File(f"{root}/a.h5")
    report = inspect_only(dataset)
    assert server.stats()["bytes"] < 2_000_000
    names = ("file", "h5", "npz", "text", "zip")
    assert sorted(found(report)) == [("unpicklable", f"dataset.{name}") for name in names]
    dataset.npz = {"x": [0, 1]}  # or each sample would fetch 32 MB
    expected = epoch(loader(dataset, workers=0 if WINDOWS else 2))
    for finding in report.findings:
        if finding.path in ("dataset.h5", "dataset.text"):
            paste(finding.fix, dataset=dataset)
            assert repr(root)[1:-1] in finding.fix
        else:
            assert finding.fix.endswith("lazyres.adopt(dataset)")
    assert epoch(loader(dataset, "forkserver", 1)) == expected
