"""A seeded loader's order and position under Accelerate, which the Hugging Face Trainer uses."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils import data

from lazyres.loading.seeded.methods import SeededMethods
from lazyres.loading.seeded.order import Sharing
from lazyres.system.private import accelerate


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
