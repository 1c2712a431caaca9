"""Which epoch comes next, and how far the training loop has come in the present one.

How far an epoch has come, and its stored form: what `state_dict` returns.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import xxhash

from lazyres._stored import stored

_FORMAT, _VERSION = "lazyres.DataLoader", 1
_KEYS = "epoch", "start", "taken", "ranks", "order", "sampler_epoch"
#: For an order that is one rank's own.
_KEYS_WITH_RANK = *_KEYS, "rank", "batches"


@stored
@dataclasses.dataclass(frozen=True, slots=True)
class Position:
    epoch: int
    #: The samples that all ranks together had received when their number last changed.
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


def with_defaults(unpickled: Position) -> Position:
    """A whole position, from one that was pickled before it had `rank` and `batches`."""
    return Position(**{name: getattr(unpickled, name) for name in _KEYS})


def to_state(position: Position, seed: int, length: int | None) -> dict[str, Any]:
    names = _KEYS if position.rank is None else _KEYS_WITH_RANK
    fields = {"seed": seed, "length": length}
    fields |= {name: getattr(position, name) for name in names}
    return {"format": _FORMAT, "version": _VERSION, **fields, "checksum": _checksum(fields)}


def from_state(state: Any, seed: int, length: int | None) -> Position:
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


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, default=repr).encode())


# A program that takes every batch with `next(iter(loader))` must not get the same one for ever.
_MAX_LOOKS = 3


class Progress:
    """A loader shares this with the loaders that frameworks build from it."""

    def __init__(self) -> None:
        #: Where the next `iter` begins.
        self.next = Position(0)
        #: What `state_dict` gives.
        self.saved = Position(0)
        #: What `saved` was before the latest batch.
        self.previous = Position(0)
        #: How many more iterators may take one batch, and leave a loaded position as it is.
        self.looks_left = 0
        #: Iterators from before the last move no longer count.
        self.moves = 0

    def load(self, position: Position) -> None:
        self._move_to(position)
        self.looks_left = _MAX_LOOKS

    def set_epoch(self, epoch: int) -> None:
        if epoch == self.next.epoch:
            self._move_to(self.next)
        else:
            self._move_to(Position(epoch))
            self.looks_left = 0

    def _move_to(self, position: Position) -> None:
        self.next = self.saved = self.previous = position
        self.moves += 1


class Reading:
    """One iterator's effect on the progress."""

    def __init__(self, progress: Progress, start: Position, is_read_ahead: bool) -> None:
        """`is_read_ahead`: a framework holds each batch back until it has fetched the next."""
        self._progress = progress
        self._moves = progress.moves
        self._is_read_ahead = is_read_ahead
        self._start = self._fetched = progress.saved = start
        if progress.looks_left:
            progress.looks_left -= 1
        else:
            self.use_up_start()

    def receive(self, taken: int | None) -> None:
        """The iterator has given a batch, or with None has reached its end."""
        progress = self._progress
        if self._moves != progress.moves:
            return
        progress.previous = progress.saved
        if taken is None:
            progress.saved = Position(max(progress.next.epoch, self._start.epoch + 1))
            if not self._is_read_ahead:
                self.use_up_start()
            return
        before = self._fetched
        self._fetched = dataclasses.replace(before, taken=taken, batches=before.batches + 1)
        progress.saved = before if self._is_read_ahead else self._fetched
        if progress.saved.batches == self._start.batches + 2:
            self.use_up_start()

    def use_up_start(self) -> None:
        """This is more than a look at one batch, so the next `iter` starts the next epoch."""
        progress = self._progress
        if self._moves == progress.moves and progress.next.epoch == self._start.epoch:
            progress.next = Position(self._start.epoch + 1)
            progress.looks_left = 0
