"""`shared-handle`: handles are found by their type or by their use, and are left untouched."""

import io
import os
import socket
import sqlite3
import sys
import threading
import zipfile

import boto3
import fsspec
import h5py
import lmdb
import numpy as np
import pytest
import xarray
from torch.utils.data import ConcatDataset, Subset

import lazyres
from tests.support import in_forked_child
from tests.support.check import (
    Holder,
    forked,
    found,
    inspect_only,
    needs_forking_check,
    paste,
    reading,
    says_none_is_known,
    under_fork,
)
from tests.support.netcdf import netCDF4


def open_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["x"] = np.arange(20)
    return h5py.File(folder / "a.h5")["x"]


def open_zip(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as file:
        file.writestr("a", "a")
    return zipfile.ZipFile(folder / "a.zip")


def open_lmdb(folder):
    lmdb.open(str(folder / "db")).close()
    return lmdb.open(str(folder / "db"), readonly=True)


OPENERS = {
    "binary": lambda folder: (folder / "data.bin").open("rb"),
    "text": lambda folder: (folder / "data.bin").open(encoding="latin-1"),
    "hdf5": open_hdf5,
    "zip": open_zip,
    "lmdb": open_lmdb,
    "sqlite": lambda folder: sqlite3.connect(folder / "a.db"),
    "boto3": lambda folder: boto3.Session().client("s3", endpoint_url="http://127.0.0.1:9"),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_handle_is_one_problem_and_its_fix_clears_it(kind, data_file, either_way):
    dataset = ConcatDataset([Holder(), Subset(Holder(it=OPENERS[kind](data_file.parent)), [0])])
    report = inspect_only(dataset)
    path = "dataset.datasets[1].dataset.it"
    assert found(report) == [("shared-handle", path), ("unpicklable", path)]
    assert "1 problem." in str(report)
    assert str(report).count("Fix:") == 1
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok


def test_handles_in_containers_and_helpers_are_cleared_by_adopt(data_file):
    dataset = Holder(parts={"a": [data_file.open("rb")]}, helper=Holder(file=data_file.open("rb")))
    report = inspect_only(dataset, ignore=["unpicklable"])
    assert {path for _, path in found(report)} == {"dataset.helper.file", "dataset.parts['a'][0]"}
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok


@needs_forking_check
def test_nothing_is_sent_on_the_callers_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        report = lazyres.check(Holder(send, socket=ours), start_methods=["fork"])
        assert found(report) == [("shared-handle", "dataset.socket")]
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


def test_no_spawned_worker_is_given_the_callers_socket(either_way):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            report = lazyres.check(Holder(send, socket=ours), start_methods=["spawn"])
        assert (found(report), report.start_methods) == ([("shared-handle", "dataset.socket")], [])
        theirs.settimeout(20)
        assert theirs.recv(1) == b"", "nothing was sent, and no copy keeps it open"


def send(self, index):
    return self.socket.send(b"?")


GLOBAL = """
    DB = sqlite3.connect({path!r})
    UNUSED = sqlite3.connect({path!r})

    def query(index):
        return DB.execute("select ?", [index]).fetchone()

    @functools.cache
    def cached():
        return sqlite3.connect({path!r})

    class Rows(lazyres.LazyDataset):
        def __init__(self):
            self.length = UNUSED.execute("select 4").fetchone()[0]

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            return {read}
"""


@pytest.mark.parametrize(
    ("read", "name"),
    [
        ("[DB.execute('select 1') for _ in 'a']", "DB"),
        ("query(index)", "DB"),
        ("cached()", "cached()"),
    ],
)
def test_global_that_the_methods_name_is_found(module, tmp_path, read, name):
    path = str(tmp_path / "a.db")
    user = module(GLOBAL.format(path=path, read=read))
    user.cached()
    report = inspect_only(user.Rows())
    assert found(report) == [("shared-handle", f"{user.__name__}.{name}")]
    assert says_none_is_known(report.findings[0].fix) == (name == "cached()")


def test_handle_that_getstate_drops_is_still_shared_by_fork_unless_the_pid_is_checked(module):
    user = module(
        """
        class Once(torch.utils.data.Dataset):
            file = pid = None

            def __len__(self):
                self.file = self.file or open(__file__, "rb")
                return 4

            def __getstate__(self):
                return {}

        class EachProcess(Once):
            def __len__(self):
                if self.pid != os.getpid():
                    self.file, self.pid = open(__file__, "rb"), os.getpid()
                return 4
        """
    )
    once, each = user.Once(), user.EachProcess()
    assert inspect_only(once).ok
    assert len(once) == len(each)
    assert found(inspect_only(once)) == [("shared-handle", "dataset.file")]
    assert inspect_only(each).ok


def test_what_holds_no_position_or_connection_is_not_shared(data_file):
    with data_file.open("rb") as closed:
        pass
    dataset = Holder(
        closed=closed,
        memory=io.BytesIO(b"a"),
        out=sys.stdout,
        local=fsspec.filesystem("file"),
        mapped=np.memmap(data_file, mode="r"),
    )
    assert inspect_only(dataset, ignore=["unpicklable"]).ok


def test_fix_for_a_client_in_a_thread_local_gives_each_worker_an_empty_one(tmp_path):
    dataset = Holder(holder=threading.local())
    dataset.holder.db = sqlite3.connect(tmp_path / "a.db")
    finding = inspect_only(dataset).findings[0]
    assert (finding.code, finding.path) == ("shared-handle", "dataset.holder.db")
    paste(finding.fix, dataset=dataset)
    assert inspect_only(dataset).ok
    assert in_forked_child(lambda: vars(dataset.holder)) == {}
    dataset.holder.db.close()


def write_netcdf(path):
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        file.createDimension("time", 20)
        file.createDimension("x", 4096)
        file.createVariable("t", "f4", ("time", "x"))[:] = np.arange(20)[:, None] * np.ones(4096)
    return path


def test_kept_netcdf_variable_is_shared_even_where_inspection_cannot_see_it(tmp_path):
    with netCDF4.Dataset(write_netcdf(tmp_path / "a.nc")) as file:
        kept = reading(lambda self, index: np.array(self.t[index]), t=file["t"])
        assert found(forked(kept)) == [("shared-handle", "dataset.t")]
        hidden = reading(lambda self, index: np.array(self.row(index)), row=file["t"].__getitem__)
        (finding,) = forked(hidden).findings
        assert finding.code == "shared-handle"
        assert str(tmp_path / "a.nc") in finding.message
        assert forked(reading(lambda self, index: index, row=hidden.row)).ok
        assert [hidden[index][0] for index in range(20)] == list(range(20))


def whole_file(self, index):
    os.lseek(self.fd, 0, os.SEEK_SET)
    return os.read(self.fd, 10**6)[index]


@needs_forking_check
def test_bare_descriptor_is_shared_if_reads_move_its_position(data_file):
    with data_file.open("rb", buffering=0) as file:
        dataset = Holder(whole_file, fd=file.fileno())
        assert dataset[1] == 1  # so that it is at the end, before and after every read
        (finding,) = under_fork(dataset).findings
        assert (finding.code, finding.path) == ("shared-handle", "dataset.fd")
        assert "spawn" not in finding.fix  # a number means nothing there
        assert forked(reading(lambda self, i: os.pread(self.fd, 1, i), fd=file.fileno())).ok


def test_connection_in_a_librarys_global_is_found_and_nothing_is_sent_on_it(monkeypatch):
    def ask(self, index):
        socket.kept.sendall(b"?")
        return socket.kept.recv(1)[0]

    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = socket.create_connection(server.getsockname())
        with ours, server.accept()[0] as theirs:
            monkeypatch.setattr(socket, "kept", ours, raising=False)
            (finding,) = forked(reading(ask)).findings
            assert finding.code == "shared-handle"
            assert f"127.0.0.1:{server.getsockname()[1]}" in finding.message
            with pytest.raises(BlockingIOError):
                theirs.recv(1, socket.MSG_DONTWAIT)


def test_unrelated_file_in_xarrays_cache_is_not_the_datasets(tmp_path):
    with xarray.open_dataset(write_netcdf(tmp_path / "a.nc")) as file:
        dataset = reading(lambda self, index: self.t[index].values, t=file["t"])
        assert found(forked(dataset)) == [("shared-handle", "dataset.t")]
    with xarray.open_dataset(write_netcdf(tmp_path / "b.nc")):
        assert forked(dataset).ok


def test_databases_in_memory_are_not_shared(tmp_path):
    path = tmp_path / "a.h5"
    open_hdf5(tmp_path).file.close()
    files = [h5py.File(path, driver="core"), h5py.File(io.BytesIO(path.read_bytes()))]

    def read(self, index):
        return [rows[index] for rows in self.rows], self.db.execute("select 1").fetchone()

    db = sqlite3.connect(":memory:", check_same_thread=False)
    assert forked(reading(read, files=files, rows=[file["x"] for file in files], db=db)).ok


class Reopens(Holder):
    def __init__(self, path):
        self.__setstate__(path)

    def __getstate__(self):
        return self.path

    def __setstate__(self, path):
        self.path = path
        self.length = 4
        self.env = lmdb.open(path, readonly=True, lock=False)

    def __getitem__(self, index):
        return self.env.stat()["entries"]


@needs_forking_check
def test_handle_that_setstate_reopens_is_healthy_where_workers_unpickle_it(tmp_path):
    lmdb.open(str(tmp_path)).close()
    dataset = Subset(Reopens(str(tmp_path)), [0, 1])
    report = lazyres.check(dataset, start_methods=["forkserver"])
    assert (report.findings, report.start_methods) == ([], ["forkserver"])
    assert found(inspect_only(dataset)) == [("shared-handle", "dataset.dataset.env")]
