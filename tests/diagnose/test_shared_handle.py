import io
import socket
import sqlite3
import sys
import threading
import types
import zipfile

import boto3
import fsspec
import h5py
import lmdb
import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import lazyres
from tests.diagnose.common import Holder, found, inspect_only, paste, pasted_into, under_fork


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
def test_handle_is_one_problem_and_its_fix_clears_it(kind, data_file):
    dataset = ConcatDataset([Holder(), Subset(Holder(it=OPENERS[kind](data_file.parent)), [0])])
    report = lazyres.check(dataset)
    path = "dataset.datasets[1].dataset.it"
    assert found(report) == [("shared-handle", path), ("unpicklable", path)]
    assert "1 problem." in str(report)
    assert str(report).count("Fix:") == 1
    paste(report.findings[0].fix, dataset=dataset)
    assert under_fork(dataset).ok


def test_handles_in_containers_and_helpers_are_cleared_by_adopt(data_file):
    dataset = Holder(parts={"a": [data_file.open("rb")]}, helper=Holder(file=data_file.open("rb")))
    report = inspect_only(dataset, ignore=["unpicklable"])
    assert {path for _, path in found(report)} == {"dataset.helper.file", "dataset.parts['a'][0]"}
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok


def test_nothing_is_sent_on_the_callers_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        report = lazyres.check(Holder(send, socket=ours), start_methods=["fork"])
        assert found(report) == [("shared-handle", "dataset.socket")]
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


def send(self, index):
    return self.socket.send(b"?")


def test_class_attribute_is_found_and_its_fix_clears_it(module, data_file):
    source = f"""
        class Rows(torch.utils.data.Dataset):
            file = open({str(data_file)!r}, "rb")#FIX

            def __len__(self):
                return 4

            def __getitem__(self, index):
                return os.pread(self.file.fileno(), 1, index)
    """
    report = inspect_only(module(source).Rows())
    assert found(report) == [("shared-handle", "dataset.file")]
    assert under_fork(module(pasted_into(source, report.findings[0].fix, 4)).Rows()).ok


GLOBAL = """
    DB = sqlite3.connect({path!r})
    UNUSED = sqlite3.connect({path!r})

    def query(index):
        return DB.execute("select ?", [index]).fetchone()

    @functools.cache
    def cached():
        return sqlite3.connect({path!r})

    class Rows(lazyres.LazyDataset):#FIX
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
def test_global_that_the_methods_name_is_found_and_its_fix_clears_it(module, tmp_path, read, name):
    path = str(tmp_path / "a.db")
    user = module(GLOBAL.format(path=path, read=read))
    user.cached()
    report = inspect_only(user.Rows())
    assert found(report) == [("shared-handle", f"{user.__name__}.{name}")]
    use = f"self.{name.strip('()').lower()}.execute('select 1').fetchone()"
    fixed = pasted_into(GLOBAL.format(path=path, read=use), report.findings[0].fix, 4)
    assert under_fork(module(fixed).Rows()).ok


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


@pytest.mark.parametrize("kind", [threading.local, types.SimpleNamespace])
def test_fix_for_a_client_in_a_holder_that_takes_no_fields_clears_it(kind, tmp_path):
    dataset = Holder(holder=kind())
    dataset.holder.db = sqlite3.connect(tmp_path / "a.db")
    finding = inspect_only(dataset).findings[0]
    assert (finding.code, finding.path) == ("shared-handle", "dataset.holder.db")
    paste(finding.fix.replace("...", "kind()"), dataset=dataset, kind=kind)
    assert inspect_only(dataset).ok
    dataset.holder.db.close()
