"""A seeded loader's epochs: which comes next, and where the training loop is in the present one."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from lazyres.loading.lookahead import SeededIndices
from lazyres.loading.seeded import samplers
from lazyres.loading.seeded.order import Batching, Order, seed_for
from lazyres.loading.seeded.position import Position


class Epochs:
    """Also the batch sampler that torch's iterator reads. It does not keep the loader alive."""

    def __init__(self, batching: Batching, seed: int) -> None:
        self.batching, self.seed = batching, seed
        #: Where the next `iter` begins, and where a saved state does.
        self.next = self.saved = Position(0)
        self.order: Order | None = None
        self.is_repeatable = False
        self._with_epoch = [p for p in samplers.parts(batching.sampler) if hasattr(p, "set_epoch")]
        self._sampler_epochs = [samplers.epoch_of(part) for part in self._with_epoch]

    def move_to(self, position: Position) -> None:
        self.next = self.saved = position
        self.order = None

    def begin(self) -> Order:
        position = self.next
        # All are looked at before any is set, since an outer sampler may pass its epoch on.
        epochs = [samplers.epoch_of(part) for part in self._with_epoch]
        if position.sampler_epoch is not None:
            self._set_sampler_epoch(position.sampler_epoch)
        elif epochs == self._sampler_epochs:
            self._set_sampler_epoch(position.epoch)
        self._sampler_epochs = [samplers.epoch_of(part) for part in self._with_epoch]
        shown = next((epoch for epoch in self._sampler_epochs if epoch is not None), None)
        position = dataclasses.replace(position, sampler_epoch=shown)
        self.order = Order(self.batching, self.seed, position)
        self.next, self.saved = Position(position.epoch + 1), self.order.position
        return self.order

    def _set_sampler_epoch(self, epoch: int) -> None:
        for part in self._with_epoch:
            part.set_epoch(epoch)

    def receive(self, order: Order, taken: int | None) -> None:
        """The training loop has got a batch of `order`, or with None has reached its end."""
        if order is self.order:
            self.saved = (
                self.next if taken is None else dataclasses.replace(self.saved, taken=taken)
            )

    def workers_generator(self) -> torch.Generator:
        """For the workers' base seed, which torch would draw from the training loop's generator."""
        return torch.Generator().manual_seed(seed_for(self.seed, self.next.epoch, "workers")[2])

    def __iter__(self) -> Iterator[SeededIndices]:
        assert self.order is not None
        return self.order.batches

    def __len__(self) -> int:
        count, size = len(self.batching.sampler), self.batching.size or 1
        return count // size if self.batching.drop_last else -(-count // size)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "order": None}
