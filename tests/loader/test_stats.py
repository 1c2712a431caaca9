import functools
import os
import re
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import IterableDataset, Subset

import lazyres
from lazyres._loader import stats as stats_module
from lazyres._os import limits
from testbed.thin_link import thin_link
from tests.support import THREADS, epoch, in_forked_child, linux_only, loader, posix_only
from tests.support.buckets import content, fill
from tests.support.samples import Function

pytestmark = pytest.mark.versions

ours = functools.partial(loader, kind=lazyres.DataLoader)


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Objects(lazyres.LazyDataset):
    store = lazyres.object_store(
        "s3://bucket/data",
        endpoint_url=lambda self: self.url,
        cache=lambda self: self.cache,
        hedge=lambda self: self.hedge,
    )

    def __init__(self, url, keys, cache=None, hedge=False, decoding=0):
        self.url, self.keys, self.decoding = url, keys, decoding
        self.cache, self.hedge = cache, hedge

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        data = self.store[self.keys[index]]
        compute(self.decoding)
        return data


class Stream(IterableDataset):
    def __init__(self, objects):
        self.objects = objects

    def __iter__(self):
        return map(self.objects.__getitem__, lazyres.shard(range(len(self.objects))))


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda objects: objects, {"workers": 0}),
        (lazyres.Concurrent, {"workers": 0, "seed": 0}),
        (lazyres.Concurrent, {}),
        (lambda objects: lazyres.Concurrent(objects, "auto"), {"persistent_workers": True}),
        (lambda objects: objects, {"persistent_workers": True, "seed": 0}),
        (lazyres.Concurrent, {**THREADS, "persistent_workers": True}),
        (Stream, {}),
    ],
)
def test_each_epochs_figures_are_the_servers_own(wrap, options, serve_s3, tmp_path):
    keys, server = fill(tmp_path, 22), serve_s3(tmp_path)
    objects = Objects(server.url, keys)
    batches = ours(wrap(objects), **options)
    assert (batches.stats().samples, batches.stats().requests) == (0, 0)
    for faults in (["503", "", "truncate"], [""]):
        server.fail_next(*faults)
        before = server.stats()
        assert sorted(epoch(batches)) == sorted(map(content, keys))
        counted = server.stats() - before
        objects[0]  # the training loop's own read is not the loader's
        stats = batches.stats()
        assert stats.requests == counted["requests"]
        assert stats.bytes == 22 * 3000 == pytest.approx(counted["bytes"], abs=99)  # a 503's text
        assert (stats.samples, stats.retries) == (22, len(faults) - 1)
        assert (stats.hedges, stats.cache_hits, stats.failures) == (0, 0, [])


def test_cache_hits_take_the_place_of_requests(serve_s3, tmp_path):
    keys, server = fill(tmp_path, 22), serve_s3(tmp_path)
    batches = ours(lazyres.Concurrent(Objects(server.url, keys, cache="10MB"), "auto"))
    for hits in (0, 22):
        before = server.stats()
        epoch(batches)
        stats, counted = batches.stats(), server.stats() - before
        assert (stats.cache_hits, stats.requests) == (hits, counted["requests"])
        assert stats.bytes == counted["bytes"] == (22 - hits) * 3000


def test_hedges_are_counted_among_the_requests(serve_s3, tmp_path):
    keys, server = fill(tmp_path, 200), serve_s3(tmp_path, delay_ms=30, faults={"slow": 0.03})
    batches = ours(lazyres.Concurrent(Objects(server.url, keys, hedge=True), 16), workers=0)
    epoch(batches)
    stats = batches.stats()
    assert 200 <= server.stats()["requests"] <= stats.requests == 200 + stats.hedges


def test_figures_grow_within_an_epoch_and_waiting_leaves_out_the_loops_own_time():
    batches = ours(Function(lambda index: time.sleep(0.01), 8), workers=0, batch_size=None)
    for number, _ in enumerate(batches, 1):
        assert batches.stats().samples == number
        time.sleep(0.01)
    stats = batches.stats()
    assert 0.08 <= stats.waited <= stats.seconds - 0.08
    times = r"Loading took .*% starting, .*% waiting, .*% computing, 0% handing over\."
    lines = ["8 samples in .*", "0 requests .*", times, re.escape(stats.advice)]
    assert re.fullmatch("\n".join(lines), str(stats))


def advised(batches, step=lambda: None):
    """What the advice names, after an epoch."""
    for _ in batches:
        step()
    advice = batches.stats().advice
    return re.findall(
        "num_workers|concurrency|Concurrent|cache|persistent_workers|keeps up", advice
    )


@pytest.mark.parametrize("workers", [0, 1])
@posix_only("a measure of the load")
def test_decoding_calls_for_workers(workers):
    decoded = Function(lambda index: compute(0.001), 384)
    assert advised(ours(decoded, workers=workers, batch_size=48)) == ["num_workers"]


def test_decoding_calls_for_workers_although_samples_are_remote(serve_s3, tmp_path):
    keys, server = fill(tmp_path, 128), serve_s3(tmp_path, delay_ms=2)
    dataset = lazyres.Concurrent(Objects(server.url, keys, decoding=0.01), 8)
    batches = ours(dataset, workers=1, persistent_workers=True)
    assert advised(after_one_batch(batches)) == ["num_workers"]


@pytest.mark.parametrize(("concurrency", "advice"), [(None, "concurrency"), (2, "concurrency")])
def test_latency_calls_for_overlap(concurrency, advice, serve_s3, tmp_path):
    keys, server = fill(tmp_path, 16 * (concurrency or 1)), serve_s3(tmp_path, delay_ms=50)
    dataset = Objects(server.url, keys)
    dataset = lazyres.Concurrent(dataset, concurrency) if concurrency else dataset
    assert advised(after_one_batch(ours(dataset, workers=1, persistent_workers=True))) == [advice]


def after_one_batch(batches):
    """With its workers started, which on a busy machine may take longer than the epoch."""
    next(iter(batches))
    return batches


@pytest.mark.parametrize(("count", "size", "rate"), [(24, 100_000, 3e6), (6, 1_200_000, 10e6)])
def test_bandwidth_calls_for_a_cache(count, size, rate, serve_s3, tmp_path):
    keys, server = fill(tmp_path, count, size), serve_s3(tmp_path)
    with thin_link(server.url, rate) as url:
        dataset = lazyres.Concurrent(Objects(url, keys), 2)
        batches = ours(dataset, workers=1, batch_size=1, persistent_workers=True)
        assert advised(after_one_batch(batches)) == ["cache"]


def test_cpu_time_inside_remote_reads_calls_for_a_cache(serve_s3, tmp_path):
    keys, server = fill(tmp_path, 8), serve_s3(tmp_path)
    objects = Objects(server.url, keys, decoding=0.04)  # as TLS would, inside the wait
    objects[0]  # builds the client

    def load(index):
        with lazyres.waiting():
            return objects[index]

    assert advised(ours(Function(load, 8), workers=0, batch_size=8, concurrency=2)) == ["cache"]


def test_a_slow_start_calls_for_persistent_workers():
    batches = ours(Function(int), workers=1, worker_init_fn=lambda _: time.sleep(1))
    assert advised(batches) == ["persistent_workers"]


def test_a_slow_training_step_calls_for_nothing():
    batches = ours(Function(int, 8), workers=0)
    step = lambda: time.sleep(0.02 + 20 * batches.stats().waited)  # noqa: E731
    assert advised(batches, step) == ["keeps up"]


@posix_only("a count of context switches")
def test_waits_that_are_not_marked_call_for_workers(monkeypatch):
    monkeypatch.setattr(stats_module, "usable_cores", lambda: 2)
    dataset = lazyres.Concurrent(Function(lambda index: time.sleep(0.01)))
    with pytest.warns(UserWarning, match="waiting"):
        assert advised(ours(dataset, workers=0)) == ["num_workers"]


def sleep_and_compute(index):
    time.sleep(0.04)
    compute(0.003)  # so little that even on a crowded machine some of the time is waiting
    return index


def start_slowly(worker):
    time.sleep(0.2)


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"seed": 0}, THREADS, {"method": "spawn"}, {"method": "forkserver"}],
)
def test_the_workers_time_is_divided_and_their_idle_time_left_out(options):
    options = {"workers": 1, "batch_size": 1, **options}
    if options["workers"]:
        options |= {"worker_init_fn": start_slowly, "persistent_workers": True}
    batches = ours(Function(sleep_and_compute, 6), **options)
    epoch(batches)
    assert batches.stats().starting >= 0.2 * options["workers"]

    idle = 0
    for number, _ in enumerate(batches):
        if number == 0:
            started = time.perf_counter()
            time.sleep(0.5)  # the worker fills its queue, and then has nothing to do
            idle = time.perf_counter() - started
    stats = batches.stats()
    assert stats.starting == 0 or not options["workers"]
    assert stats.computing >= 0.009
    assert stats.waiting >= 0.03
    worked = stats.starting + stats.waiting + stats.computing + stats.handing_over
    assert 0.25 <= worked <= stats.seconds - idle / 2


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.02)
        return int, ()


def test_pickling_counts_as_handing_over():
    batches = ours(Function(lambda index: SlowToPickle(), 8), workers=1, persistent_workers=True)
    epoch(batches)
    epoch(batches)
    assert batches.stats().handing_over >= 0.16
    assert batches.stats().advice.startswith("Handing over is the limit")


def test_a_slow_sampler_is_not_blamed_on_the_workers():
    class Slow:
        def __iter__(self):
            for index in range(8):
                time.sleep(0.04)
                yield index

    batches = ours(Function(int), workers=1, sampler=Slow(), batch_size=1, persistent_workers=True)
    epoch(after_one_batch(batches))
    assert "sampling" in batches.stats().advice


@linux_only("the time that threads queue for a core")
def test_a_core_that_others_use_too_is_not_taken_for_a_slow_network(serve_s3, tmp_path):
    keys, server = fill(tmp_path, 64), serve_s3(tmp_path, delay_ms=10)
    dataset = Objects(server.url, keys, decoding=0.004)

    def on_a_shared_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 20: pass"]
        others = [subprocess.Popen(spin) for _ in range(2)]
        try:
            batches = ours(dataset, workers=1, concurrency="auto", persistent_workers=True)
            epoch(batches)
            epoch(batches)
            return batches.stats()
        finally:
            for other in others:
                other.kill()
                other.wait()

    stats = in_forked_child(on_a_shared_core)
    assert stats.computing > 2 * stats.waiting
    # The core is shared among threads, so a worker with many may get most of it, or little.
    assert re.match(r"The CPU is the limit, and (a worker gets only|every core is)", stats.advice)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/", {"cpu.max": "100000 100000"}),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "80000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
@posix_only("a measure of the load")
def test_no_more_workers_are_advised_than_a_quota_has_cores(line, files, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in {"own": line, **files}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    for load in (lambda index: compute(0.01), lambda index: time.sleep(0.01)):
        batches = ours(Function(load, 16), workers=1, concurrency=1, persistent_workers=True)
        epoch(after_one_batch(batches))
        assert "raise `num_workers`" not in batches.stats().advice


@pytest.mark.parametrize("is_cold", [False, True])
def test_a_cache_that_is_set_is_not_advised(is_cold, serve_s3, tmp_path):
    keys, server = fill(tmp_path, 24), serve_s3(tmp_path, delay_ms=200)
    objects = Objects(server.url, keys, cache="10MB")
    objects.store.size(keys[0])  # builds the client
    if not is_cold:
        objects[0]
    batches = ours(objects, workers=0, batch_size=24, concurrency="auto")
    epoch(batches)
    assert "give the fields" not in batches.stats().advice


@pytest.mark.parametrize("keys_at_once", [1, 4])
def test_read_many_is_advised_only_until_it_overlaps_reads(keys_at_once, serve_s3, tmp_path):
    keys, server = fill(tmp_path, keys_at_once), serve_s3(tmp_path, delay_ms=300)
    objects = Objects(server.url, keys)
    objects[0]  # builds the client

    class Groups(IterableDataset):
        def __iter__(self):
            yield from objects.store.read_many(keys)

    batches = ours(Groups(), workers=0, batch_size=4)
    epoch(batches)
    assert ("read_many" in batches.stats().advice) == (keys_at_once == 1)


def wait_twice(index):
    for _ in range(2):
        with lazyres.waiting():
            time.sleep(0.3)


def test_a_samples_own_waits_are_not_taken_for_starting():
    # The second batch is read ahead, so the first takes all of the time.
    batches = ours(Function(wait_twice, 8), workers=1, batch_size=4, concurrency=8, **THREADS)
    assert "persistent_workers" not in advised(batches)
    assert batches.stats().waiting >= 0.4


@pytest.mark.parametrize("concurrency", [None, 1, 2])
def test_a_thread_worker_is_charged_for_its_own_cpu_time_alone(concurrency, monkeypatch):
    monkeypatch.setattr(stats_module, "_crowding", lambda totals: 1)
    step_ended = threading.Event()

    def load(index):
        compute(0.05)
        with lazyres.waiting():
            assert step_ended.wait(60)

    options = {"workers": 1, "batch_size": 2, "concurrency": concurrency, **THREADS}
    batches = ours(Function(load, 2), **options)
    iterator = iter(batches)
    compute(0.3)
    step_ended.set()
    list(iterator)
    assert 0.06 <= batches.stats().computing <= 0.19


def test_thread_workers_that_queue_for_the_gil_are_not_told_to_overlap():
    def load(index):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            sum(range(1000))

    batches = ours(Function(load, 4), workers=4, batch_size=1, persistent_workers=True, **THREADS)
    epoch(batches)
    assert advised(batches) == ["num_workers"]


def test_concurrency_that_is_set_inside_a_subset_is_not_advised():
    def load(index):
        with lazyres.waiting():
            time.sleep(0.03)

    batches = ours(Subset(lazyres.Concurrent(Function(load)), range(16)), workers=0)
    assert "concurrency" not in advised(batches)


def test_the_profiler_still_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        epoch(ours(Function(int, 8), workers=0))
    assert sum("DataLoader" in event.name for event in profile.function_events) == 3
