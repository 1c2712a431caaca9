from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

import lazyres
from tests.diagnose.common import Holder, found, inspect_only, paste, under_fork


def blobs(megabytes):
    return [i.to_bytes(4, "little") * 25_000 for i in range(megabytes * 10)]


@pytest.mark.parametrize("form", [list, lambda items: dict(enumerate(items))])
def test_container_is_named_with_its_size_and_its_fix_clears_it(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Holder(meta=Holder(table=form(blobs(120))))
    report = inspect_only(dataset)
    assert found(report) == [("large-object", "dataset.meta.table")]
    assert "120 MB" in report.findings[0].message
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok
    assert dataset.meta.table[7] == blobs(1)[7]


def test_container_below_the_limit_is_fine():
    assert inspect_only(Holder(table=blobs(90))).ok


def test_small_parts_add_up():
    dataset = ConcatDataset([Holder(table=blobs(1)) for _ in range(120)])
    assert found(inspect_only(dataset)) == [("large-object", "dataset.datasets")]


def test_one_object_repeated_is_counted_once():
    assert inspect_only(Holder(table=[b"x" * 100_000] * 1_000_000)).ok


def test_ten_million_items_are_measured_and_searched_within_the_timeout():
    items = list(range(10_000_000))
    items[7_654_321] = np
    assert found(inspect_only(Holder(items=items))) == [
        ("unpicklable", "dataset.items[7654321]"),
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
    assert "300 MB" in report.findings[0].message
    assert report.start_methods == ["fork"]
    paste(report.findings[0].fix, dataset=dataset)
    assert inspect_only(dataset).ok


class LeavesRowsBehind(Holder):
    def __getstate__(self):
        return {**vars(self), "rows": None}


def test_array_counts_only_where_it_would_be_pickled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Holder(rows=np.zeros(110_000_000, np.uint8))
    assert under_fork(dataset).ok
    assert inspect_only(LeavesRowsBehind(rows=dataset.rows)).ok
    (finding,) = inspect_only(dataset).findings
    paste(finding.fix, dataset=dataset)
    assert inspect_only(dataset).ok
    assert len(dataset.rows) == 110_000_000


def test_huge_tensor_is_healthy_and_stays_out_of_shared_memory():
    dataset = Holder(rows=torch.zeros(110_000_000, dtype=torch.uint8))
    report = lazyres.check(dataset, start_methods=["forkserver"], ignore=["unsafe-host"])
    assert report.ok, report
    assert not dataset.rows.is_shared()
