"""Which epoch comes next, and how far the training loop has come in the present one."""

import dataclasses

from lazyres.loading.seeded.position import Position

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
