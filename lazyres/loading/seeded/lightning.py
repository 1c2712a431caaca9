"""A seeded loader's epoch under Lightning's `Trainer`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lazyres.loading.seeded.methods import SeededMethods
from lazyres.system.private.lightning import FitLoop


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
