"""A sample under `Concurrent` runs as it would alone, or the user is told."""

import contextlib
import gc
import io
import multiprocessing
import os
import sys
import threading
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import lazyres
from lazyres._loader import runner
from tests.support import (
    THREADS,
    epoch,
    eventually,
    in_forked_child,
    linux_only,
    loader,
    needs_fork,
    posix_only,
    run_script,
)
from tests.support.samples import Function, batch, library_threads, wait

pytestmark = pytest.mark.versions


@pytest.fixture(params=[8, "auto"])
def concurrency(request):
    return request.param


def ours(dataset, concurrency, **options):
    return loader(lazyres.Concurrent(dataset, concurrency), kind=lazyres.DataLoader, **options)


def warnings_of(dataset, **options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            epoch(loader(dataset, workers=0, **options))
    return [str(warning.message) for warning in seen]


class Forgiving(lazyres.LazyDataset):
    """Marks, where every process sees it, each sample that has begun (1) and ended (2, or -1)."""

    def __init__(self):
        self.marks = multiprocessing.RawArray("b", 2000)

    def __len__(self):
        return len(self.marks)

    def __getitem__(self, index):
        self.marks[index] = 1
        try:
            wait(), wait()
            self.marks[index] = 2
        except BaseException:
            self.marks[index] = -1
        return self.marks[index]


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {}, {"persistent_workers": True}, THREADS],
    ids=["inline", "processes", "persistent", "threads"],
)
def test_a_break_lets_the_samples_that_have_begun_end(options, concurrency):
    dataset, before = Forgiving(), set(library_threads())
    batches = ours(dataset, concurrency, **options)
    for _ in range(2):
        for _ in zip(range(3), batches, strict=False):
            pass
    del batches
    eventually(lambda: set(library_threads()) <= before)
    assert set(dataset.marks) == {0, 2}
    assert list(dataset.marks).count(2) > 12


def test_an_iterator_that_is_collected_on_another_thread_ends_its_samples_later():
    dataset = Forgiving()
    holder = [iter(ours(dataset, 8, workers=0))]
    next(holder[0])
    (thread := threading.Thread(target=holder.clear)).start()
    thread.join()
    assert set(dataset.marks) == {0, 1, 2}
    epoch(ours(Function(int), 8, workers=0))
    assert set(dataset.marks) == {0, 2}


def test_a_failure_throws_nothing_into_the_other_samples(concurrency):
    dataset = Forgiving()
    with pytest.raises(ZeroDivisionError):
        batch(lambda i: dataset[i] if i else wait() or 1 / 0, 8, concurrency)
    assert list(dataset.marks[1:8]) == [2] * 7


def test_a_break_does_not_sit_out_a_wait_that_never_ends(monkeypatch, concurrency):
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 0.1)
    release, stuck, before = threading.Event(), [], set(library_threads())

    def load(index):
        with lazyres.waiting():
            if index > 7:
                stuck.append(index), release.wait()

    for _ in zip(range(2), ours(Function(load), concurrency, workers=0), strict=False):
        pass
    gc.collect()
    eventually(lambda: stuck)
    release.set()
    eventually(lambda: set(library_threads()) <= before)


@pytest.mark.parametrize("options", [{"workers": 0}, THREADS], ids=["inline", "threads"])
def test_a_fork_in_mid_epoch_inherits_no_lock(options, concurrency):
    lock, locks = threading.Lock(), [threading.Lock() for _ in range(64)]

    def load(index):
        with locks[index], lazyres.waiting(), lock:
            time.sleep(0.002)
        return index

    samples = []
    for number, indices in enumerate(ours(Function(load, 64), concurrency, **options)):
        samples += indices
        if number == 1:
            assert not in_forked_child(lambda: any(each.locked() for each in [lock, *locks]))
    assert samples == list(range(64))


def test_a_script_that_leaves_thread_workers_busy_ends_cleanly(tmp_path):
    source = """
        import torch, lazyres
        class Busy:
            def __len__(self): return 1000
            def __getitem__(self, i):
                x = torch.rand(3, 512, 512)
                for _ in range(8): x = torch.nn.functional.avg_pool2d(x, 3, 1, 1)
                return i
        loader = lazyres.DataLoader(Busy(), 2, num_workers=1, worker_type="thread")
        kept = iter(loader)
        print(next(kept).tolist(), next(iter(loader)).tolist())
    """
    assert run_script(tmp_path, source) == "[0, 1] [0, 1]\n"


class Batched(Function):
    def __getitems__(self, indices):
        wait()
        return {"tenfold": [10 * index for index in indices]}


@pytest.mark.parametrize("kind", [DataLoader, lazyres.DataLoader])
def test_a_datasets_own_getitems_is_called_and_the_cost_is_named(kind, concurrency):
    def batches(dataset, batch_size=2):
        return list(loader(dataset, workers=0, kind=kind, batch_size=batch_size))

    for dataset in (Batched(int, 5), Subset(lazyres.Concurrent(Batched(int)), [3, 1, 2])):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert batches(lazyres.Concurrent(dataset, concurrency)) == batches(dataset)
            assert batches(lazyres.Concurrent(dataset, concurrency), None) == batches(dataset, None)
        assert "`__getitems__ = None`" in str(seen[0].message)


def test_getitems_set_to_none_overlaps_and_a_subclass_that_hides_it_is_warned():
    class Plain(Batched):
        __getitems__ = None

    class Negating(lazyres.Concurrent):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert warnings_of(lazyres.Concurrent(Plain(int))) == []
    assert lazyres.Concurrent(Plain(int)).__getitems__([1, 2]) == [1, 2]
    with pytest.warns(UserWarning, match="Batched.__getitems__ is not called"):
        assert Negating(Batched(int)).__getitems__([1, 2]) == [-1, -2]


@linux_only("/proc")
@needs_fork
def test_samples_start_no_native_threads_in_a_worker():
    def load(index):
        wait()
        torch.ones(400, 400) @ torch.ones(400, 400)
        torch.conv2d(torch.ones(1, 3, 256, 256), torch.ones(3, 3, 5, 5))
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    plain, wrapped = (
        max(epoch(loader(dataset, workers=1, batch_size=8)))
        for dataset in (Function(load, 8), lazyres.Concurrent(Function(load, 8)))
    )
    assert wrapped <= plain


def test_the_default_device_reaches_the_samples():
    def load(index):
        wait()
        return torch.ones(1).device.type

    with torch.device("meta"):
        assert set(batch(load)) == {"meta"}
    assert set(batch(load)) == {"cpu"}


def test_autocast_and_inference_mode_reach_the_samples():
    def load(index):
        wait()
        product = torch.ones(2, 2) @ torch.ones(2, 2)
        return product.dtype, product.is_inference()

    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert set(batch(load)) == {(torch.bfloat16, True)}
        threads = loader(Function(load), kind=lazyres.DataLoader, **THREADS)
        assert set(epoch(threads)) == {(torch.bfloat16, True)}
    assert set(batch(load)) == {(torch.float32, False)}


def test_captured_output_and_warnings_are_each_samples_own(concurrency):
    def load(index):
        with (
            warnings.catch_warnings(record=True) as seen,
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(out),
        ):
            warnings.simplefilter("always")
            wait(), print(index), wait(), warnings.warn(str(index), stacklevel=1)
        return out.getvalue(), [str(warning.message) for warning in seen]

    before, samples = (sys.stdout, sys.stderr, list(warnings.filters)), []
    for some in ours(Function(load), concurrency, workers=0):
        assert (sys.stdout, sys.stderr, warnings.filters) == before
        samples += some
    assert samples == [(f"{index}\n", [str(index)]) for index in range(24)]


def test_a_sample_that_was_read_ahead_does_not_bring_back_the_loops_old_output(concurrency):
    def load(index):
        with contextlib.redirect_stdout(io.StringIO()):
            wait(), wait()

    before, batches = sys.stdout, iter(ours(Function(load, 64), concurrency, workers=0))
    with contextlib.redirect_stdout(io.StringIO()):
        next(batches), next(batches)
    list(batches)
    assert sys.stdout is before


def test_under_gevent_a_samples_no_grad_stays_its_own(tmp_path):
    source = """
        from gevent import monkey; monkey.patch_all()
        import time, torch, lazyres
        class Frozen:
            def __len__(self): return 32
            @torch.no_grad()
            def __getitem__(self, i):
                with lazyres.waiting(): time.sleep(0.002)
                return torch.is_grad_enabled()
        for concurrency, workers in [(8, 0), ("auto", 0), ("auto", 2)]:
            dataset = lazyres.Concurrent(Frozen(), concurrency)
            loader = lazyres.DataLoader(dataset, 4, num_workers=workers)
            print({(bool(batch.any()), torch.is_grad_enabled()) for batch in loader})
    """
    assert run_script(tmp_path, source) == "{(False, True)}\n" * 3


@posix_only("a count of context switches")
def test_unmarked_waits_are_warned_of_once(concurrency):
    (message,) = warnings_of(lazyres.Concurrent(Function(lambda _: time.sleep(0.005)), concurrency))
    assert "with lazyres.waiting():" in message


def test_work_and_marked_waits_are_not_taken_for_unmarked_ones():
    assert warnings_of(lazyres.Concurrent(Function(lambda _: sum(range(200_000))))) == []
    assert warnings_of(lazyres.Concurrent(Function(lambda _: wait() or time.sleep(0.002)))) == []
