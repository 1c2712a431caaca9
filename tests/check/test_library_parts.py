"""A fix replaces what the user's code made, and not a part that a library made for itself."""

import argparse
import csv
import tarfile
import tempfile
import threading

import pytest

import lazyres
from tests.support import PICKLING, epoch, loader
from tests.support.check import Holder, inspect_only, paste

pytestmark = pytest.mark.quick


def test_fix_for_a_parquet_file_replaces_the_file_and_then_workers_read_it(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    path = str(tmp_path / "table.parquet")
    parquet.write_table(pyarrow.table({"y": range(6)}), path, row_group_size=1)
    dataset = Holder(read_row_group, length=6, file=parquet.ParquetFile(path))
    (finding,) = inspect_only(dataset).findings
    assert finding.path == "dataset.file"
    fix = finding.fix.replace("...", f"ParquetFile({path!r})")
    paste(fix, dataset=dataset, ParquetFile=parquet.ParquetFile)
    assert epoch(loader(dataset, PICKLING, workers=1)) == list(range(6))


def read_row_group(dataset, index):
    return dataset.file.read_row_group(index)["y"][0].as_py()


def compressed_tar(folder):
    with tarfile.open(folder / "a.tar.gz", "w:gz"):
        pass
    return tarfile.open(folder / "a.tar.gz")


@pytest.mark.parametrize(
    "make",
    [
        compressed_tar,
        lambda folder: csv.DictReader(["a,b", "1,2"]),
        lambda folder: tempfile.NamedTemporaryFile(dir=folder),  # noqa: SIM115
    ],
    ids=["handle", "reader", "wrapper with __getattr__"],
)
def test_librarys_object_is_one_problem_under_the_users_name(make, tmp_path):
    dataset = Holder(it=make(tmp_path))
    problems = {(f.path, f.fix.splitlines()[-1]) for f in inspect_only(dataset).findings}
    if hasattr(dataset.it, "close"):
        dataset.it.close()
    fix = "lazyres.adopt(dataset, it=lazyres.LazyResource(lambda self: ...))"
    assert problems == {("dataset.it", fix)}


class Helper:
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize("make", [Helper, lambda: argparse.Namespace(lock=threading.Lock())])
def test_attribute_that_the_user_set_on_a_helper_is_named_itself(make):
    (finding,) = lazyres.check(Holder(helper=make()), start_methods=[]).findings
    assert finding.path == "dataset.helper.lock"
