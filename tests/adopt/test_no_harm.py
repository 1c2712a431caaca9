"""`adopt` says what it leaves shared, copies nothing into workers, and takes lambdas along."""

import collections
import functools
import io
import pickle
import random
import sqlite3
import threading
import warnings
from multiprocessing.reduction import ForkingPickler

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import xarray as xr
from torch.utils.data import ConcatDataset

import lazyres
from lazyres._adopt.handles import recognise
from lazyres._os.private.multiprocessing import as_if_spawning
from tests.support import epoch, in_forked_child, loader, needs_fork
from tests.support.adopt import Holds, advised_line
from tests.support.netcdf import netCDF4

pytestmark = pytest.mark.quick

DB = UNUSED = None


class Clients:
    db = None


class Named(Holds):
    own = None

    def __getitem__(self, i):
        return through_a_helper(), Clients.db, self.own


def through_a_helper():
    return DB


def test_handles_in_globals_and_class_attributes_are_refused_until_they_are_wrapped(monkeypatch):
    def assign(make):
        monkeypatch.setitem(globals(), "DB", make())
        monkeypatch.setattr(Clients, "db", {"main": make()})
        monkeypatch.setattr(Named, "own", make())

    db = sqlite3.connect(":memory:")
    monkeypatch.setitem(globals(), "UNUSED", db)
    assign(lambda: db)
    with pytest.raises(lazyres.ResourceError, match=r"lazyres\.per_worker") as got:
        lazyres.adopt(ConcatDataset([Named(), Named()]))
    lines = str(got.value).splitlines()
    names = sorted(line.partition(" holds an sqlite connection")[0] for line in lines)
    assert names == ["Clients.db", "Named.own", "The global DB"]
    assign(lambda: lazyres.per_worker(lambda: sqlite3.connect(":memory:")))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lazyres.adopt(Named(numbers=(i for i in range(3)), frame=pd.DataFrame({"a": [1]})))
    db.close()


def test_a_handle_in_a_global_that_a_property_names_is_refused(monkeypatch):
    class ThroughProperty(Holds):
        @property
        def db(self):
            return DB

    monkeypatch.setitem(globals(), "DB", sqlite3.connect(":memory:"))
    with pytest.raises(lazyres.ResourceError, match="The global DB holds an sqlite connection"):
        lazyres.adopt(ThroughProperty())
    DB.close()


@needs_fork
@pytest.mark.parametrize("format", ["NETCDF3_64BIT_OFFSET", "NETCDF4"])
def test_a_netcdf_variable_is_refused_and_its_field_gives_right_rows(tmp_path, format):
    class Rows(Holds):
        def __getitem__(self, i):
            return int(self.t[i, -1])

    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("i", len(Rows()))
        file.createDimension("x", 4096)
        file.createVariable("t", "i4", ("i", "x"))[:] = np.arange(len(Rows()))[:, None]
    dataset = Rows(t=netCDF4.Dataset(path)["t"])
    with pytest.raises(lazyres.ResourceError, match=r"Rows\.t holds a netCDF variable") as got:
        lazyres.adopt(dataset)
    exec(advised_line(got.value), {**globals(), "dataset": dataset})
    assert epoch(loader(dataset)) == list(range(len(dataset)))


def test_an_unknown_native_handle_is_a_warning_and_the_rest_is_adopted(data):
    class Native:  # like a type written in C, it shows nothing of what it holds
        __slots__ = ()

        def close(self):
            pass

    dataset = Holds(readers=[Native()], file=h5py.File(data / "rows.h5"))
    with pytest.warns(UserWarning, match=r"Holds\.readers\[0\] holds a Native"):
        lazyres.adopt(dataset)
    assert list(lazyres.stats(dataset)) == ["file"]


def test_xarray_is_blamed_for_its_own_file_only(tmp_path):
    for name in "ab":
        xr.Dataset({"t": ("x", [1, 2])}).to_netcdf(tmp_path / f"{name}.nc")
    with xr.open_dataset(tmp_path / "a.nc") as mine, xr.open_dataset(tmp_path / "b.nc"):
        with pytest.raises(lazyres.ResourceError, match=r"xarray object's `close\(\)`"):
            lazyres.adopt(Holds(t=mine["t"]))
        mine.close()
        assert lazyres.check(Holds(t=mine["t"]), start_methods=[], ignore=["worker-error"]).ok
        assert lazyres.adopt(Holds(t=mine["t"])).t.values.tolist() == [1, 2]


def test_a_forked_worker_shares_the_image_of_an_in_memory_hdf5_file(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.full(60_000_000, 7, "u1")
    dataset = lazyres.adopt(Holds(x=h5py.File(path, driver="core")["x"]))

    def read():
        before = psutil.Process().memory_full_info().uss
        return int(dataset.x[-1]), psutil.Process().memory_full_info().uss - before < 30e6

    assert in_forked_child(read) == (7, True)
    assert not recognise(dataset.x).shared
    assert not recognise(h5py.File(io.BytesIO(), "w")).shared
    saved = pickle.dumps(dataset)
    lazyres.close(dataset)
    assert dataset.x[0] == pickle.loads(saved).x[0] == 7


class Step:
    def __init__(self, function, rng):
        self.function, self.rng = function, rng


class Transformed(Holds):
    def __init__(self, rows, rng, offset):
        self.rows, self.rng, self.offset = rows, rng, offset
        self.steps = [Step(lambda i: rows[i] + self.offset, rng)]
        self.double = functools.partial(lambda factor, x: factor * x, 2)
        self.missing = collections.defaultdict(lambda: 1, dict.fromkeys(range(300)))
        self.counts = torch.zeros(1)

    def __getitem__(self, i):
        self.counts += 1
        return self.double(self.steps[0].function(i)) + self.missing["key"]


def two_sharing_rows():
    rows, rng = list(range(1000)), random.Random(0)
    return [lazyres.adopt(Transformed(rows, rng, offset)) for offset in (0, 100)]


def test_lambdas_reach_the_stock_loaders_workers(quick_start_method):
    parts = two_sharing_rows()
    dataset = ConcatDataset(parts)
    expected = [2 * (i + offset) + 1 for offset in (0, 100) for i in range(len(parts[0]))]
    assert epoch(loader(dataset, quick_start_method, workers=1)) == expected


def test_what_a_lambda_has_captured_or_stands_beside_is_not_copied():
    with as_if_spawning():
        first, second = pickle.loads(ForkingPickler.dumps(two_sharing_rows()))
    assert first.rows is second.rows
    assert first.rng is first.steps[0].rng is second.steps[0].rng
    first.rows[0], second.offset = 5, 1
    assert (first[0], second[0]) == (11, 13)
    assert first.counts.is_shared()


def test_a_lambda_that_cannot_travel_fails_as_its_captive_would():
    lock = threading.Lock()
    dataset = lazyres.adopt(Holds(guarded=lambda: lock))
    with as_if_spawning(), pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        ForkingPickler.dumps(dataset)
