"""A seeded loader's epoch under Lightning's `Trainer`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lazyres.loading.seeded.methods import SeededMethods
from lazyres.system.private.lightning import FitLoop


def follow(loop: FitLoop, loader: SeededMethods, start: Callable[[], Any]) -> Iterator[Any]:
    """A generator, since Lightning's epoch is settled only when it asks for a batch."""
    epochs = loader._lazyres_epochs
    state = loop.unloaded_state(loader)
    if state is not None:
        loader.load_state_dict(state)
    loop.count_epoch_as_started()
    # Lightning counts batches and never asks for the end, so its checkpoint after epoch 3 holds a
    # position in epoch 3. And a loader that it reloads for each epoch would always be at 0.
    if loop.epoch > loader.epoch:
        loader.set_epoch(loop.epoch)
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
            loop.expect_batches(left, len(loader))
    yield from itertools.islice(batches, 1)
    loop.count_epoch_as_started()  # a loop that reads ahead took that batch before its epoch began
    yield from batches
    reading.use_up_start()
