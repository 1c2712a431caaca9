"""The parent and its workers read the same data after any assignment or change, or they raise."""

import copy
import dataclasses
import functools
import inspect
import json
import logging
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import pytest
from torch.utils.data import ConcatDataset, Subset, get_worker_info

import lazyres
from lazyres import ResourceError
from tests.support import THREADS, epoch, loader

pytestmark = pytest.mark.versions

A, B = list(range(4)), list(range(100, 106))
CLONES = [copy.copy, copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))]


@pytest.fixture
def paths(tmp_path):
    for name, rows in {"a": A, "b": B}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file["rows"] = rows
    return str(tmp_path / "a"), str(tmp_path / "b")


class Theirs:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return int(self.rows[i])


class Rows(Theirs):
    rows = lazyres.h5_array(lambda self: self.path, "rows")


class Mixed(lazyres.LazyMixin, Rows):
    pass


class Own(Theirs):
    """Reaches the path through a property, and through another field."""

    @property
    def location(self):
        return self.path

    @lazyres.resource
    def file(self):
        with h5py.File(self.location) as file:
            yield file

    @lazyres.resource(per="thread")
    def rows(self):
        return self.file["rows"]


def here(dataset):
    return [dataset[i] for i in range(len(dataset))]


def in_threads(dataset):
    return epoch(loader(dataset, kind=lazyres.DataLoader, **THREADS))


def sliced(dataset):
    dataset.rows = dataset.rows[2:]
    return dataset


def test_assigned_rows_reach_workers(paths, quick_start_method):
    adopted = lazyres.adopt(Theirs(paths[0]), rows=Rows.rows)
    datasets = [sliced(kind(paths[0])) for kind in (Rows, Mixed, Own)] + [sliced(adopted)]
    assert epoch(loader(ConcatDataset(datasets), quick_start_method, workers=1)) == A[2:] * 4


@pytest.mark.parametrize("kind", [Rows, Mixed, Own])
def test_assigned_rows_reach_threads_samples_and_copies_and_outlast_close(paths, kind):
    dataset = sliced(kind(paths[0]))
    lazyres.close(dataset)
    assert in_threads(dataset) == lazyres.Concurrent(dataset).__getitems__([0, 1]) == A[2:]
    twins = [clone(dataset) for clone in CLONES]
    del dataset.rows
    assert [here(twin) for twin in twins] == [A[2:]] * 3
    assert here(dataset) == A


def test_a_copys_assignment_leaves_the_original_alone(paths):
    train = Rows(paths[0])
    assert len(train) == 4
    assert epoch(loader(ConcatDataset([sliced(copy.copy(train)), train]))) == A[2:] + A


def test_a_patch_reaches_workers_and_is_undone(paths):
    dataset = sliced(Rows(paths[0]))
    with mock.patch.object(dataset, "rows", [7]):
        assert epoch(loader(dataset)) == [7]
    assert epoch(loader(dataset)) == here(dataset) == A[2:]


def test_paths_and_objects_of_the_users_are_data_too(paths):
    dataset = Rows(paths[0])
    dataset.rows = Theirs(Path(paths[0]))
    dataset.rows.rows = [5, 6]
    assert epoch(loader(dataset)) == [5, 6]


class Masked(Rows):
    mask = lazyres.LazyResource(lambda self: 0)

    def __getitem__(self, i):
        return super().__getitem__(i) if self.mask is None else self.mask


def test_none_switches_a_field_off_in_workers_too(paths):
    dataset = Masked(paths[0])
    dataset.mask = None
    assert epoch(loader(dataset)) == A


@pytest.mark.parametrize("wraps", [False, True])
def test_an_assigned_handle_raises_where_it_cannot_go(paths, quick_start_method, wraps):
    dataset = Mixed(paths[0])
    dataset.rows = Subset(dataset.rows, [3]) if wraps else h5py.File(paths[1])["rows"]
    assert here(dataset) == ([3] if wraps else B)
    readers = [lambda each: epoch(loader(each, quick_start_method, workers=1)), in_threads]
    for read in [*readers, *(lambda each, clone=clone: here(clone(each)) for clone in CLONES)]:
        with pytest.raises(ResourceError, match=r"Mixed\.rows was assigned a"):
            read(dataset)
    del dataset.rows
    assert epoch(loader(dataset)) == A


class Opens(Theirs):
    def __init__(self, path):
        self.rows = None
        self.rows = h5py.File(path)["rows"]
        self.path = path


class OpensLater(Theirs):
    def __init__(self, path):
        self.path, self.rows = path, None

    def __len__(self):
        if self.rows is None:
            self.rows = h5py.File(self.path)["rows"]
        return len(self.rows)


class Replaced(Opens):
    rows = lazyres.h5_array(lambda self: self.path, "rows")


class ReplacedLater(OpensLater):
    rows = lazyres.h5_array(lambda self: self.path, "rows")


def test_workers_build_their_own_in_the_place_of_the_handle_that_the_class_opens(
    paths, quick_start_method
):
    moved = lazyres.adopt(Opens(paths[0]), rows=Rows.rows)
    moved.path = paths[1]
    dataset = ConcatDataset([Replaced(paths[0]), ReplacedLater(paths[0]), moved])
    assert epoch(loader(dataset, quick_start_method, workers=1)) == here(dataset) == A + A + B


class Selects(Theirs):
    def __init__(self, path):
        self.path = path
        with h5py.File(path) as file:
            self.rows = file["rows"][:]
        self.rows = self.rows[2:]


def test_rows_that_init_has_selected_are_not_replaced_by_all(paths):
    declared = lazyres.declare(type("Declared", (Selects,), {}), rows=Rows.rows)
    assert epoch(loader(declared(paths[0]))) == A[2:]
    with pytest.raises(ResourceError, match=r"has 2 rows .* builds 4"):
        epoch(loader(lazyres.adopt(Selects(paths[0]), rows=Rows.rows)))


def test_an_owner_without_a_dict_refuses_an_assignment():
    class Slotted:
        __slots__ = ()
        rows = lazyres.LazyResource(lambda self: A)

    with pytest.raises(TypeError, match="__dict__"):
        Slotted().rows = B


class Configured(Theirs):
    rows = lazyres.h5_array(lambda self: self.options.files["train"], "rows")


class Settings:
    def __init__(self, **entries):
        self.entries = entries

    def __getattr__(self, name):
        if name.startswith("__") or name == "entries":
            raise AttributeError(name)
        return self.entries[name]


def open_rows(dataset):
    return h5py.File(dataset.path)["rows"]


class Helped(Theirs):
    rows = lazyres.LazyResource(lambda self: open_rows(self))


class Pooled(Theirs):
    part = lazyres.pool(lambda self, name: h5py.File(self.path)[name][:])

    @property
    def rows(self):
        with self.part("rows") as rows:
            return rows


class Global(Theirs):
    def __init__(self, path):
        self.path = path
        self.rows = lazyres.per_worker(lambda: h5py.File(self.path)["rows"])


def test_every_kind_of_field_follows_a_changed_path(paths, quick_start_method):
    configured = Configured(None)
    configured.options = Settings(files={"train": paths[0]})
    datasets = [configured, *(kind(paths[0]) for kind in (Rows, Own, Helped, Pooled, Global))]
    assert [here(dataset) for dataset in datasets] == [A] * 6
    configured.options.files["train"] = paths[1]
    for dataset in datasets:
        dataset.path = paths[1]
    whole = ConcatDataset(datasets)
    assert epoch(loader(whole, quick_start_method, workers=1)) == here(whole) == B * 6


def test_the_old_value_is_closed_and_an_equal_path_builds_nothing(paths):
    dataset = Own(paths[0])
    old = dataset.file
    dataset.path = "".join(list(paths[0]))
    assert dataset.file is old
    dataset.path = paths[1]
    assert (dataset.file.filename, bool(old)) == (paths[1], False)


def test_what_a_factory_counts_is_no_reason_to_build_again():
    class Counts:
        builds = 0

        @lazyres.resource(per="thread")
        def value(self):
            self.builds = self.builds + 1

    owner = Counts()
    owner.value  # noqa: B018
    owner.builds = 10
    assert (owner.value, owner.builds) == (None, 10)


@pytest.mark.parametrize("kind", ["stock", "lazyres"])
def test_a_change_that_persistent_workers_would_miss_is_refused(paths, quick_start_method, kind):
    dataset = Rows(paths[0])
    options = {"kind": lazyres.DataLoader} if kind == "lazyres" else {}
    batches = loader(Subset(dataset, A), quick_start_method, 1, persistent_workers=True, **options)
    assert epoch(batches) == here(dataset) == A
    assert here(sliced(copy.copy(dataset))) == A[2:]
    with pytest.raises(ResourceError, match="persistent_workers"):
        sliced(dataset)
    dataset.path = paths[1]
    with pytest.raises(ResourceError, match="persistent_workers"):
        len(dataset)
    del batches
    assert here(dataset) == B


def test_a_parent_that_never_used_the_field_cannot_open_another_file_than_its_workers(paths):
    dataset = Rows(paths[0])
    batches = loader(Subset(dataset, A), workers=1, persistent_workers=True)
    assert epoch(batches) == A
    dataset.path = paths[1]
    with pytest.raises(ResourceError, match="persistent_workers"):
        len(dataset)
    dataset.path = paths[0]
    assert len(dataset) == 4


def test_persistent_thread_workers_follow_a_change(paths):
    dataset = Rows(paths[0])
    batches = loader(dataset, kind=lazyres.DataLoader, persistent_workers=True, **THREADS)
    assert epoch(batches) == A
    dataset.path = paths[1]
    assert epoch(batches) == B
    sliced(dataset)
    assert epoch(batches) == B[2:]


class Unused:
    """Its length needs no field, so the parent opens nothing."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.labels[i]


class Labels(Unused):
    labels = lazyres.pickle_dict(lambda self: self.path)


class MixedLabels(lazyres.LazyMixin, Labels):
    pass


def write(path, version):
    path.with_suffix(".new").write_bytes(pickle.dumps({0: version, 1: version}))
    os.replace(path.with_suffix(".new"), path)


def unused_datasets(path):
    stand_in = Unused(path)
    stand_in.labels = lazyres.per_worker(lazyres.pickle_dict(path))
    return [
        Labels(path),
        MixedLabels(path),
        lazyres.adopt(Unused(path), labels=Labels.labels),
        copy.deepcopy(Labels(path)),
        stand_in,
    ]


@pytest.mark.parametrize("in_processes", [True, False])
def test_workers_keep_to_the_version_that_the_first_of_them_opened(
    tmp_path, quick_start_method, in_processes
):
    def read(datasets):
        whole = ConcatDataset(datasets)
        return epoch(loader(whole, quick_start_method, 1)) if in_processes else in_threads(whole)

    path = tmp_path / "labels.pkl"
    write(path, "old")
    datasets = unused_datasets(path)
    assert read(datasets) == ["old"] * 10
    write(path, "newer")
    assert read(datasets) == ["old"] * 10
    assert datasets[0][0] == "old"
    for dataset in datasets:
        lazyres.close(dataset)
    assert read([*datasets, Labels(path)]) == ["newer"] * 12


def test_a_replaced_hdf5_file_is_an_error_in_the_next_epoch(paths):
    dataset = Subset(Mixed(paths[0]), A)
    assert epoch(loader(dataset)) == A
    os.replace(paths[1], paths[0])
    with pytest.raises(lazyres.ChangedError):
        epoch(loader(dataset))


class Racing(Theirs):
    """Worker 0 opens the file and replaces it, while worker 1 is in the middle of its own build."""

    def __init__(self, paths, start_method):
        self.path, self.replacement = paths
        context = multiprocessing.get_context(start_method)
        self.is_building, self.is_replaced = context.Event(), context.Event()

    def path_in_turn(self):
        if get_worker_info().id == 0:
            assert self.is_building.wait(60)
        else:
            self.is_building.set()
            assert self.is_replaced.wait(60)
        return self.path

    rows = lazyres.h5_array(path_in_turn, "rows")

    def __len__(self):
        return 2

    def __getitem__(self, i):
        row = super().__getitem__(i)
        if i == 0:
            lazyres.close(self)  # Windows cannot replace an open file
            os.replace(self.replacement, self.path)
            self.is_replaced.set()
        return row


def test_workers_that_build_at_the_same_time_cannot_read_two_versions(paths, quick_start_method):
    with pytest.raises(lazyres.ChangedError):
        epoch(loader(Racing(paths, quick_start_method), quick_start_method, 2, batch_size=1))


def test_the_parent_cannot_move_on_to_a_newer_file_than_persistent_workers_have(tmp_path):
    path = tmp_path / "labels.pkl"
    write(path, "old")
    dataset = Labels(path)
    batches = loader(dataset, workers=1, persistent_workers=True)
    assert epoch(batches) == ["old"] * 2
    lazyres.close(dataset)
    write(path, "newer")
    with pytest.raises(ResourceError, match="persistent_workers"):
        len(dataset.labels)
    del batches
    assert dataset[0] == "newer"


def test_a_class_with_a_built_in_field_is_constructed_as_before():
    @dataclasses.dataclass
    class Record:
        path: str
        labels = lazyres.pickle_dict("labels.pkl")

        def __new__(cls, path):
            made.append(path)
            return super().__new__(cls)

    made = []
    assert (Record("a") == Record("a"), made) == (True, ["a", "a"])
    assert list(inspect.signature(Labels).parameters) == ["path"]
    assert json.loads(json.dumps(vars(Labels("a"))))["path"] == "a"


def test_a_count_that_a_factory_only_logs_does_not_restart_its_value():
    class Stream:
        count, first = 0, 0

        @lazyres.resource
        def numbers(self):
            logging.debug("Opening after %d samples", self.count)
            print(f"Opening after {self.count} samples")
            return iter(range(self.first, 100))

        def __next__(self):
            self.count += 1
            return next(self.numbers)

    stream = Stream()
    assert [next(stream) for _ in range(3)] == [0, 1, 2]
    stream.first = 50
    assert next(stream) == 50


def test_a_field_follows_len_get_a_partial_and_a_cached_property():
    def times(owner, factor):
        return owner.size * factor

    class Sized:
        by_len = lazyres.LazyResource(lambda self: len(self))
        by_get = lazyres.LazyResource(lambda self: self.options.get("size", 0))
        by_partial = lazyres.LazyResource(functools.partial(times, factor=1))
        by_cached = lazyres.LazyResource(lambda self: self.cached)
        cached = functools.cached_property(lambda self: 1)

        def __len__(self):
            return self.size

        def values(self):
            return [self.by_len, self.by_get, self.by_partial, self.by_cached]

    sized = Sized()
    sized.size, sized.options = 1, {"size": 1}
    assert sized.values() == [1] * 4
    sized.size = sized.options["size"] = sized.cached = 2
    assert sized.values() == [2] * 4


def test_a_file_for_each_sample_leaves_no_temporary_file_for_each(paths, tmp_path, monkeypatch):
    class Shards(Rows):
        def __len__(self):
            return 20

        def __getitem__(self, i):
            self.path = paths[i % 2]
            lazyres.close(self)
            return int(self.rows[0])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert (
        epoch(lazyres.DataLoader(Shards(paths[0]), num_workers=1, **THREADS)) == [A[0], B[0]] * 10
    )
    assert list(tmp_path.glob("lazyres-versions-*/*")) == []


def test_a_look_at_one_sample_cannot_read_another_file_than_persistent_workers(
    paths, quick_start_method
):
    dataset = Rows(paths[0])
    batches = loader(dataset, quick_start_method, workers=1, persistent_workers=True)
    assert epoch(batches) == A
    dataset.path = paths[1]
    with pytest.raises(ResourceError, match="workers are running"):
        dataset[0]


class Positions(list):
    """A dataset that is a long list, and keeps the real dataset beside its items."""

    def __init__(self, dataset):
        super().__init__(A * 70)
        self.dataset = dataset

    def __getitem__(self, i):
        return self.dataset[super().__getitem__(i)]


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"concurrency": "auto"}])
def test_persistent_workers_are_noticed_behind_wrappers(paths, quick_start_method, options):
    dataset = Rows(paths[0])
    options = options | {"kind": lazyres.DataLoader, "persistent_workers": True}
    batches = loader(Positions(dataset), quick_start_method, workers=1, **options)
    next(iter(batches))
    with pytest.raises(ResourceError, match="workers are running"):
        dataset.rows = B


def test_a_sample_may_pick_its_shard_beside_persistent_workers(paths, quick_start_method):
    dataset = Alternates(paths)
    batches = loader(dataset, quick_start_method, workers=1, persistent_workers=True)
    assert epoch(batches) == here(dataset) == [A[0], B[0]] * 2


class Alternates(Rows):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 4

    def pick(self, i):
        self.path = self.paths[i % 2]

    def __getitem__(self, i):
        self.pick(i)
        return int(self.rows[0])
