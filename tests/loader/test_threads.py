import logging
import multiprocessing
import random
import threading
import time

import lmdb
import pytest
import torch

import lazyres
from tests.support import as_list, available, epoch, eventually, loader, shown
from tests.support.errors import Failing, Rich, Stopping
from tests.support.fields import Handle
from tests.support.samples import Function, Noisy, after_a_wait, library_threads
from tests.support.streams import Numbers

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def threaded(dataset, workers=3, **options):
    options = {"batch_size": 2, "collate_fn": as_list, **options}
    return lazyres.DataLoader(dataset, num_workers=workers, worker_type="thread", **options)


@pytest.mark.parametrize("persistent", [False, True])
def test_indices_and_order_are_the_stock_loaders(persistent):
    def two_epochs(make):
        torch.manual_seed(0)
        dataset = Function(after_a_wait, 23)
        batches = make(dataset, batch_size=2, shuffle=True, persistent_workers=persistent)
        return next(iter(batches)), list(batches), list(batches)

    assert two_epochs(threaded) == two_epochs(loader)


def test_each_thread_has_field_values_of_its_own_which_end_with_it():
    class Handles(Function):
        handle = lazyres.LazyResource(lambda self: Handle())

        def __getitem__(self, index):
            return self.handle, lazyres.stats(self)["handle"].worker_id

    dataset = Handles(None)
    parents = dataset.handle
    seen = dict(epoch(threaded(dataset)))
    assert sorted(seen.values()) == [0, 1, 2]
    assert [handle.closed for handle in seen] == [1, 1, 1]
    assert (dataset.handle, parents.closed) == (parents, 0)


def test_prefetch_is_bounded_and_threads_end_when_the_iterator_is_dropped():
    loaded, before = [], set(library_threads())
    batches = iter(threaded(Function(loaded.append, 1000), prefetch_factor=2))
    next(batches)
    eventually(lambda: len(loaded) == 14)
    time.sleep(0.1)  # time for the threads to go past the bound, if they would
    assert len(loaded) == 14
    del batches
    eventually(lambda: set(library_threads()) <= before)


def test_timeout_is_honoured():
    release = threading.Event()
    with pytest.raises(RuntimeError, match=r"timed out after 0\.1 seconds"):
        epoch(threaded(Function(lambda index: release.wait(60)), timeout=0.1))
    release.set()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no in_order")
def test_out_of_order_delivery_does_not_wait_for_a_slow_batch():
    release = threading.Event()

    def load(index):
        if index == 0:
            release.wait(60)
        return index

    dataset = Function(load, 2)
    batches = iter(threaded(dataset, batch_size=1, in_order=False))
    assert next(batches) == [1]
    release.set()
    assert list(batches) == [[0]]


def test_errors_are_faithful():
    with pytest.raises(Rich) as arrived:
        epoch(threaded(Failing(), sampler=[2]))
    assert type(arrived.value) is Rich
    assert "sample 2 of Failing" in shown(arrived.value)
    with pytest.raises(RuntimeError, match="StopIteration"):
        epoch(threaded(Stopping(), sampler=[0]))


def test_stream_is_read_once_by_one_thread():
    batches = threaded(Numbers(7), persistent_workers=True, collate_fn=sum)
    assert list(batches) == list(batches) == [1, 5, 9, 6]


def test_concurrent_threads_leave_the_training_loops_generators_alone():
    before = random.getstate()
    epoch(threaded(lazyres.Concurrent(Function(after_a_wait))))
    assert random.getstate() == before
    assert [index for index, _ in epoch(threaded(lazyres.Concurrent(Noisy())))] == list(range(24))


def test_worker_init_fn_runs_and_its_seeding_is_undone_aloud():
    called, before = [], random.getstate()
    epoch(threaded([1, 2], worker_init_fn=called.append))
    assert sorted(called) == [0, 1, 2]
    with pytest.warns(UserWarning, match="That was undone"):
        epoch(threaded([1, 2], worker_init_fn=random.seed))
    assert random.getstate() == before
    with pytest.raises(AttributeError) as arrived:
        epoch(threaded([1], worker_init_fn=lambda _: torch.utils.data.get_worker_info().id))
    assert "get_worker_info() is None" in shown(arrived.value)


def test_arguments_that_make_no_sense_are_refused():
    with pytest.raises(ValueError, match="multiprocessing_context"):
        threaded([1], multiprocessing_context="spawn")
    with pytest.raises(ValueError, match="worker_type must be"):
        lazyres.DataLoader([1], worker_type="threads")


def test_daemonic_process_loads_without_workers_and_is_told_once():
    def task():
        handler = logging.Handler()
        handler.emit = lambda record: said.append(record.getMessage())
        logging.getLogger("lazyres").addHandler(handler)
        batches = lazyres.DataLoader(range(6), 2, num_workers=2, collate_fn=as_list)
        sender.send((epoch(batches) + epoch(batches), said))

    context, said = multiprocessing.get_context(available("fork")), []
    receiver, sender = context.Pipe()
    process = context.Process(target=task, daemon=True)
    process.start()
    samples, (message,) = receiver.recv()
    process.join()
    assert samples == [*range(6)] * 2
    assert "daemonic" in message


def test_threads_share_an_lmdb_environment_since_it_opens_only_once(tmp_path):
    class Records(Function):
        env = lazyres.LazyResource(lambda self: lmdb.open(str(tmp_path)))

        def __getitem__(self, index):
            return self.env.stat()["entries"]

    dataset = Records(None)
    assert epoch(threaded(dataset)) == epoch(threaded(dataset)) == [dataset[0]] * 24
    assert lazyres.stats(dataset)["env"].builds == 1
