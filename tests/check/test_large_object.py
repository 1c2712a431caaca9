"""`large-object`: what counts as large, how it is named, and where `share` is advised."""

import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lazyres
from tests.support import LINUX
from tests.support.check import (
    Holder,
    found,
    inspect_only,
    needs_forking_check,
    paste,
    says_none_is_known,
    under_fork,
)


def blobs(megabytes):
    return [i.to_bytes(4, "little") * 25_000 for i in range(megabytes * 10)]


def texts(megabytes):
    return [f"{i:09950}" for i in range(megabytes * 100)]


# Each with the step from the attribute to what is named. No line can cure these.
LARGE = {
    "array": (lambda: np.zeros(120_000_000, np.uint8), ""),
    "set": (lambda: set(blobs(120)), ""),
    "array of objects": (lambda: np.array(blobs(120), object), ""),
    "DataFrame": (lambda: pd.DataFrame({"text": pd.Series(texts(120), dtype=object)}), ""),
    "DataFrame of text": (lambda: pd.DataFrame({"a": texts(120)}, dtype="string[python]"), ""),
    "DataFrame on Arrow": (lambda: pd.DataFrame({"a": texts(121)}, dtype="string[pyarrow]"), ""),
    "DataFrame of numbers": (lambda: pd.DataFrame(np.zeros((15_000, 1000))), ""),
    "Series in a dict": (lambda: {"train": pd.Series(blobs(120))}, "['train']"),
    "many parts": (lambda: [Holder(table=blobs(1)) for _ in range(120)], ""),
}


@pytest.mark.parametrize("form", LARGE)
def test_large_object_is_named_with_its_size_and_no_line_is_made_up_for_it(form):
    make, step = LARGE[form]
    (finding,) = inspect_only(Holder(meta=Holder(data=make()))).findings
    assert (finding.code, finding.path) == ("large-object", f"dataset.meta.data{step}")
    assert re.search(r"about 12\d\.\d MB", finding.message)
    assert says_none_is_known(finding.fix)


def test_attributes_are_weighed_together_and_a_frame_counts_among_them():
    dataset = Holder(rows=blobs(45), frame=pd.DataFrame({"a": texts(45)}), small=[1] * 100)
    assert inspect_only(dataset).ok
    dataset.helper = Holder(index=dict(enumerate(blobs(45))))
    (finding,) = inspect_only(dataset).findings
    assert (finding.code, finding.path) == ("large-object", "dataset")
    assert all(
        f"dataset.{name} (4" in finding.message for name in ("rows", "frame", "helper.index")
    )


@pytest.mark.parametrize("form", ["DataFrame of numbers", "DataFrame on Arrow"])
def test_frame_without_python_objects_is_shared_by_fork(form):
    assert under_fork(Holder(frame=LARGE[form][0]())).ok


class Shuffles(Holder):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.rows)


class Reshuffles(Holder):
    def between_epochs(self):
        random.shuffle(self.rows)


class Remembers(Holder):
    def __getitem__(self, index):
        return self.remember(index)

    def remember(self, index):
        self.rows[index] = b""


@pytest.mark.parametrize("kind", [Shuffles, Reshuffles, Remembers])
def test_list_that_the_dataset_changes_is_not_made_read_only(kind):
    (finding,) = inspect_only(kind(rows=blobs(120))).findings
    assert says_none_is_known(finding.fix)


class LoadsInEachWorker(Holder):
    rows = lazyres.LazyResource(lambda self: blobs(120))

    def __getitem__(self, index):
        return len(self.rows[index])


def test_field_that_gives_each_worker_a_copy_is_no_cure(either_way):
    if either_way:
        assert found(under_fork(LoadsInEachWorker())) == [("large-object", "dataset.rows")]
    adopted = lazyres.adopt(
        Holder(rows=blobs(120)), rows=lazyres.LazyResource(lambda s: blobs(120))
    )
    assert found(inspect_only(adopted)) == [("large-object", "dataset.rows")]


def test_container_below_the_limit_is_fine():
    assert inspect_only(Holder(table=blobs(90))).ok


def test_one_object_repeated_is_counted_once():
    assert inspect_only(Holder(table=[b"x" * 100_000] * 1_000_000)).ok


def test_millions_of_items_are_measured_and_searched_within_the_timeout():
    items = list(range(3_000_000))
    items[2_654_321] = np
    assert found(inspect_only(Holder(items=items))) == [
        ("unpicklable", "dataset.items[2654321]"),
        ("large-object", "dataset.items"),
    ]


def test_millions_of_objects_are_not_all_pickled_but_an_odd_one_is():
    items = [Path("a")] * 3_000_000
    items[2_345_678] = np
    assert found(inspect_only(Holder(items=items))) == [("unpicklable", "dataset.items[2345678]")]


def test_memmap_is_large_and_its_fix_clears_it(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (300_000_000,))
    whole = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert inspect_only(Holder(rows=whole[:1000])).ok
    dataset = Holder(rows=whole)
    report = lazyres.check(dataset)
    assert found(report) == [("large-object", "dataset.rows")]
    assert "300.0 MB" in report.findings[0].message
    assert report.start_methods == (["fork"] if LINUX else [])
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok


class LeavesRowsBehind(Holder):
    def __getstate__(self):
        return {**vars(self), "rows": None}


def test_array_counts_only_where_it_would_be_pickled():
    dataset = Holder(rows=np.zeros(110_000_000, np.uint8))
    assert under_fork(dataset).ok
    assert inspect_only(LeavesRowsBehind(rows=dataset.rows)).ok
    assert found(inspect_only(dataset)) == [("large-object", "dataset.rows")]


@needs_forking_check
def test_huge_tensor_is_healthy_and_stays_out_of_shared_memory():
    dataset = Holder(rows=torch.zeros(110_000_000, dtype=torch.uint8))
    report = lazyres.check(dataset, start_methods=["forkserver"], ignore=["unsafe-host"])
    assert report.ok, report
    assert not dataset.rows.is_shared()
