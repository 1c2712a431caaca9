"""The methods that a loader gains with a seed.

They are in a subclass because Lightning calls `state_dict` on any loader that has one.

Noticing that a resumed run has split its data in another way than the saved one.

`random_split` without a generator differs in each process. The lengths are equal all the same, so
the run would go on to train on what it had held out.
"""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import xxhash
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset

from lazyres._loader.concurrent import Concurrent
from lazyres._loader.seeded import samplers
from lazyres._loader.seeded.epochs import Epochs, with_own_draws
from lazyres._loader.seeded.order import Batching, seed_for
from lazyres._loader.seeded.position import Progress, from_state, to_state
from lazyres._loader.seeded.samplers import group_rank
from lazyres._os.private import trainers as lightning
from lazyres._stored import stored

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
