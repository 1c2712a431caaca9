"""Accelerate rebuilds a loader as a stock one. It gets a copy of the user's loader instead.

So the seed, the options and `stats()` hold after `prepare` and `skip_first_batches`.

A seeded loader's order and position under Accelerate, which the Hugging Face Trainer uses.

A seeded loader's epoch under Lightning's `Trainer`.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils import data

from lazyres._loader.epoch_order import Sharing
from lazyres._loader.proxy import concurrent_for
from lazyres._loader.samplers import dealer_of
from lazyres._loader.seeded import SeededMethods
from lazyres._os.private import torch as private
from lazyres._os.private import trainers as accelerate
from lazyres._os.private.trainers import FitLoop


def follow(loop: FitLoop, loader: SeededMethods, start: Callable[[], Any]) -> Iterator[Any]:
    """The batches of Lightning's epoch, which is settled only when it asks for the first."""
    if hasattr(loader._lazyres_epochs.batching.sampler, "__len__"):
        loop.suspend_counting()
    return _follow(loop, loader, start)


def _follow(loop: FitLoop, loader: SeededMethods, start: Callable[[], Any]) -> Iterator[Any]:
    loop.resume_counting()
    state = loop.unloaded_state(loader)
    if state is not None:
        loader.load_state_dict(state)
    loop.count_epoch_as_started()
    # Lightning counts batches and never asks for the end, so its checkpoint after epoch 3 holds a
    # position in epoch 3. And a loader that it reloads for each epoch would always be at 0.
    if loop.epoch > loader.epoch:
        loader.set_epoch(loop.epoch)
    is_resumed = loader._lazyres_epochs.progress.next.taken > 0
    batches = _batches(loop, loader, start)
    first = list(itertools.islice(batches, 1))
    if not first and is_resumed and loop.is_at_first_batch:
        # The loader is an epoch ahead of Lightning, as after a look at a batch before `fit`. So the
        # catching up above has not left the epoch that ended with the checkpoint.
        batches = _batches(loop, loader, start)
        first = list(itertools.islice(batches, 1))
    if first:
        yield first.pop()
    loop.count_epoch_as_started()  # a loop that reads ahead took that batch before its epoch began
    yield from batches


def _batches(loop: FitLoop, loader: SeededMethods, start: Callable[[], Any]) -> Iterator[Any]:
    epochs = loader._lazyres_epochs
    epochs.is_read_ahead = loop.reads_ahead
    try:
        batches = start()
    finally:
        epochs.is_read_ahead = False
    reading = epochs.reading
    if not loop.reads_ahead:
        reading.use_up_start()
    if epochs.progress.saved.start + epochs.progress.saved.taken:
        left = epochs.order.batches_left()
        if left is not None:
            loop.set_batches_done(loader, len(loader) - left)
    yield from batches
    reading.use_up_start()


def carry_seed(loader: SeededMethods, layers: accelerate.Layers, wrapper: Any) -> None:
    """Make a copy of the user's loader divide and skip the seed's batches as Accelerate asks."""
    epochs = loader._lazyres_epochs = copy.copy(loader._lazyres_epochs)
    batching = epochs.batching = copy.copy(epochs.batching)
    batching.skipped_batches = layers.skipped_batches
    shard = layers.shard
    if shard is not None:
        # With `batch_size=None` and a BatchSampler as the sampler, each index is a whole batch.
        select = functools.partial(accelerate.select, shard, loader.batch_sampler is None)
        batching.sharing = Sharing(select, 1 if shard.split_batches else shard.num_processes)
    if wrapper is None:
        return
    batching.is_common = accelerate.is_prepared(wrapper)
    epochs.is_read_ahead = True
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    # This makes `save_state` and `load_state` include the position.
    wrapper.use_stateful_dataloader = not (is_stream or accelerate.is_dispatcher(wrapper))
    kind: type = type(wrapper)
    accelerate.change_class(wrapper, _with_position(kind))


class _Position:
    """Mixed into Accelerate's wrapper, which would count epochs itself, from 0 after a resume."""

    base_dataloader: SeededMethods

    @property
    def iteration(self) -> int:
        return self.base_dataloader.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.iteration:
            self.base_dataloader.set_epoch(epoch)
        if accelerate.is_prepared(self):
            super().set_epoch(epoch)  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        reading = None
        for batch in super().__iter__():  # type: ignore[misc]
            if reading is None:
                reading = self.base_dataloader._lazyres_epochs.reading
            yield batch
            reading.use_up_start()
        self.base_dataloader._lazyres_epochs.reading.use_up_start()

    def state_dict(self) -> dict[str, Any]:
        if accelerate.is_dispatcher(self):
            raise ValueError(
                "With dispatch_batches=True, or over a stream, the loader has no position that it "
                "could go on from. Use a map-style dataset, and dispatch_batches=False."
            )
        return self.base_dataloader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.base_dataloader.load_state_dict(state)

    def _update_state_dict(self) -> None:
        """Accelerate would ask for a state at every batch."""


@functools.cache
def _with_position(kind: type) -> type:
    return type(kind.__name__, (_Position, kind), {})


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
