"""Every shape of class gives the same samples after one line, however it travels."""

import copy
import itertools
import os
import pickle
from pathlib import Path

import cloudpickle
import pytest
from torch.utils.data import ConcatDataset

import lazyres
from tests.support import LINUX, PICKLING, epoch, in_forked_child, loader
from tests.support.shapes import ROWS, SHAPES, read_all, write_files

every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)


def all_shapes(tmp_path):
    """One of each. lmdb opens a path once, so each has a folder of its own."""
    for shape in SHAPES:
        folder = tmp_path / shape.__name__
        folder.mkdir()
        write_files(folder)
        yield shape(folder)


def test_each_shape_gives_its_samples_in_workers_after_use_in_the_parent(tmp_path, start_method):
    datasets = [lazyres.adopt(dataset) for dataset in all_shapes(tmp_path)]
    assert [read_all(dataset) for dataset in datasets] == [ROWS] * len(SHAPES)
    assert epoch(loader(ConcatDataset(datasets), start_method)) == ROWS * len(SHAPES)
    assert [read_all(dataset) for dataset in datasets] == [ROWS] * len(SHAPES)


def test_one_call_adopts_everything_in_a_concatenation(tmp_path, quick_start_method):
    dataset = lazyres.Concurrent(ConcatDataset(all_shapes(tmp_path)), 4)
    assert lazyres.adopt(dataset) is dataset
    assert epoch(loader(dataset, quick_start_method)) == ROWS * len(SHAPES)


def test_thread_workers_read_each_shape(tmp_path):
    dataset = lazyres.adopt(ConcatDataset(all_shapes(tmp_path)))
    batches = loader(dataset, None, kind=lazyres.DataLoader, worker_type="thread")
    assert epoch(batches) == epoch(batches) == ROWS * len(SHAPES)


@every_shape
def test_copies_of_copies_give_the_same_samples(shape, data):
    dataset = shape(data)
    kind = type(dataset)
    assert lazyres.adopt(lazyres.adopt(dataset)) is dataset
    assert read_all(dataset) == ROWS
    for duplicate in (
        copy.copy,
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: pickle.loads(pickle.dumps(value, protocol=2)),
        lambda value: pickle.loads(cloudpickle.dumps(value)),
    ):
        twin = duplicate(duplicate(dataset))
        assert isinstance(twin, kind)
        assert read_all(twin) == read_all(duplicate(twin)) == ROWS
    del twin
    assert read_all(dataset) == ROWS


@every_shape
def test_a_forked_child_and_its_own_child_read_on_their_own(shape, data):
    dataset = lazyres.adopt(shape(data))
    read_all(dataset)
    in_both = in_forked_child(
        lambda: (read_all(dataset), in_forked_child(lambda: read_all(dataset)))
    )
    assert in_both == (ROWS, ROWS)
    assert read_all(dataset) == ROWS


# These open their files themselves, by the relative path, after the change of folder.
BY_HAND = {"OpensByHand", "CachesByHand", "StateDropsMoreThanTheHandle", "OwnReduce"}
# These tell neither a descriptor nor a whole path. Without /proc, only their name is known.
BY_NAME = {"OnlyTheH5Dataset", "Lmdb", "two_on_one_lmdb", "OnlyTheTransaction"}
BY_NAME |= {"NamedDatabases", "Closes"}


def adopted_and_pickled(shape, is_early, folder):
    """Beside `folder` is another with other rows under the same names, which becomes current."""
    for each, salt in ((folder / "home", 0), (folder / "decoys", 1)):
        each.mkdir(parents=True)
        write_files(each, salt)
    os.chdir(folder / "home")
    dataset = lazyres.adopt(shape(Path())) if is_early else shape(Path())
    os.chdir(folder / "decoys")
    return pickle.dumps(dataset if is_early else lazyres.adopt(dataset))


def read_in(batch):
    [(folder, pickled)] = batch
    os.chdir(folder)
    return [read_all(pickle.loads(pickled))]


@pytest.mark.parametrize("has_proc", [True, False] if LINUX else [False])
def test_a_relative_path_outlives_a_change_of_folder(has_proc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not has_proc:
        monkeypatch.setattr("lazyres._adopt.recipes._PROC", None)
    sent, refusals = [], []
    for shape, is_early in itertools.product(SHAPES, (True, False)):
        may_be_lost = not (is_early or has_proc)
        if shape.__name__ in BY_HAND or (may_be_lost and shape.__name__ in BY_NAME):
            continue
        folder = tmp_path / f"{shape.__name__}-{is_early}"
        try:
            sent.append((folder / "decoys", adopted_and_pickled(shape, is_early, folder)))
        except lazyres.ResourceError as error:
            refusals.append((may_be_lost, "its file has no name" in str(error)))
    assert set(refusals) == (set() if has_proc else {(True, True)})
    read = epoch(loader(sent, PICKLING, workers=1, batch_size=1, collate_fn=read_in))
    assert [folder for (folder, _), rows in zip(sent, read, strict=True) if rows != ROWS] == []
