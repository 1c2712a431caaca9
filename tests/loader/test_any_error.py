"""`lazyres.DataLoader` brings any error of any dataset to the training loop."""

import asyncio
import dataclasses
import multiprocessing
import os
import signal

import pytest
from torch.utils.data import IterableDataset

import lazyres
from tests.support import PICKLING, QUICKEST, epoch, loader, posix_only, shown, stop
from tests.support.errors import ERRORS

pytestmark = pytest.mark.versions

#: As an extension makes them: pickle does not find the class under its module's name.
Native = type("Native", (Exception,), {"__module__": "no_such_extension"})


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("final")


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no text")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    row: int


def only_in_the_worker():
    class Unknown(ValueError):
        def __str__(self):
            return "its own text"

    Unknown.__module__ = f"only_in_{os.getpid()}"
    return Unknown(1, 2)


ODD_ERRORS = [
    (lambda: Native("cut header"), Native, {"args": ("cut header",)}),
    (lambda: Final("a"), Final, {"args": ("a",)}),
    (lambda: Unprintable("b"), Unprintable, {"args": ("b",)}),
    (lambda: Frozen(7), Frozen, {"row": 7}),
    (only_in_the_worker, ValueError, {"args": ("its own text",)}),
    (lambda: SystemExit(3), SystemExit, {"code": 3}),
    (lambda: KeyboardInterrupt("c"), KeyboardInterrupt, {"args": ("c",)}),
    (asyncio.CancelledError, asyncio.CancelledError, {}),
    (GeneratorExit, GeneratorExit, {}),
    (StopIteration, RuntimeError, {}),
]


class Raising:
    def __getitem__(self, index):
        if index < 0:
            return "fine"
        raise [*ERRORS, *ODD_ERRORS][index][0]()


def ours(dataset, method=QUICKEST, **options):
    return loader(dataset, method, workers=1, batch_size=1, kind=lazyres.DataLoader, **options)


def test_errors_of_a_plain_dataset_arrive_whole_and_the_epoch_goes_on(start_method):
    cases = [*ERRORS, *ODD_ERRORS]
    batches = iter(ours(Raising(), start_method, sampler=[*range(len(cases)), -1]))
    for _, kind, attributes in cases:
        with pytest.raises(kind) as arrived:
            next(batches)
        assert type(arrived.value) is kind
        assert {name: getattr(arrived.value, name) for name in attributes} == attributes
        assert "raise [*ERRORS, *ODD_ERRORS]" in shown(arrived.value)
    assert list(batches) == [["fine"]]


def test_a_local_class_of_error_arrives_as_itself(quick_start_method):
    class Local(Exception):
        pass

    def collate(samples):
        raise Local(samples)

    with pytest.raises(Local, match=r"\[5\]"):
        epoch(ours([5], quick_start_method, collate_fn=collate))


def exit_in_init(number):
    raise SystemExit("no config")


def test_error_of_worker_init_fn_is_that_of_every_batch(quick_start_method):
    batches = iter(ours([0, 1], quick_start_method, worker_init_fn=exit_in_init))
    for _ in range(2):
        with pytest.raises(SystemExit, match="no config"):
            next(batches)
    stop(batches)


class FailsInSecondEpoch(IterableDataset):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        if self.epochs == 2:
            raise Native("second epoch")
        return iter([self.epochs])


def test_error_of_iter_in_a_later_epoch_spares_the_persistent_workers(quick_start_method):
    batches = ours(FailsInSecondEpoch(), quick_start_method, persistent_workers=True)
    assert list(batches) == [[1]]
    second = iter(batches)
    with pytest.raises(Native, match="second epoch"):
        next(second)
    assert list(second) == []
    assert list(batches) == [[3]]


def test_stop_iteration_from_a_streams_collate_fn_is_an_error():
    with pytest.raises(RuntimeError, match="StopIteration"):
        epoch(ours(FailsInSecondEpoch(), collate_fn=lambda samples: next(iter(()))))


def test_stop_iteration_from_a_sample_is_an_error_without_workers_too():
    last = len(ERRORS) + len(ODD_ERRORS) - 1
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(lazyres.DataLoader(Raising(), sampler=[-1, last, -1]))


class FailsToLoad(list):
    def __setstate__(self, state):
        if state == "exit":
            os._exit(9)
        raise Native("cannot load")

    def __getstate__(self):
        return self[0]


def test_error_while_a_worker_unpickles_the_dataset_reaches_the_loop():
    with pytest.raises(Native, match="cannot load"):
        epoch(ours(FailsToLoad(["raise"]), PICKLING))


def test_worker_that_dies_while_it_unpickles_is_an_error():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        epoch(ours(FailsToLoad(["exit"]), PICKLING))


class Killed:
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGKILL)


@posix_only("SIGKILL")
def test_killed_worker_is_an_error_without_waiting_for_the_timeout(quick_start_method):
    with pytest.raises(RuntimeError, match=r"killed by signal|exited unexpectedly"):
        epoch(ours(Killed(), quick_start_method, sampler=[0], timeout=1000))


class FailsInWorkers(list):
    def __getstate__(self):
        return "state"

    def __setstate__(self, state):
        if multiprocessing.current_process().name.startswith("ForkServerProcess"):
            raise ValueError("cannot load")


@posix_only("a forkserver")
@pytest.mark.programs
def test_check_reports_an_error_of_unpickling_and_does_not_wait_for_a_batch():
    report = lazyres.check(ours(FailsInWorkers([0, 1]), "forkserver"), timeout=30)
    assert "ValueError: cannot load" in str(report)
