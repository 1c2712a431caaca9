"""Lightning's loops, which offer a loader no hooks. This does not import it."""

import functools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _callers() -> Iterator[tuple[str, FrameType]]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        yield str(frame.f_globals.get("__name__")), frame


def loader_being_rebuilt() -> Any:
    """The user's loader, if Lightning or Fabric is calling its class to put in a sampler."""
    for module, frame in _callers():
        is_rebuilding = frame.f_code.co_name == "_reinstantiate_wrapped_cls"
        if is_rebuilding and module.endswith("fabric.utilities.data"):
            return frame.f_locals["orig_object"]
    return None


def is_called_by_fabric() -> bool:
    return any(
        module.endswith("fabric.wrappers") and frame.f_code.co_name == "__iter__"
        for module, frame in _callers()
    )


def calling_loop() -> "FitLoop | None":
    """The loop that is asking its training loader for an iterator or a state, or else None."""
    is_its_loader = False
    for module, frame in _callers():
        is_its_loader |= module.endswith(".utilities.combined_loader")
        if is_its_loader and module.endswith(".loops.fit_loop"):
            loop = frame.f_locals["self"]
            return FitLoop(loop) if loop.trainer.training else None  # and not validating
    return None


class FitLoop:
    """A `Trainer`'s loop over epochs."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop

    @property
    def epoch(self) -> int:
        # After a resume, `current_epoch` is still one behind when a loop reads ahead.
        return int(self._loop.epoch_progress.current.processed)

    @property
    def is_at_first_batch(self) -> bool:
        return not self._loop.epoch_loop.batch_progress.current.ready

    @property
    def is_in_step(self) -> bool:
        counts = self._loop.epoch_loop.batch_progress.current
        return bool(counts.ready > counts.processed)

    @property
    def reads_ahead(self) -> bool:
        """It does so to see the end coming, if its loaders have no length."""
        fetcher = self._loop._data_fetcher
        return fetcher.length is None and bool(getattr(fetcher, "prefetch_batches", 0))

    def unloaded_state(self, loader: Any) -> Any:
        """The loader's state from the checkpoint, if Lightning has left it out. Only once.

        `estimated_stepping_batches` sets the loaders up before the checkpoint's loops are restored,
        and after that nothing loads their states.
        """
        loop = self._loop
        loop.trainer._checkpoint_connector.restore_loops()  # does nothing if that is over
        states = loop._combined_loader_states_to_load
        stateful = [
            each
            for each in loop._combined_loader.flattened
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        ]
        if not loop.restarting or len(states) != len(stateful) or loader not in stateful:
            return None
        place = stateful.index(loader)
        state = states[place]
        loop._combined_loader_states_to_load = [*states[:place], None, *states[place + 1 :]]
        return state

    def count_epoch_as_started(self) -> None:
        """After a resume from an epoch's last batch, Lightning fails to count the next as started.

        Its later checkpoints then look like the end of an epoch, and a resume repeats that epoch.
        """
        progress = self._loop.epoch_progress
        is_in_epoch = any(module.endswith(".training_epoch_loop") for module, _ in _callers())
        if is_in_epoch and progress.current.ready == progress.current.processed:
            progress.increment_ready()
            progress.increment_started()

    def suspend_counting(self) -> None:
        """Until `resume_counting`, only a batch that was marked as the last ends the epoch.

        A job that stopped in the middle of an epoch and goes on with twice the ranks has had as
        many batches as an epoch now holds. Lightning would not ask for another.
        """
        epoch_loop = self._loop.epoch_loop
        is_last = functools.partial(getattr, epoch_loop.batch_progress, "is_last_batch")
        epoch_loop._num_ready_batches_reached = is_last

    def resume_counting(self) -> None:
        vars(self._loop.epoch_loop).pop("_num_ready_batches_reached", None)

    def set_batches_done(self, loader: Any, done: int) -> None:
        """Correct a resumed epoch's count, which is wrong after a change of batch size or ranks."""
        fetcher = self._loop._data_fetcher
        combined = self._loop._combined_loader
        if loader not in combined.flattened:
            return
        limit = combined.limits[combined.flattened.index(loader)]
        # Of several loaders, one decides how long the epoch is.
        if fetcher.length == limit and 0 <= done < limit:
            counts = self._loop.epoch_loop.batch_progress.current
            counts.ready = counts.started = counts.processed = counts.completed = done
            fetcher.fetched = done
