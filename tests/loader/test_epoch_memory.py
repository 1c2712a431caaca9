"""An epoch that ends with `break` leaves nothing behind, even with the cyclic collector off."""

import gc
import itertools
import weakref

import pytest
import torch

import lazyres
from tests.support import THREADS, eventually, loader
from tests.support.samples import Function, after_a_wait

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("ignore:Thread workers")]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("concurrency", [None, "auto"])
@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"workers": 1}, {"workers": 1, "persistent_workers": True}, THREADS],
)
@pytest.mark.parametrize("own_batches", [False, True])
def test_only_the_latest_order_is_kept(own_batches, options, concurrency, seed, monkeypatch):
    orders = []
    randperm = torch.randperm

    def watched_randperm(*args, **kwargs):
        order = randperm(*args, **kwargs)
        orders.append(weakref.ref(order.untyped_storage()))
        return order

    class Batches:
        def __iter__(self):
            for batch in torch.randperm(20_000).split(4):
                yield batch.tolist()

    monkeypatch.setattr(torch, "randperm", watched_randperm)
    options = {**options, "concurrency": concurrency, "seed": seed}
    options |= {"batch_sampler": Batches(), "batch_size": 1} if own_batches else {"shuffle": True}
    batches = loader(Function(after_a_wait, 20_000), kind=lazyres.DataLoader, **options)
    gc.disable()
    try:
        for _ in range(3):
            assert len(list(itertools.islice(batches, 2))) == 2
        assert len(orders) == 3
        eventually(lambda: orders[0]() is None and orders[1]() is None, seconds=2)
    finally:
        gc.enable()
