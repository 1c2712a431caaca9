"""The rules that compare what workers read: duplicates, randomness and mismatches."""

import collections
import itertools
import logging
import os
import random
import time

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, get_worker_info

import lazyres
from tests.support import epoch, loader
from tests.support.check import (
    Holder,
    example_in,
    forked,
    found,
    inspect_only,
    needs_forking_check,
    paste,
    pasted_into,
    reading,
    says_none_is_known,
    under_fork,
)
from tests.support.netcdf import netCDF4

Pair = collections.namedtuple("Pair", "left right")


class Mixed(lazyres.LazyDataset):
    """Everything that is healthy but might look otherwise."""

    log = logging.getLogger(__name__)
    file = lazyres.LazyResource(lambda self: self.path.open("rb"))
    rng = lazyres.LazyResource(lambda self: np.random.default_rng(torch.initial_seed()))

    def __init__(self, path):
        self.path = path
        self.me = self
        self.split_rng = np.random.default_rng(0)
        self.order = self.split_rng.permutation(30)

    def __len__(self):
        return 30

    def __getitem__(self, index):
        with lazyres.waiting():
            byte = os.pread(self.file.fileno(), 1, self.order[index])
        cycle = [index]
        cycle.append(cycle)
        return {
            "byte": byte,
            "image": PIL.Image.new("RGB", (4, 4), index),
            "nan": [float("nan"), np.full(2, np.nan), torch.full((2,), torch.nan).bfloat16()],
            "nested": Pair({"tags": {"a", "b", "c", str(index)}}, np.array(["x", None])),
            "sparse": torch.eye(3).to_sparse(),
            "cycle": cycle,
            "noise": (torch.rand(1), np.random.rand(), random.random(), self.rng.random()),
            "rare": os.urandom(1)[0] < 4,
        }


@needs_forking_check
def test_healthy_dataset_has_no_findings_under_any_start_method(data_file):
    inner = Mixed(data_file)
    assert inner[0]["byte"]  # its fields are now built in this process
    report = lazyres.check(
        lazyres.Concurrent(ConcatDataset([Subset(inner, [3, 4]), inner]), "auto")
    )
    assert report.findings == []
    assert [note for note in report.notes if "collate_fn" not in note] == []
    assert report.start_methods == ["fork", "spawn", "forkserver"]


def cached_noise(self, index):
    if index not in self.cache:
        self.cache[index] = torch.rand(1)
    return self.cache[index]


def reseeded(self, index):
    self.rng.seed(index)
    return self.rng.random()


def seeded_by_hand(self, index):
    if get_worker_info() and not self.cache:
        self.cache["seeded"] = self.rng.seed(get_worker_info().seed)
    return self.rng.random()


def from_worker_info(self, index):
    info = get_worker_info()
    return np.random.default_rng([info.seed if info else 0, index]).random()


def shuffled_then_split(self):
    items = list(range(40))
    self.rng.shuffle(items)
    return lazyres.shard(items)


def rarely_seeded_by_hand(self, index):
    return seeded_by_hand(self, index) if random.random() < 0.05 else 0


def through_a_buffer(self, choose):
    buffer = []
    for item in range(10**6):
        buffer.append(item)
        if len(buffer) > 20:
            yield buffer.pop(choose(len(buffer)))


HEALTHY = {
    "rare generator seeded by hand": rarely_seeded_by_hand,
    "buffer, then split": lambda self: lazyres.shard(through_a_buffer(self, self.rng.randrange)),
    "augmented, then split": lambda self: lazyres.shard(torch.rand(2) for _ in range(900)),
    "split, then shuffled": lambda self: sorted(
        lazyres.shard(range(9)), key=lambda _: torch.rand(1)
    ),
    "rare": lambda self, i: -i if random.random() < 0.01 else i,
    "rare from the system": lambda self, i: -i if random.SystemRandom().random() < 0.01 else i,
    "unseeded": lambda self, i: np.random.default_rng().random(),
    "from the worker's seed": lambda self, i: (
        random.Random(torch.initial_seed() + i).random() < 0.1
    ),
    "from the worker's info": from_worker_info,
    "changing shape": lambda self, i: [i] * random.randint(1, 3),
    "cached noise": cached_noise,
    "generator seeded from the index": reseeded,
    "generator seeded by hand": seeded_by_hand,
    "split stream": lambda self: lazyres.shard(range(10)),
    "split endless stream": lambda self: lazyres.shard(itertools.count()),
    "stream of noise": lambda self: ((torch.rand(2), 0) for _ in range(5)),
    "constant stream": lambda self: lazyres.shard(itertools.repeat(0)),
    "equal labels": lambda self: lazyres.shard((random.random(), i // 2 % 3) for i in range(900)),
    "empty stream": lambda self: (),
    "shuffled, then split": shuffled_then_split,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_randomness_and_streams_have_no_findings(name):
    assert forked(reading(HEALTHY[name], rng=random.Random(0), cache={})).findings == []


@pytest.mark.parametrize(
    "items",
    [
        lambda self: [1],
        lambda self: itertools.count(),
        lambda self: itertools.cycle(range(10)),
        lambda self: ((torch.rand(2), i) for i in itertools.count()),
    ],
    ids=["one item", "endless", "cycling", "augmented"],
)
def test_stream_that_is_not_split_has_duplicates(items):
    assert found(forked(reading(items))) == [("duplicate-samples", "dataset")]


@pytest.mark.parametrize(
    "items",
    [
        lambda self: lazyres.shard(iter(random.sample(range(100), 100))),
        lambda self: lazyres.shard(f"key {i}" for i in np.random.permutation(10**6)),
        lambda self: lazyres.shard((torch.rand(2), i) for i in torch.randperm(50).tolist()),
        lambda self: lazyres.shard(through_a_buffer(self, random.randrange)),
        lambda self: (torch.rand(1) for _ in lazyres.shard(iter(random.sample(range(99), 99)))),
    ],
    ids=["short", "long", "augmented", "buffer", "hidden by what follows"],
)
def test_shard_over_an_order_that_differs_between_workers_is_found(items):
    (finding,) = forked(reading(items)).findings
    assert (finding.code, finding.path) == ("duplicate-samples", "dataset")
    assert "another order" in finding.message
    assert says_none_is_known(finding.fix)


class OwnIterator(torch.utils.data.IterableDataset):
    def __iter__(self):
        self.items = iter(range(10))
        return self

    def __next__(self):
        return next(self.items)


def test_shard_is_not_advised_where_it_would_lose_samples_or_never_end():
    for dataset in (reading(lambda self: random.sample(range(50), 50)), OwnIterator()):
        (finding,) = forked(dataset).findings
        assert finding.code == "duplicate-samples"
        assert says_none_is_known(finding.fix)


def test_stream_may_be_split_by_worker_init_fn():
    def split(worker_id):
        get_worker_info().dataset.start = worker_id

    stream = reading(lambda self: range(self.start, 20, 2), start=0)
    assert forked(stream, worker_init_fn=split).ok


class Noisy(Holder):
    def __getitem__(self, index):
        if isinstance(self.rng, torch.Generator):
            return torch.rand(1, generator=self.rng).item()
        return self.rng.random()


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.RandomState, random.Random, torch.Generator]
)
def test_held_generator_repeats_until_it_is_seeded_in_each_worker(make):
    dataset = Subset(Noisy(rng=make()), range(8))
    report = under_fork(dataset, ignore=["unpicklable"])
    assert found(report) == [("repeated-randomness", "dataset.dataset.rng")]
    rng = lazyres.LazyResource(lambda self: np.random.default_rng([torch.initial_seed(), 1]))
    lazyres.adopt(dataset.dataset, rng=rng)
    assert under_fork(dataset).ok
    assert len(set(epoch(loader(dataset)))) == 8


class Rare(Holder):
    def __getitem__(self, index):
        return self.rng.random() if random.random() < 0.15 else 0


def test_rarely_used_generator_is_a_finding_only_until_it_is_seeded_in_each_worker():
    dataset = Rare(rng=random.Random())
    assert found(under_fork(dataset)) == [("repeated-randomness", "dataset.rng")]
    rng = lazyres.LazyResource(lambda self: random.Random(torch.initial_seed()))
    assert under_fork(lazyres.adopt(dataset, rng=rng)).ok


def test_generator_behind_a_stand_in_is_seen():
    dataset = reading(lambda s, i: s.rng.random(), rng=lazyres.per_worker(lambda: random.Random(0)))
    assert found(forked(dataset)) == [("repeated-randomness", "dataset.rng")]


@needs_forking_check
def test_torch_generator_is_one_problem_with_one_fix_where_workers_cannot_receive_it():
    dataset = Noisy(rng=torch.Generator())
    report = lazyres.check(dataset, start_methods=["fork", "forkserver"])
    assert {path for _, path in found(report)} == {"dataset.rng"}
    assert "1 problem." in str(report)


class FixedSeed(Noisy):
    rng = lazyres.LazyResource(lambda self: random.Random(0))


def test_field_with_a_fixed_seed_is_found():
    assert found(under_fork(FixedSeed())) == [("repeated-randomness", "dataset.rng")]


def test_stream_drawn_from_a_held_generator_is_one_finding():
    stream = reading(lambda self: (self.rng.random() for _ in range(9)), rng=random.Random(0))
    assert found(forked(stream)) == [("repeated-randomness", "dataset.rng")]


def test_without_workers_a_generator_gets_a_note_and_is_no_finding(data_file):
    report = inspect_only(Mixed(data_file))
    assert report.ok
    assert "dataset.split_rng may repeat its numbers" in report.notes[0]


def test_mismatch_names_the_part_even_beside_an_augmented_one():
    def read(self, index):
        return {
            "image": torch.rand(2),
            "crop": from_worker_info(self, index),
            "label": index == 19 and get_worker_info() is None,
        }

    report = forked(reading(read))
    assert found(report) == [("sample-mismatch", "dataset")]
    assert "dataset[19]['label']" in report.findings[0].message


def test_mismatch_in_one_slow_sample_is_confirmed_by_reading_it_again():
    def read(self, index):
        time.sleep(0.6 if index == 0 else 0)
        return index == 19 and get_worker_info() is None

    assert found(forked(reading(read), samples=2)) == [("sample-mismatch", "dataset")]


def test_mismatch_now_and_then_is_found():
    dataset = reading(lambda self, i: bool(get_worker_info()) and random.random() < 0.4)
    assert found(forked(dataset)) == [("sample-mismatch", "dataset")]


@needs_forking_check
def test_global_set_after_import_differs_only_where_workers_import(module):
    user = module(
        """
        SETTING = 1

        class Scaled(torch.utils.data.Dataset):
            def __len__(self):
                return 5

            def __getitem__(self, index):
                return index * getattr(self, "setting", SETTING)
        """
    )
    user.SETTING = 2
    dataset = user.Scaled()
    (finding,) = lazyres.check(dataset, start_methods=["fork", "forkserver"]).findings
    assert finding.code == "sample-mismatch"
    assert finding.message.endswith("under forkserver.")
    paste(example_in(finding.fix), self=dataset, SETTING=user.SETTING, labels=[])
    assert epoch(loader(dataset, "forkserver")) == [0, 2, 4, 6, 8]


def test_field_is_compared_with_the_attribute_that_it_replaced(tmp_path):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("n", 20)
        file.createVariable("t", "i2", ("n",)).scale_factor = 0.01
        file["t"][:] = np.arange(20)

    def open_raw(_=None):
        file = netCDF4.Dataset(path)
        file.set_auto_maskandscale(False)
        return file

    def adopted(factory):
        dataset = reading(lambda self, index: float(self.nc["t"][index]), nc=open_raw())
        return lazyres.adopt(dataset, nc=lazyres.LazyResource(factory))

    assert forked(adopted(open_raw)) == lazyres.Report([], [], ["fork"])
    dataset = adopted(lambda self: netCDF4.Dataset(path))
    assert found(forked(dataset)) == [("sample-mismatch", "dataset.nc")]
    assert dataset[3] == 300


@pytest.mark.parametrize(
    ("read", "rows", "words"),
    [
        (lambda self: lazyres.shard(self.rows), "abd", "item 2 differs"),
        (lambda self, index: self.rows[index].upper(), [1, 2, 3], "AttributeError"),
    ],
    ids=["stream", "error"],
)
def test_field_that_differs_is_one_finding_whatever_its_effect(read, rows, words):
    field = lazyres.LazyResource(lambda self: rows)
    (finding,) = forked(lazyres.adopt(reading(read, rows="abc", length=3), rows=field)).findings
    assert (finding.code, finding.path) == ("sample-mismatch", "dataset.rows")
    assert words in finding.message


SCRATCH = """
    import time

    class Rows(torch.utils.data.Dataset):
        buffer = []#FIX

        def __len__(self):
            return 8

        def __getitem__(self, index):
            row = self.buffer
            row[:] = [index]
            with lazyres.waiting():
                time.sleep(0.001)
            return self.buffer[0]
"""


@pytest.mark.parametrize("wrap", [lazyres.Concurrent, lambda dataset: dataset])
def test_state_kept_across_a_wait_differs_under_concurrent_and_the_fix_clears_it(module, wrap):
    (finding,) = under_fork(wrap(module(SCRATCH).Rows())).findings
    assert finding.code == "sample-mismatch"
    assert "under Concurrent" in finding.message
    fixed = module(pasted_into(SCRATCH, example_in(finding.fix).replace("...", "[]"), 4))
    assert under_fork(wrap(fixed.Rows())).ok
