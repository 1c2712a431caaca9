"""Accelerate rebuilds a loader as a stock one. It gets a copy of the user's loader instead.

So the seed, the options and `stats()` hold after `prepare` and `skip_first_batches`.
"""

import copy
from typing import Any

from torch.utils import data

from lazyres.loading.proxy import concurrent_for
from lazyres.loading.seeded.accelerate import carry_seed
from lazyres.loading.seeded.ranks import dealer_of
from lazyres.system.private import accelerate
from lazyres.system.private import torch as private


def in_place_of_stock(rebuilding: accelerate.Rebuilding) -> Any:
    original, stock = rebuilding.original, rebuilding.stock
    indices = private.index_sampler(stock)
    layers = accelerate.layers_of(indices)
    dealer = dealer_of(private.index_sampler(original))
    if layers.shard is not None and getattr(dealer, "num_replicas", 1) > 1:
        # The user's sampler has divided the data. Dividing it again would lose most of it.
        layers.shard.num_processes = 1
        layers.shard.process_index = 0

    is_seeded = original._lazyres_epochs is not None
    is_stream = isinstance(original.dataset, data.IterableDataset)
    if hasattr(stock, "state_dict") and (is_stream or not is_seeded):
        return _with_options(stock, concurrent_for(original))

    loader = copy.copy(original)
    private.forget_iterator(loader)
    # Through `vars`, since the stock class forbids assigning these.
    vars(loader).update(_lazyres_original=original, dataset=stock.dataset)
    if original.batch_sampler is not None:
        vars(loader).update(batch_sampler=stock.batch_sampler, batch_size=stock.batch_size)
    elif layers != accelerate.Layers():
        vars(loader).update(sampler=indices)
    if is_seeded:
        carry_seed(loader, layers, rebuilding.wrapper)
    return loader


def _with_options(stateful: Any, concurrent: Any) -> Any:
    """The user has asked for torchdata's loader, and only that can resume without a seed."""
    if concurrent is not None:
        vars(stateful).update(dataset=concurrent)
        stateful.load_state_dict({})  # drops the iterator that it has made already
    return stateful
