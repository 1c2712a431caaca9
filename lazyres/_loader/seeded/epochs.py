"""A seeded loader's epochs: each is an order that begins where the loader's progress says.

A stream's draws in a process group.
"""

import dataclasses
import dis
import itertools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lazyres._loader.isolation.search import search
from lazyres._loader.lookahead import SeededIndices
from lazyres._loader.rng import GlobalRngState, Seed
from lazyres._loader.seeded import samplers
from lazyres._loader.seeded import samplers as ranks
from lazyres._loader.seeded.order import Batching, Order, count_parts, rank_key, seed_for
from lazyres._loader.seeded.position import Position, Progress, Reading, with_defaults
from lazyres._os.private.torch import default_device
from lazyres._stored import stored

_SHUFFLES = "shuffle", "permutation", "randperm", "sample"
_LOOKUPS = "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"


def needs_common_seed(dataset: Any) -> bool:
    """Whether the stream shuffles with a global generator, and takes a share by rank.

    If it shuffles first, the shares fit together only when all ranks have the same seed.
    """
    found = search(dataset)
    streams = [held.value for held in found.holders if isinstance(held.value, IterableDataset)]
    functions = found.functions
    names = [name for function in functions for name in function.co_names]
    takes_a_share = ranks.names_a_rank(names) or any(map(ranks.knows_its_rank, streams))
    return takes_a_share and any(map(_shuffles_globally, functions))


def _shuffles_globally(function: CodeType) -> bool:
    """`np.random.shuffle(keys)` does. `rng.shuffle(keys)` and `randperm(n, generator=g)` do not."""
    has_generator = ("generator",) in function.co_consts
    for before, step in itertools.pairwise(dis.get_instructions(function)):
        if step.opname not in _LOOKUPS or step.argval not in _SHUFFLES:
            continue
        if step.argval == "randperm" and has_generator:
            continue
        if "LOAD_GLOBAL" in (before.opname, step.opname) or before.argval in ("random", "torch"):
            return True
    inner = [constant for constant in function.co_consts if isinstance(constant, CodeType)]
    return any(map(_shuffles_globally, inner))


def with_own_draws(start: Callable[[], Iterator[Any]], seed: Seed) -> Iterator[Any]:
    """The batches of a stream without workers, which would draw from the loop's generators."""
    rng = GlobalRngState()
    inside = None
    while True:
        outside = rng.save()
        try:
            if inside is None:
                rng.start(seed)
                batches = start()
            else:
                rng.restore(inside)
            batch = next(batches)
            inside = rng.save()
        except StopIteration:
            return
        finally:
            rng.restore(outside)
        yield batch


@stored
class Epochs:
    """Also the batch sampler that torch's iterator reads. It does not keep the loader alive."""

    #: Of the present epoch.
    order: Order
    reading: Reading
    #: For what is drawn outside of samples: by a stream, or by `worker_init_fn`.
    workers_seed: Seed

    def __init__(self, batching: Batching, seed: int, progress: Progress) -> None:
        self.batching = batching
        self.seed = seed
        self.progress = progress
        self.is_repeatable = False
        #: Whether a framework holds each batch back until it has fetched the next.
        self.is_read_ahead = False
        self._with_epoch = [p for p in samplers.parts(batching.sampler) if hasattr(p, "set_epoch")]
        #: As the last `begin` left them. Copies have the same samplers, so they share this list.
        self._sampler_epochs = self._read_sampler_epochs()

    def begin(self, overrule_sampler_epoch: bool) -> None:
        position = self.progress.next
        # All are looked at before any is set, since an outer sampler may pass its epoch on.
        is_untouched = self._read_sampler_epochs() == self._sampler_epochs
        if position.sampler_epoch is not None:
            self._set_sampler_epoch(position.sampler_epoch)
        elif is_untouched or overrule_sampler_epoch:
            self._set_sampler_epoch(position.epoch)
        self._sampler_epochs[:] = self._read_sampler_epochs()
        shown = next((epoch for epoch in self._sampler_epochs if epoch is not None), None)
        position = dataclasses.replace(position, sampler_epoch=shown)
        self.order = Order(self.batching, self.seed, position)
        self._start_reading(self.order.position, self.order.position.rank)

    def begin_stream(self, stream: Any) -> None:
        rank = self.batching.rank()
        if rank and needs_common_seed(stream):
            rank = None
        self._start_reading(Position(self.progress.next.epoch), rank)

    def _start_reading(self, start: Position, rank: int | None) -> None:
        self.reading = Reading(self.progress, start, self.is_read_ahead)
        self.workers_seed = seed_for(self.seed, start.epoch + 1, *rank_key(rank), "workers")

    def _read_sampler_epochs(self) -> list[int | None]:
        return [samplers.epoch_of(part) for part in self._with_epoch]

    def _set_sampler_epoch(self, epoch: int) -> None:
        for part in self._with_epoch:
            part.set_epoch(epoch)

    def workers_generator(self) -> torch.Generator:
        """For the workers' base seed, which torch would draw from the training loop's generator."""
        generator = torch.Generator(default_device() or "cpu")  # where torch will draw it
        return generator.manual_seed(self.workers_seed[2])

    def __iter__(self) -> Iterator[SeededIndices]:
        return self.order.batches

    def __len__(self) -> int:
        batching = self.batching
        return count_parts(len(batching.sampler), batching.size or 1, batching.drop_last)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "order"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "progress" not in state:  # the first release with seeds kept its positions here
            progress = Progress()
            progress.next = with_defaults(state.pop("next"))
            progress.saved = with_defaults(state.pop("saved"))
            state |= {"progress": progress, "is_read_ahead": False}
        vars(self).update(state)
