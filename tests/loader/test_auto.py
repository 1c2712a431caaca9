import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import lazyres
from tests.support import epoch, in_forked_child, loader
from tests.support.samples import Function, after_a_wait, wait
from tests.support.servers import owner_of

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def auto(load, size, max_bytes="512MB", **options):
    dataset = lazyres.Concurrent(Function(load, size), "auto", max_bytes=max_bytes)
    return loader(dataset, **{"kind": lazyres.DataLoader, "workers": 0, **options})


@pytest.mark.parametrize("kind", [DataLoader, lazyres.DataLoader])
def test_a_slow_request_stalls_no_other_and_the_order_is_the_samplers(kind):
    others_done = threading.Event()
    done = set()

    def load(index):
        with lazyres.waiting():
            assert index != 1 or others_done.wait(60)
        done.add(index)
        if len(done) == 599:
            others_done.set()
        return index

    batch_size = 600 if kind is DataLoader else 1
    assert epoch(auto(load, 600, kind=kind, batch_size=batch_size)) == list(range(600))


def test_user_code_never_overlaps():
    running = []

    def load(index):
        for _ in range(index % 4):
            running.append(index)
            time.sleep(0.0001)
            assert running == [index]
            running.pop()
            wait()
        return index

    assert epoch(auto(load, 500, batch_size=7)) == list(range(500))


def test_a_finished_batch_is_handed_over_before_more_is_read():
    started = []
    batches = iter(auto(started.append, 1000))
    next(batches)
    next(batches)
    assert started == list(range(8))


def test_the_earliest_failure_is_raised_at_its_own_batch():
    later_has_failed = threading.Event()

    def load(index):
        with lazyres.waiting():
            if index == 5:
                assert later_has_failed.wait(30)
        if index == 6:
            later_has_failed.set()
        if index in (5, 6):
            raise ValueError(index)
        return index

    batches = iter(auto(load, 12))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"^5"):
        next(batches)
    assert list(batches) == [[8, 9, 10, 11]]


def peak_in_flight():
    flying, peaks = set(), []

    def load(index):
        flying.add(index)
        peaks.append(len(flying))
        with lazyres.waiting():
            time.sleep(0.3)
        flying.remove(index)

    epoch(auto(load, 400))
    return max(peaks)


def test_the_window_grows_with_latency_up_to_256_and_within_the_descriptor_limit():
    def limited():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        return peak_in_flight()

    assert 100 < peak_in_flight() <= 256
    assert in_forked_child(limited) == 100


@pytest.mark.parametrize("large", ["fetched", "decoded"])
def test_max_bytes_bounds_what_is_read_ahead(large, tmp_path):
    (tmp_path / "object").write_bytes(bytes(10**6))
    owner = owner_of(lazyres.object_store(tmp_path))
    store = owner.value
    started = []

    def load(index):
        started.append(index)
        with lazyres.waiting():
            time.sleep(0.3 if index == 20 else 0.001)
            if large == "fetched":
                store.read("object")
        if large == "fetched":
            ended.append(index)
            return None
        return {"image": torch.empty(10**6, dtype=torch.uint8)}

    ended, ahead = [], []
    for number, _ in enumerate(auto(load, 200, "10.5MB", batch_size=2), 1):
        ahead.append(len(started) - (len(ended) if large == "fetched" else 2 * number))
    assert 4 <= max(ahead) <= 14


def test_a_sample_larger_than_max_bytes_is_loaded_all_the_same():
    assert epoch(auto(lambda i: after_a_wait(bytes([i]) * 1000), 9, 10)) == [
        bytes([i]) * 1000 for i in range(9)
    ]


def test_bad_arguments_name_what_is_accepted():
    with pytest.raises(ValueError, match='"auto" or a whole number'):
        lazyres.Concurrent([], "fast")
    with pytest.raises(ValueError, match="max_bytes='lots' is not a size"):
        lazyres.Concurrent([], "auto", max_bytes="lots")
