"""`lazyres.DataLoader(seed=...)`: epochs that repeat, and that go on from a saved position.

Everything random is a function of the seed, the epoch and the index. So a position is a few
numbers, and workers have no state to save.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import data

from lazyres._fields.resource import resource
from lazyres._loader import samplers
from lazyres._loader.concurrent import Concurrent, class_with_own_getitems
from lazyres._loader.epoch_order import Batching, EpochOrder, rank_key, seed_for
from lazyres._loader.position import (
    IteratorProgress,
    LoaderProgress,
    Position,
    check_split,
    from_state,
    split_fingerprint,
    to_state,
    with_defaults,
)
from lazyres._loader.report import Collate, WorkerReport
from lazyres._loader.request import BatchRequest
from lazyres._loader.reseed import HeldRngState
from lazyres._loader.rng import GlobalRngState, Seed, SharedRngState, with_own_draws
from lazyres._loader.runner import run_unscheduled
from lazyres._loader.stacking import Stacker
from lazyres._os.private.torch import default_device
from lazyres._os.private.trainers import calling_fit_loop, is_called_by_fabric
from lazyres._runtime.scopes import in_thread_worker, worker_info
from lazyres._stored import stored

# The spares travel with every batch, so they are few.
_SPARES = 64


class SeededMethods(data.DataLoader[Any]):
    """The methods that a loader gains with a seed.

    They are in a class of their own because Lightning calls `state_dict` on any loader that has it.
    """

    # `_seeded_class` sets these two. They are on the class so that a rebuilt loader has them too.
    _lazyres_seed: int
    _lazyres_unseeded_class: type

    _lazyres_epochs: "Epochs"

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
        _refuse_stream(self.dataset)
        epochs = self._lazyres_epochs
        epochs.require_repeatable_sampler()
        position = epochs.progress.saved
        loop = calling_fit_loop()
        if loop is not None and loop.is_in_step:
            # An exception or a cluster's signal has cut the step short, so its batch comes again.
            position = epochs.progress.previous
        state = to_state(position, epochs.seed, _length_of(self.dataset))
        return state | split_fingerprint(self.dataset)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` yield the rest of the epoch in which `state_dict` gave `state`.

        loader.load_state_dict(torch.load(path)["loader"])
        """
        _refuse_stream(self.dataset)
        epochs = self._lazyres_epochs
        position = from_state(state, epochs.seed, _length_of(self.dataset))
        check_split(state, self.dataset)
        epochs.progress.load(position)

    def __iter__(self) -> Any:
        epochs = self._lazyres_epochs
        if isinstance(self.dataset, data.IterableDataset):
            epochs.begin_stream(self.dataset)
            if samplers.group_rank() is not None and not self.num_workers:
                # The stream would draw from the training loop's generators, alike on all ranks.
                return with_own_draws(super().__iter__, GlobalRngState(), epochs.workers_seed)
            return super().__iter__()

        epochs.batching.length = _length_of(self.dataset)
        # Fabric sets the sampler's epoch to a count of its own, which a resume restarts at 0.
        epochs.begin(overrule_sampler_epoch=is_called_by_fabric())
        iterator: Any = super().__iter__()
        iterator.on_batch = epochs.iterator_progress.receive
        return iterator


def _length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except TypeError:
        return None


def _refuse_stream(dataset: object) -> None:
    if isinstance(dataset, data.IterableDataset):
        raise ValueError(
            "A loader over a stream (an IterableDataset) has no position that it could go on "
            "from. Use a map-style dataset, or torchdata's StatefulDataLoader."
        )


@stored
class Epochs:
    """Begins each epoch where the loader's progress says. It does not keep the loader alive."""

    # These three are of the present epoch.
    order: EpochOrder
    iterator_progress: IteratorProgress
    #: For what is drawn outside of samples: by a stream, or by `worker_init_fn`.
    workers_seed: Seed

    def __init__(self, batching: Batching, seed: int, progress: LoaderProgress) -> None:
        self.batching = batching
        self.seed = seed
        self.progress = progress
        #: Whether the sampler is known to repeat its order.
        self.is_repeatable = False
        #: Whether a framework holds each batch back until it has fetched the next.
        self.is_read_ahead = False
        layers = samplers.layers_of(batching.sampler)
        self._with_epoch = [sampler for sampler in layers if hasattr(sampler, "set_epoch")]
        #: As the last `begin` left them. Copies have the same samplers, so they share this list.
        self._sampler_epochs = self._read_sampler_epochs()

    def begin(self, overrule_sampler_epoch: bool) -> None:
        """Make the next epoch's order. An epoch that the user has set on the sampler is kept."""
        position = self.progress.next
        # All samplers are read before any is set, since an outer one may pass its epoch on.
        is_set_by_user = self._read_sampler_epochs() != self._sampler_epochs
        if position.sampler_epoch is not None:
            self._set_sampler_epoch(position.sampler_epoch)
        elif overrule_sampler_epoch or not is_set_by_user:
            self._set_sampler_epoch(position.epoch)
        self._sampler_epochs[:] = self._read_sampler_epochs()

        sampler_epoch = next((epoch for epoch in self._sampler_epochs if epoch is not None), None)
        position = dataclasses.replace(position, sampler_epoch=sampler_epoch)
        self.order = EpochOrder(self.batching, self.seed, position)
        self._begin_at(self.order.position, self.order.position.rank)

    def begin_stream(self, stream: data.IterableDataset[Any]) -> None:
        rank = self.batching.rank()
        if rank and samplers.needs_common_seed(stream):
            rank = None
        self._begin_at(Position(self.progress.next.epoch), rank)

    def _begin_at(self, start: Position, rank: int | None) -> None:
        self.iterator_progress = IteratorProgress(self.progress, start, self.is_read_ahead)
        self.workers_seed = seed_for(self.seed, start.epoch + 1, *rank_key(rank), "workers")

    def _read_sampler_epochs(self) -> list[int | None]:
        return [samplers.epoch_of(sampler) for sampler in self._with_epoch]

    def _set_sampler_epoch(self, epoch: int) -> None:
        for sampler in self._with_epoch:
            sampler.set_epoch(epoch)

    def require_repeatable_sampler(self) -> None:
        sampler = self.batching.sampler
        if not self.is_repeatable and not samplers.is_repeatable(sampler, seed_for("trial")):
            raise ValueError(
                f"The loader cannot be resumed: its sampler, a {type(sampler).__name__}, does not "
                "repeat its order. Let each `__iter__` make the order anew, from the global "
                "generators, from `self.generator`, or from the epoch that `set_epoch` gives it."
            )
        self.is_repeatable = True

    def workers_generator(self) -> torch.Generator:
        """Return a generator for the workers' base seed, in the place of the training loop's."""
        generator = torch.Generator(default_device() or "cpu")  # torch draws on the default device
        return generator.manual_seed(self.workers_seed[2])

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has no epoch under way."""
        state = dict(vars(self))
        state.pop("order", None)
        state.pop("iterator_progress", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "progress" not in state:  # the pickles of 0.1.0 hold the positions themselves
            progress = LoaderProgress()
            progress.next = with_defaults(state.pop("next"))
            progress.saved = with_defaults(state.pop("saved"))
            state |= {"progress": progress, "is_read_ahead": False}
        vars(self).update(state)


@dataclasses.dataclass
class SeededBatchSampler:
    """What torch's iterator reads its requests from. With persistent workers, in every epoch."""

    epochs: Epochs
    with_spares: bool

    def __len__(self) -> int:
        batching = self.epochs.batching
        return samplers.count_groups(len(batching.sampler), batching.size or 1, batching.drop_last)

    def __iter__(self) -> Iterator[BatchRequest]:
        order = self.epochs.order
        # Replacements from the epoch's start depend on neither the batch size nor the position.
        spares = order.first_indices[:_SPARES] if self.with_spares else []
        return order.requests(spares)


class SeededFetcher:
    """What torch's iterator takes for its dataset. It loads and collates with a request's seeds."""

    def __init__(self, dataset: Any, collate: Collate, is_batched: bool, stacks: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._is_batched = is_batched
        self._stacks = stacks

    @resource
    def _dataset_rng(self) -> GlobalRngState:
        return SharedRngState() if in_thread_worker() else HeldRngState(self.dataset)

    @resource
    def _collate_rng(self) -> GlobalRngState:
        return SharedRngState() if in_thread_worker() else HeldRngState(self._collate)

    def __getitems__(self, request: BatchRequest) -> list[tuple[Any, WorkerReport]]:
        samples = self._load(request)
        if not self._is_batched:
            samples = samples[0]
        (batch,) = _run_seeded(self._collate, [samples], [request.collate_seed], self._collate_rng)
        return [(batch, WorkerReport(len(request), request.taken))]

    def _load(self, request: BatchRequest) -> Any:
        if isinstance(self.dataset, Concurrent):
            return self.dataset.__getitems__(request)
        rng = self._dataset_rng
        if self._is_batched and class_with_own_getitems(self.dataset):
            getitems = self.dataset.__getitems__
            (samples,) = _run_seeded(getitems, [list(request)], [request.batch_seed], rng)
            return samples
        assert request.seeds is not None
        getitem: Callable[[Any], Any] = functools.partial(operator.getitem, self.dataset)
        if self._stacks:
            getitem = Stacker(self.dataset, len(request)).load
        return _run_seeded(getitem, request, request.seeds, rng)


def _run_seeded(
    call: Callable[[Any], Any], arguments: Sequence[Any], seeds: Sequence[Seed], rng: GlobalRngState
) -> list[Any]:
    rng.refresh()
    # A worker process has no training loop whose generators would need to be put back.
    return run_unscheduled(call, arguments, seeds, rng, restores_rng=worker_info() is None)


def epochs_of(loader: SeededMethods) -> Epochs:
    return loader._lazyres_epochs


def detach_epochs(loader: SeededMethods) -> Epochs:
    """Give a copy of a loader its own epochs and batching. The two go on sharing their progress."""
    epochs = copy.copy(loader._lazyres_epochs)
    epochs.batching = copy.copy(epochs.batching)
    loader._lazyres_epochs = epochs
    return epochs


def seed_of(loader: object) -> int | None:
    """Return the seed of the loader's class. None for any loader without one, such as torch's."""
    return loader._lazyres_seed if isinstance(loader, SeededMethods) else None


def add_seed(loader: data.DataLoader[Any], seed: Any, original: object) -> None:
    """Give a new loader its epochs, and move it to a class with `SeededMethods`.

    `original` is the loader that Lightning is rebuilding as this one, or None.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise ValueError(f"seed must be a whole number, not {seed!r}.")
    seed = operator.index(seed)
    batching = _batching_of(loader)
    progress = LoaderProgress()
    if isinstance(original, SeededMethods):
        progress = original._lazyres_epochs.progress
        is_replaced = batching.sampler is not original._lazyres_epochs.batching.sampler
        batching.lacks_seed = is_replaced and type(batching.sampler) is data.DistributedSampler

    # Through `vars`, because Lightning repeats assignments on the loader that it rebuilds with a
    # sampler of its own. That loader would get these epochs, and all ranks the same samples.
    vars(loader).update(seed=seed, _lazyres_epochs=Epochs(batching, seed, progress))
    kind: type = type(loader)
    if isinstance(loader, SeededMethods):
        kind = loader._lazyres_unseeded_class
    loader.__class__ = _seeded_class(kind, seed)


def _batching_of(loader: data.DataLoader[Any]) -> Batching:
    batch_sampler: object = loader.batch_sampler
    if batch_sampler is None:
        return Batching(loader.sampler, size=1, drop_last=False)
    if type(batch_sampler) is data.BatchSampler:
        return Batching(batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last)
    return Batching(batch_sampler, size=None, drop_last=False)


@functools.cache
def _seeded_class(kind: Any, seed: int) -> Any:
    """Return a subclass of `kind` with this seed. A framework that calls it keeps the seed."""
    members = {
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
        "__reduce_ex__": _reduce_seeded_loader,
        "_lazyres_seed": seed,
        "_lazyres_unseeded_class": kind,
    }
    return type(kind)(kind.__name__, (kind, SeededMethods), members)


def _reduce_seeded_loader(loader: Any, protocol: int) -> tuple[Any, ...]:
    """pickle cannot find a seeded class by its name."""
    return new_seeded_loader, (loader._lazyres_unseeded_class, loader.seed), vars(loader)


@stored
def new_seeded_loader(kind: type, seed: int) -> Any:
    return object.__new__(_seeded_class(kind, seed))
