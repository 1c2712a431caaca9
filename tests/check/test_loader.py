"""`check(loader)`: its sampler, `collate_fn`, `worker_init_fn`, start method and persistence."""

import multiprocessing
import random
import threading

import h5py
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, get_worker_info

import lazyres
from tests.support import QUICKEST, as_list, epoch, loader
from tests.support.check import (
    Holder,
    found,
    needs_forking_check,
    paste,
    reading,
    says_none_is_known,
    under_fork,
)


@needs_forking_check
def test_a_forked_loader_needs_no_pickling_and_the_default_start_method_stays_open():
    before = multiprocessing.get_start_method(allow_none=True)
    assert lazyres.check(DataLoader(Holder(), num_workers=2), start_methods=[]).ok
    assert multiprocessing.get_start_method(allow_none=True) == before
    report = lazyres.check(loader(Holder(lock=threading.Lock()), collate_fn=lambda batch: batch))
    assert (report.findings, report.start_methods) == ([], ["fork"])
    assert "dataset.lock could not be pickled" in report.notes[0]


def test_functions_of_a_spawning_loader_must_pickle():
    options = {"collate_fn": lambda batch: batch, "worker_init_fn": lambda number: None}
    report = lazyres.check(loader(Holder(), "spawn", **options))
    assert [path for _, path in found(report)] == ["loader.collate_fn", "loader.worker_init_fn"]


@needs_forking_check
def test_indices_come_from_the_sampler_which_is_left_as_it_was():
    dataset = reading(lambda self, index: 10 // index[1])
    sampler = iter([(0, 2), (1, 5), (2, 0)])
    (finding,) = lazyres.check(loader(dataset, sampler=sampler)).findings
    assert "loading sample (2, 0)" in finding.message
    assert next(sampler) == (0, 2)
    batches = loader(dataset, batch_size=1, batch_sampler=[[(0, 2), (1, 5)]])
    report = lazyres.check(batches)
    assert (report.findings, report.start_methods) == ([], ["fork"])


@needs_forking_check
def test_error_of_the_sampler_is_a_finding():
    (finding,) = lazyres.check(loader(Holder(), sampler=(1 // i for i in range(3)))).findings
    assert "sampler" in finding.message
    assert "ZeroDivisionError" in finding.message


@pytest.mark.parametrize(
    "dataset",
    [
        reading(lambda self, index: torch.zeros(index)),
        reading(lambda self: lazyres.shard(map(torch.zeros, range(20)))),
    ],
    ids=["map", "stream"],
)
@needs_forking_check
def test_samples_that_collate_fn_cannot_stack_are_found(dataset):
    (finding,) = lazyres.check(loader(dataset, collate_fn=None)).findings
    assert (finding.code, finding.path) == ("worker-error", "loader.collate_fn")
    assert "equal size" in finding.message


@needs_forking_check
def test_it_is_the_whole_collated_batch_that_must_leave_the_worker():
    lines = reading(lambda self, index: (letter for letter in "ab"))
    joined = loader(lines, batch_size=12, collate_fn=lambda batch: "".join(batch[11]))
    assert lazyres.check(joined).ok
    (finding,) = lazyres.check(loader(lines, batch_size=None, collate_fn=as_list)).findings
    assert "cannot send it" in finding.message


@needs_forking_check
def test_generator_of_collate_fn_repeats_until_the_fix():
    old = loader(Holder(), batch_size=5, collate_fn=Mixup(random.Random(0)))
    assert len({weight for _, weight in old}) == 2
    (finding,) = lazyres.check(old).findings
    assert (finding.code, finding.path) == ("repeated-randomness", "loader.collate_fn.rng")
    new = paste(finding.fix, dataset=old.dataset, loader=old)["loader"]
    assert lazyres.check(new).ok
    assert len({weight for _, weight in [*new, *new]}) == 8
    seeded = loader(old.dataset, batch_size=5, kind=type(new), collate_fn=old.collate_fn, seed=0)
    assert lazyres.check(seeded).ok
    assert len({weight for _, weight in [*seeded, *seeded]}) == 8


@needs_forking_check
def test_generator_of_a_stream_repeats_until_the_fix():
    stream = reading(lambda self: (self.rng.random() for _ in range(9)), rng=random.Random(0))
    old = loader(stream)
    (finding,) = lazyres.check(old).findings
    new = paste(finding.fix, dataset=stream, loader=old)["loader"]
    assert lazyres.check(new).ok
    assert len(set(epoch(new))) == 18


@pytest.mark.parametrize("kind", [DataLoader, lazyres.DataLoader])
@needs_forking_check
def test_under_concurrent_generators_repeat_only_if_that_was_asked_for(kind):
    noisy = reading(lambda self, index: self.rng.random(), rng=random.Random(0))
    assert lazyres.check(loader(lazyres.Concurrent(noisy), kind=kind)).ok
    (finding,) = lazyres.check(loader(lazyres.Concurrent(noisy, reseed=False), kind=kind)).findings
    assert says_none_is_known(finding.fix)
    assert "reseed=False" in finding.fix


class Mixup:
    def __init__(self, rng):
        self.rng = rng

    def __call__(self, batch):
        return batch, self.rng.random()


@needs_forking_check
def test_stream_may_be_split_by_the_loaders_worker_init_fn():
    def split(worker_id):
        get_worker_info().dataset.start = worker_id

    stream = reading(lambda self: range(self.start, 20, 2), start=0)
    assert lazyres.check(loader(stream, worker_init_fn=split)).ok


def test_thread_workers_share_a_files_position_but_may_share_hdf5(data_file):
    with data_file.open("rb") as file, h5py.File(data_file.with_suffix(".h5"), "w") as table:
        dataset = Holder(file=file, table=table)
        threads = lazyres.DataLoader(dataset, num_workers=2, worker_type="thread")
        assert found(lazyres.check(threads)) == [("shared-handle", "dataset.file")]


class Epochs(Holder):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class Reshuffled(Holder):
    def set_epoch(self, epoch):
        self.shuffle(epoch)

    def shuffle(self, seed):
        random.Random(seed).shuffle(self.order)

    def __getitem__(self, index):
        return self.order[index]


class InSharedMemory(Holder):
    def set_epoch(self, epoch):
        self.epoch[0] = epoch

    def __getitem__(self, index):
        return int(self.epoch[0])


class PassesOn(ConcatDataset):
    def set_epoch(self, epoch):
        for dataset in self.datasets:
            dataset.set_epoch(epoch)


class Unused(Holder):
    def set_epoch(self, epoch):
        self.epoch = epoch


EPOCHS = {
    "attribute": (lambda: PassesOn([Epochs(epoch=0)]), "dataset.datasets[0]"),
    "in place": (lambda: lazyres.Concurrent(Reshuffled(order=list(range(20)))), "dataset.dataset"),
    "private tensor": (lambda: InSharedMemory(epoch=torch.zeros(1)), "dataset"),
    "shared tensor": (lambda: PassesOn([InSharedMemory(epoch=torch.zeros(1).share_memory_())]), ""),
    "shared array": (lambda: InSharedMemory(epoch=multiprocessing.RawArray("i", 1)), ""),
    "unused": (lambda: Unused(sampler=DistributedSampler(range(4), 1, 0)), ""),
}


@pytest.mark.parametrize("name", EPOCHS)
def test_set_epoch_is_a_finding_exactly_where_persistent_workers_miss_it(name):
    make, path = EPOCHS[name]
    method = "fork" if name == "private tensor" else QUICKEST  # pickling would share the tensor
    dataset = make()
    batches = loader(dataset, method, workers=1, persistent_workers=True)
    report = lazyres.check(batches, start_methods=[])
    assert found(report) == ([("sample-mismatch", path)] if path else [])
    epoch(batches)
    dataset.set_epoch(1)
    assert (epoch(batches) != [dataset[i] for i in range(20)]) == bool(path)


def test_without_the_loader_set_epoch_gets_a_note():
    assert lazyres.check(loader(Epochs(epoch=0)), start_methods=[]).ok
    report = under_fork(Epochs(epoch=0))
    assert report.ok
    assert "persistent workers" in report.notes[0]


def test_a_fix_keeps_every_other_setting_of_the_loader():
    settings = {"drop_last": True, "prefetch_factor": 3, "timeout": 7, "worker_init_fn": print}
    old = loader(Epochs(epoch=0), shuffle=True, persistent_workers=True, **settings)
    (finding,) = lazyres.check(old, start_methods=[]).findings
    new = paste(finding.fix, dataset=old.dataset, loader=old)["loader"]
    kept = [
        *settings,
        "sampler",
        "batch_size",
        "num_workers",
        "collate_fn",
        "multiprocessing_context",
    ]
    assert [getattr(new, name) for name in kept] == [getattr(old, name) for name in kept]


@needs_forking_check
def test_loader_with_a_seed_reseeds_held_generators_and_a_fix_keeps_the_seed():
    options = {"kind": lazyres.DataLoader, "seed": 0, "shuffle": True}
    noisy = loader(reading(lambda self, index: self.rng.random(), rng=random.Random(0)), **options)
    assert lazyres.check(noisy).findings == []
    assert len(set(epoch(noisy))) == 20
    old = loader(Reshuffled(order=list(range(20))), persistent_workers=True, **options)
    (finding,) = lazyres.check(old, start_methods=[]).findings
    assert epoch(paste(finding.fix, dataset=old.dataset, loader=old)["loader"]) == epoch(old)


def test_a_fix_keeps_the_options_for_overlap_and_adds_none():
    options = {"concurrency": "auto", "max_failures": 3, "max_bytes": "1GB"}
    for given in (options, {}):
        old = loader(Epochs(epoch=0), kind=lazyres.DataLoader, persistent_workers=True, **given)
        (finding,) = lazyres.check(old, start_methods=[]).findings
        new = paste(finding.fix, dataset=old.dataset, loader=old)["loader"]
        for name in options:
            assert getattr(new, name) == getattr(old, name)
            assert (name in finding.fix) == (name in given)


@needs_forking_check
def test_sample_that_the_loader_replaces_is_no_finding():
    dataset = reading(lambda self, index: 10 // (19 - index))
    assert lazyres.check(loader(dataset, kind=lazyres.DataLoader, max_failures=1)).ok
    report = lazyres.check(loader(dataset, kind=lazyres.DataLoader, concurrency="auto"))
    assert found(report) == [("worker-error", "dataset")]
