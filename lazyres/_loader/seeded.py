"""The methods that a loader gains with a seed.

They are in a subclass because Lightning calls `state_dict` on any loader that has one.

Noticing that a resumed run has split its data in another way than the saved one.

`random_split` without a generator differs in each process. The lengths are equal all the same, so
the run would go on to train on what it had held out.

A worker's side: loads and collates a batch with the seeds that came with its indices.

A seeded loader's epochs: each is an order that begins where the loader's progress says.

A stream's draws in a process group.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset

from lazyres._fields.resource import resource
from lazyres._loader import samplers
from lazyres._loader import samplers as ranks
from lazyres._loader.concurrent import Concurrent, own_getitems
from lazyres._loader.epoch_order import Batching, Order, count_parts, rank_key, seed_for
from lazyres._loader.position import (
    Position,
    Progress,
    Reading,
    from_state,
    to_state,
    with_defaults,
)
from lazyres._loader.request import BatchRequest, SeededIndices
from lazyres._loader.reseed import HeldRngState, StreamShuffling
from lazyres._loader.rng import GlobalRngState, Seed, SharedRngState
from lazyres._loader.samplers import group_rank
from lazyres._loader.stats import Collated
from lazyres._os.private import trainers as lightning
from lazyres._os.private.torch import default_device
from lazyres._runtime.scopes import in_thread_worker, worker_info
from lazyres._runtime.waits import unscheduled_rng
from lazyres._stored import stored


def needs_common_seed(dataset: Any) -> bool:
    """Whether the stream shuffles with a global generator, and takes a share by rank.

    If it shuffles first, the shares fit together only when all ranks have the same seed.
    """
    shuffling = StreamShuffling(dataset)
    names = [name for function in shuffling.functions for name in function.co_names]
    takes_a_share = ranks.names_a_rank(names) or any(map(ranks.knows_its_rank, shuffling.streams))
    return takes_a_share and shuffling.uses_global_generator()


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


class SeededFetcher:
    """Given to torch's iterator as its dataset."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched

    @resource
    def _samples_rng(self) -> GlobalRngState:
        return SharedRngState() if in_thread_worker() else HeldRngState(self.dataset)

    @resource
    def _collates_rng(self) -> GlobalRngState:
        return SharedRngState() if in_thread_worker() else HeldRngState(self._collate)

    def __getitems__(self, request: Any) -> Collated:
        indices: SeededIndices = request.indices if isinstance(request, BatchRequest) else request
        if isinstance(self.dataset, Concurrent):
            samples = self.dataset.__getitems__(request)
        else:
            samples = self._load(indices)
        with _seeding(self._collates_rng) as rng:
            rng.start(indices.collate_seed)
            batch = self._collate(samples if self._batched else samples[0])
        return Collated(batch, len(indices), indices.taken)

    def _load(self, indices: SeededIndices) -> Any:
        with _seeding(self._samples_rng) as rng:
            if self._batched and own_getitems(self.dataset):
                rng.start(indices.batch_seed)
                return self.dataset.__getitems__(list(indices))
            samples = []
            for index, seed in zip(indices, indices.seeds, strict=True):
                rng.start(seed)
                samples.append(self.dataset[index])
            return samples


@contextlib.contextmanager
def _seeding(rng: GlobalRngState) -> Iterator[GlobalRngState]:
    rng.refresh()
    training_loops = None if worker_info() else rng.save()
    token = unscheduled_rng.set(rng)
    try:
        yield rng
    finally:
        unscheduled_rng.reset(token)
        if training_loops:
            rng.restore(training_loops)


_CHECKED_INDICES = 256


def split_entries(dataset: Any) -> dict[str, Any]:
    """What a state has about the split. Nothing if there is none."""
    indices = _first_indices(dataset)
    if not indices:
        return {}
    checksum = xxhash.xxh3_64_hexdigest(repr(indices).encode())
    return {"split": checksum, "split_rank": group_rank() or 0}


def check_split(state: Mapping[str, Any], dataset: Any) -> None:
    """Only on the rank that saved the state, since each rank may have a `Subset` of its own."""
    present = split_entries(dataset)
    is_comparable = bool(present) and state.get("split_rank") == present["split_rank"]
    if is_comparable and state.get("split") != present["split"]:
        raise ValueError(
            "This state is from another split of the data, so held-out samples could enter "
            "training. Make the split repeat, as in random_split(dataset, lengths, "
            "generator=torch.Generator().manual_seed(0)). If the new split is meant, start afresh "
            f"with set_epoch({state['epoch']})."
        )


def _first_indices(dataset: Any) -> list[str]:
    if isinstance(dataset, Concurrent):
        return _first_indices(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [index for part in dataset.datasets for index in _first_indices(part)]
    if isinstance(dataset, Subset):
        own = itertools.islice(dataset.indices, _CHECKED_INDICES)
        return [*map(format, own), *_first_indices(dataset.dataset)]
    return []


class SeededMethods(data.DataLoader[Any]):
    _lazyres_epochs: Epochs

    @property
    def epoch(self) -> int:
        """The number of the epoch that the next `iter` starts, or goes on with."""
        return self._lazyres_epochs.progress.next.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` start this epoch. A loaded position within it is kept.

        for epoch in range(loader.epoch, 90):
            loader.set_epoch(epoch)
        """
        if not hasattr(epoch, "__index__") or epoch < 0:
            raise ValueError(f"An epoch is a whole number from 0 up, not {epoch!r}.")
        self._lazyres_epochs.progress.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the training loop received, as plain data.

        torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)
        """
        epochs = self._lazyres_epochs
        self._refuse_stream()
        sampler = epochs.batching.sampler
        if not (epochs.is_repeatable or samplers.is_repeatable(sampler, seed_for("trial"))):
            raise ValueError(
                f"The loader cannot be resumed: its sampler, a {type(sampler).__name__}, does not "
                "repeat its order. Let each `__iter__` make the order anew, from the global "
                "generators, from `self.generator`, or from the epoch that `set_epoch` gives it."
            )
        epochs.is_repeatable = True
        position = epochs.progress.saved
        loop = lightning.calling_loop()
        if loop is not None and loop.is_in_step:
            # An exception or a cluster's signal has cut the step short, so its batch comes again.
            position = epochs.progress.previous
        return to_state(position, epochs.seed, self._length()) | split_entries(self.dataset)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` yield the rest of the epoch in which `state_dict` gave `state`.

        loader.load_state_dict(torch.load(path)["loader"])
        """
        self._refuse_stream()
        epochs = self._lazyres_epochs
        position = from_state(state, epochs.seed, self._length())
        check_split(state, self.dataset)
        epochs.progress.load(position)

    def __iter__(self) -> Any:
        epochs = self._lazyres_epochs
        if isinstance(self.dataset, data.IterableDataset):
            epochs.begin_stream(self.dataset)
            if group_rank() is not None and not self.num_workers:
                return with_own_draws(super().__iter__, epochs.workers_seed)
            return super().__iter__()
        epochs.batching.length = self._length()
        # Fabric sets the sampler's epoch to a count of its own, which a resume restarts at 0.
        epochs.begin(overrule_sampler_epoch=lightning.is_called_by_fabric())
        iterator: Any = super().__iter__()
        iterator.on_batch = epochs.reading.receive
        return iterator

    def _length(self) -> int | None:
        dataset: Any = self.dataset
        try:
            return len(dataset)
        except TypeError:
            return None

    def _refuse_stream(self) -> None:
        if isinstance(self.dataset, data.IterableDataset):
            raise ValueError(
                "A loader over a stream (an IterableDataset) has no position that it could go on "
                "from. Use a map-style dataset, or torchdata's StatefulDataLoader."
            )


def add_seed(loader: Any, seed: Any, original: Any) -> None:
    """`original` is the loader that Lightning is rebuilding as this one, or None."""
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise ValueError(f"seed must be a whole number, not {seed!r}.")
    source: Any = loader.batch_sampler
    if source is None:
        batching = Batching(loader.sampler, 1, drop_last=False)
    elif type(source) is data.BatchSampler:
        batching = Batching(source.sampler, source.batch_size, source.drop_last)
    else:
        batching = Batching(source, None, drop_last=False)
    seed = operator.index(seed)
    progress = Progress()
    if original is not None and original._lazyres_epochs is not None:
        progress = original._lazyres_epochs.progress
        is_replaced = batching.sampler is not original._lazyres_epochs.batching.sampler
        batching.lacks_seed = is_replaced and type(batching.sampler) is data.DistributedSampler
    # Lightning may repeat assignments on the loader that it rebuilds with a sampler of its own.
    # That one would then read this sampler, and every rank would get the same samples.
    vars(loader).update(seed=seed, _lazyres_epochs=Epochs(batching, seed, progress))
    kind: Any = getattr(loader, "_lazyres_unseeded", type(loader))
    loader.__class__ = _seeded(kind, loader.seed)


@functools.cache
def _seeded(kind: Any, seed: int) -> Any:
    """The class that a loader moves to. Frameworks rebuild a loader from it, and keep the seed."""
    members = {"_lazyres_unseeded": kind, "_lazyres_seed": seed, "__reduce_ex__": _reduce}
    members |= {"__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind)(kind.__name__, (kind, SeededMethods), members)


def _reduce(loader: Any, protocol: int) -> tuple[Any, ...]:
    return new_seeded_loader, (loader._lazyres_unseeded, loader.seed), vars(loader)


@stored
def new_seeded_loader(kind: type, seed: int) -> Any:
    return object.__new__(_seeded(kind, seed))
