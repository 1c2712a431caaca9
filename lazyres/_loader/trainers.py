"""Keeping a loader's seed, options and position right under Lightning and Accelerate.

Lightning counts epochs and batches by itself, and its counts must agree with the loader's position.

Accelerate, which the Hugging Face Trainer uses, rebuilds a loader as a stock one in `prepare` and
`skip_first_batches`. It is given a copy of the user's loader instead.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils import data

from lazyres._loader.concurrent import Concurrent
from lazyres._loader.epoch_order import BatchSharding
from lazyres._loader.samplers import distributed_layer_of
from lazyres._loader.seeded import SeededMethods, detach_epochs, epochs_of
from lazyres._os.private.torch import forget_iterator, index_sampler
from lazyres._os.private.trainers import (
    AccelerateRebuild,
    FitLoop,
    SamplerWrappers,
    change_wrapper_class,
    is_dispatcher,
    is_prepared,
    select_batches,
    wrappers_around,
)

StartEpoch = Callable[[], Iterator[Any]]


# Lightning


def iterate_under_lightning(
    loop: FitLoop, loader: SeededMethods, start_epoch: StartEpoch
) -> Iterator[Any]:
    """Return the batches of Lightning's epoch, which is settled only when it asks for the first."""
    if hasattr(epochs_of(loader).batching.sampler, "__len__"):
        loop.suspend_counting()
    return _lightnings_epoch(loop, loader, start_epoch)


def _lightnings_epoch(
    loop: FitLoop, loader: SeededMethods, start_epoch: StartEpoch
) -> Iterator[Any]:
    loop.resume_counting()
    state = loop.take_unloaded_state(loader)
    if state is not None:
        loader.load_state_dict(state)
    loop.count_epoch_as_started()
    # Lightning counts batches and never asks for the end, so its checkpoint after epoch 3 holds a
    # position in epoch 3. And a loader that it reloads for each epoch would always be at 0.
    if loop.epoch > loader.epoch:
        loader.set_epoch(loop.epoch)

    is_resumed = epochs_of(loader).progress.next.taken > 0
    batches = _loaders_epoch(loop, loader, start_epoch)
    first = list(itertools.islice(batches, 1))
    if not first and is_resumed and loop.is_at_first_batch:
        # The loader's epochs are one ahead of Lightning's, as after a peek at a batch before `fit`.
        # So `set_epoch` above has not left the epoch that ended with the checkpoint.
        batches = _loaders_epoch(loop, loader, start_epoch)
        first = list(itertools.islice(batches, 1))
    if first:
        yield first.pop()
    loop.count_epoch_as_started()  # a loop that reads ahead took that batch before its epoch began
    yield from batches


def _loaders_epoch(loop: FitLoop, loader: SeededMethods, start_epoch: StartEpoch) -> Iterator[Any]:
    """Yield the rest of the loader's epoch, and tell Lightning how many batches were before it."""
    epochs = epochs_of(loader)
    epochs.is_read_ahead = loop.reads_ahead
    try:
        batches = start_epoch()
    finally:
        epochs.is_read_ahead = False
    iterator_progress = epochs.iterator_progress
    if not loop.reads_ahead:
        iterator_progress.advance_epoch()
    if epochs.progress.saved.is_mid_epoch:
        left = epochs.order.batches_left()
        if left is not None:
            loop.set_batches_done(loader, len(loader) - left)
    yield from batches
    iterator_progress.advance_epoch()


# Accelerate


def rebuild_for_accelerate(
    rebuild: AccelerateRebuild, new_concurrent: Callable[[], Concurrent[Any] | None]
) -> Any:
    """Return the loader that Accelerate is to use in the place of the one that it has built.

    `new_concurrent` wraps the dataset as the options of the user's loader ask.
    """
    original = rebuild.original
    stock = rebuild.stock
    wrappers = wrappers_around(index_sampler(stock))
    users_distributed = distributed_layer_of(index_sampler(original))
    if wrappers.shard is not None and getattr(users_distributed, "num_replicas", 1) > 1:
        # The user's sampler has divided the data. Dividing it again would lose most of it.
        wrappers.shard.num_processes = 1
        wrappers.shard.process_index = 0

    is_seeded = isinstance(original, SeededMethods)
    is_stream = isinstance(original.dataset, data.IterableDataset)
    if hasattr(stock, "state_dict") and (is_stream or not is_seeded):
        # The user has asked for torchdata's loader, and only that one can resume here.
        concurrent = new_concurrent()
        if concurrent is not None:
            vars(stock).update(dataset=concurrent)
            stock.load_state_dict({})  # drops the iterator that it has made already
        return stock

    loader = copy.copy(original)
    forget_iterator(loader)
    # Through `vars`, since the stock class forbids assigning these.
    vars(loader).update(dataset=stock.dataset)
    if original.batch_sampler is not None:
        vars(loader).update(batch_sampler=stock.batch_sampler, batch_size=stock.batch_size)
    elif wrappers != SamplerWrappers():
        vars(loader).update(sampler=index_sampler(stock))
    if is_seeded:
        _divide_and_skip(loader, wrappers)
        if rebuild.wrapper is not None:
            _give_position(rebuild.wrapper, loader)
    return loader


def _divide_and_skip(loader: SeededMethods, wrappers: SamplerWrappers) -> None:
    """Make a copy of the user's loader divide and skip the seed's batches as Accelerate asks."""
    batching = detach_epochs(loader).batching
    batching.skipped_batches = wrappers.skipped_batches
    shard = wrappers.shard
    if shard is not None:
        # With `batch_size=None` and a BatchSampler as the sampler, each index is a whole batch.
        are_indivisible = loader.batch_sampler is None
        select = functools.partial(select_batches, shard, are_indivisible)
        batches_per_step = 1 if shard.split_batches else shard.num_processes
        batching.sharding = BatchSharding(select, batches_per_step)


def _give_position(wrapper: Any, loader: SeededMethods) -> None:
    """Make Accelerate's wrapper show the epoch and the state of the loader inside it."""
    epochs = epochs_of(loader)
    epochs.batching.is_common = is_prepared(wrapper)
    epochs.is_read_ahead = True
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    # This makes `save_state` and `load_state` include the position.
    wrapper.use_stateful_dataloader = not (is_stream or is_dispatcher(wrapper))
    kind: type = type(wrapper)
    change_wrapper_class(wrapper, _class_with_position(kind))


@functools.cache
def _class_with_position(kind: type) -> type:
    return type(kind.__name__, (_PositionMethods, kind), {})


class _PositionMethods:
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
        if is_prepared(self):
            super().set_epoch(epoch)  # type: ignore[misc]

    def __iter__(self) -> Iterator[Any]:
        iterator_progress = None
        for batch in super().__iter__():  # type: ignore[misc]
            if iterator_progress is None:  # the epoch has begun only now
                iterator_progress = epochs_of(self.base_dataloader).iterator_progress
            yield batch
            iterator_progress.advance_epoch()  # the training loop wants more than a peek
        epochs_of(self.base_dataloader).iterator_progress.advance_epoch()

    def state_dict(self) -> dict[str, Any]:
        if is_dispatcher(self):
            raise ValueError(
                "With dispatch_batches=True, or over a stream, the loader has no position that it "
                "could go on from. Use a map-style dataset, and dispatch_batches=False."
            )
        return self.base_dataloader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.base_dataloader.load_state_dict(state)

    def _update_state_dict(self) -> None:
        """Do nothing, where Accelerate would ask for a state at every batch."""
