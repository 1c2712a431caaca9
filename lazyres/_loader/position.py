"""How far a seeded loader has come, and the stored form of that: what `state_dict` returns."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset, Subset

from lazyres._loader.concurrent import Concurrent
from lazyres._loader.samplers import group_rank
from lazyres._stored import stored

_FORMAT = "lazyres.DataLoader"
_VERSION = 1
#: The fields of a `Position` that a state has. The second list applies if each rank has its own
#: order.
_KEYS = ("epoch", "start", "taken", "ranks", "order", "sampler_epoch")
_KEYS_WITH_RANK = (*_KEYS, "rank", "batches")
# So many of a `Subset`'s indices tell one split from another. Stored states rely on the number.
_CHECKED_SPLIT_INDICES = 256
# A program that takes every batch with `next(iter(loader))` must not get the same one for ever.
_MAX_PEEKS = 3


@stored
@dataclasses.dataclass(frozen=True, slots=True)
class Position:
    """A place in an epoch."""

    epoch: int
    #: The samples that all ranks together had received when the number of ranks last changed.
    start: int = 0
    #: The samples that each rank has received since.
    taken: int = 0
    ranks: int = 1
    #: A checksum of the first indices of the epoch's order. Empty until the epoch has begun.
    order: str = ""
    #: What the sampler's `set_epoch` was given, if the sampler shows it.
    sampler_epoch: int | None = None
    #: The rank whose order this is. None if all ranks have the same, or there is no process group.
    rank: int | None = None
    #: The batches that this rank has received.
    batches: int = 0

    @property
    def is_mid_epoch(self) -> bool:
        return self.start + self.taken > 0


def with_defaults(unpickled: Position) -> Position:
    """Complete a position that was pickled before it had `rank` and `batches`."""
    return Position(**{name: getattr(unpickled, name) for name in _KEYS})


@stored
class LoaderProgress:
    """A loader's positions. It shares them with the loaders that frameworks build from it."""

    def __init__(self) -> None:
        #: Where the next `iter` begins.
        self.next = Position(0)
        #: What `state_dict` gives.
        self.saved = Position(0)
        #: What `saved` was before the latest batch.
        self.previous = Position(0)
        #: How many more iterators may peek: take one batch, and leave a loaded position as it is.
        self.peeks_left = 0
        #: Counts the calls of `load` and `set_epoch`. Each puts older iterators out of date.
        self.moves = 0

    def load(self, position: Position) -> None:
        self._move_to(position)
        self.peeks_left = _MAX_PEEKS

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.next.epoch:
            self._move_to(self.next)
        else:
            self._move_to(Position(epoch))
            self.peeks_left = 0

    def _move_to(self, position: Position) -> None:
        self.next = self.saved = self.previous = position
        self.moves += 1


class IteratorProgress:
    """Moves a loader's progress on as one iterator gives its batches."""

    def __init__(self, progress: LoaderProgress, start: Position, is_read_ahead: bool) -> None:
        self._progress = progress
        self._moves_at_start = progress.moves
        #: Whether a framework holds each batch back until it has fetched the next.
        self._is_read_ahead = is_read_ahead
        self._start = start
        #: The position after the latest batch that the iterator has given.
        self._fetched = start
        progress.saved = start
        if progress.peeks_left:
            progress.peeks_left -= 1
        else:
            self.advance_epoch()

    def receive(self, taken: int | None) -> None:
        """Record a batch. `taken` is the new `Position.taken`, or None at the epoch's end."""
        progress = self._progress
        if self._is_out_of_date():
            return
        progress.previous = progress.saved
        if taken is None:
            progress.saved = Position(max(progress.next.epoch, self._start.epoch + 1))
            if not self._is_read_ahead:
                self.advance_epoch()
            return
        before = self._fetched
        self._fetched = dataclasses.replace(before, taken=taken, batches=before.batches + 1)
        progress.saved = before if self._is_read_ahead else self._fetched
        if progress.saved.batches == self._start.batches + 2:  # a second batch is no longer a peek
            self.advance_epoch()

    def advance_epoch(self) -> None:
        """This iterator is more than a peek, so make the next `iter` start the next epoch."""
        progress = self._progress
        if not self._is_out_of_date() and progress.next.epoch == self._start.epoch:
            progress.next = Position(self._start.epoch + 1)
            progress.peeks_left = 0

    def _is_out_of_date(self) -> bool:
        return self._moves_at_start != self._progress.moves


def to_state(position: Position, seed: int, length: int | None) -> dict[str, Any]:
    """Return the stored form of a position in a dataset of this length."""
    names = _KEYS if position.rank is None else _KEYS_WITH_RANK
    fields = {"seed": seed, "length": length} | {name: getattr(position, name) for name in names}
    return {"format": _FORMAT, "version": _VERSION, **fields, "checksum": _checksum(fields)}


def from_state(state: object, seed: int, length: int | None) -> Position:
    """Return the position in `state`. Raise if it is damaged, or not for this seed and length."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError(
            f"This is not the state of a lazyres.DataLoader: {state!r:.80}. Pass what the "
            "loader's own state_dict() returned."
        )
    version = state.get("version")
    if type(version) is int and version > _VERSION:
        raise ValueError(
            f"This state is from a later version of lazyres (format {version}). Upgrade lazyres."
        )
    names = _KEYS_WITH_RANK if "rank" in state else _KEYS
    fields = {name: state.get(name) for name in ("seed", "length", *names)}
    if version != _VERSION or state.get("checksum") != _checksum(fields):
        raise ValueError(
            "This state is damaged: its values do not match its checksum. Use an earlier "
            "checkpoint, or start an epoch afresh with set_epoch."
        )
    if fields["seed"] != seed:
        raise ValueError(
            f"This state is from another seed: {fields['seed']}, where this loader has {seed}. "
            "Give the loader the same seed."
        )
    if fields["length"] != length:
        raise ValueError(
            f"This state is from a dataset of another length: {fields['length']}, where this one "
            f"has {length}. Use the same data, or start afresh with set_epoch({fields['epoch']})."
        )
    return Position(**{name: state[name] for name in names})


def _checksum(fields: Mapping[str, object]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, default=repr).encode())


def split_fingerprint(dataset: object) -> dict[str, object]:
    """Return the entries of a state that identify the dataset's `Subset`s, if it has any."""
    indices = _first_subset_indices(dataset)
    if not indices:
        return {}
    checksum = xxhash.xxh3_64_hexdigest(repr(indices).encode())
    return {"split": checksum, "split_rank": group_rank() or 0}


def check_split(state: Mapping[str, Any], dataset: object) -> None:
    """Raise if a resumed run has split its data in another way than the saved run.

    `random_split` without a generator differs in each process. The lengths are equal all the same,
    so the run would go on to train on what it had held out.
    """
    present = split_fingerprint(dataset)
    # Each rank may have a `Subset` of its own, so only the rank that saved the state can compare.
    if not present or state.get("split_rank") != present["split_rank"]:
        return
    if state.get("split") != present["split"]:
        raise ValueError(
            "This state is from another split of the data, so held-out samples could enter "
            "training. Make the split repeat, as in random_split(dataset, lengths, "
            "generator=torch.Generator().manual_seed(0)). If the new split is meant, start afresh "
            f"with set_epoch({state['epoch']})."
        )


def _first_subset_indices(dataset: object) -> list[str]:
    """Return them as text, which is the same for Python's, NumPy's and torch's integers."""
    indices: list[str] = []
    if isinstance(dataset, Concurrent):
        indices += _first_subset_indices(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            indices += _first_subset_indices(part)
    elif isinstance(dataset, Subset):
        indices += map(format, itertools.islice(dataset.indices, _CHECKED_SPLIT_INDICES))
        indices += _first_subset_indices(dataset.dataset)
    return indices
