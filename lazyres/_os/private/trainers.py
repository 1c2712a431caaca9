"""The private parts of Accelerate and Lightning, which offer a loader no hooks.

Neither is imported here. Each is found in `sys.modules`, or on the stack of the code that it calls.
"""

import copy
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.utils import data

from lazyres._stored import stored

_ACCELERATE_MODULE = "accelerate.data_loader"
#: The functions in that module that rebuild a loader.
_ACCELERATE_BUILDERS = ("prepare_data_loader", "skip_first_batches")


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Yield each frame of this thread's stack with the name of its module, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        yield str(frame.f_globals.get("__name__")), frame


# Accelerate


@dataclasses.dataclass
class AccelerateRebuild:
    """One call of `prepare` or `skip_first_batches`."""

    #: The loader that was passed, or the one inside it if it was prepared already.
    original: Any
    #: The stock loader that Accelerate has made of it.
    stock: Any
    #: Accelerate's object around `stock`, which the user gets. None if they get the loader itself.
    wrapper: Any


def intercept_accelerate(replace: Callable[[AccelerateRebuild], Any]) -> None:
    """Make Accelerate use what `replace` returns, in the place of each loader that it builds."""
    module: Any = sys.modules.get(_ACCELERATE_MODULE)
    if getattr(module, "DataLoader", None) is not data.DataLoader:
        return  # Accelerate is not imported, or it is intercepted already

    def make_loader(*args: Any, **kwargs: Any) -> Any:
        stock = data.DataLoader(*args, **kwargs)
        if sys._getframe(1).f_code.co_name not in _ACCELERATE_BUILDERS:
            return stock  # for a wrapper, and so `init_wrapper` replaces it
        return replace(AccelerateRebuild(_loader_passed_to_accelerate(), stock, wrapper=None))

    original_init = module.DataLoaderAdapter.__init__

    @functools.wraps(original_init)
    def init_wrapper(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original_init(wrapper, *args, **kwargs)
        original = _loader_passed_to_accelerate()
        rebuild = AccelerateRebuild(original, wrapper.base_dataloader, wrapper)
        wrapper.base_dataloader = replace(rebuild)

    module.DataLoader = make_loader
    module.DataLoaderAdapter.__init__ = init_wrapper


def _loader_passed_to_accelerate() -> Any:
    for module, frame in _callers():
        if module == _ACCELERATE_MODULE and frame.f_code.co_name in _ACCELERATE_BUILDERS:
            loader = frame.f_locals["dataloader"]
            return getattr(loader, "base_dataloader", loader)
    return None


def change_wrapper_class(wrapper: object, kind: type) -> None:
    """A wrapper's own `__class__` is a property, which shows the class of the loader inside."""
    vars(object)["__class__"].__set__(wrapper, kind)


def is_prepared(wrapper: object) -> bool:
    """False for the wrapper that only skips the first batches of a stream."""
    return not isinstance(wrapper, sys.modules[_ACCELERATE_MODULE].SkipDataLoader)


def is_dispatcher(wrapper: object) -> bool:
    """Whether rank 0 reads all batches, and sends the other ranks theirs."""
    return isinstance(wrapper, sys.modules[_ACCELERATE_MODULE].DataLoaderDispatcher)


@dataclasses.dataclass
class SamplerWrappers:
    """What Accelerate has put around a batch sampler."""

    skipped_batches: int | None = None
    #: The `BatchSamplerShard` that picks this rank's batches.
    shard: Any = None


def wrappers_around(sampler: Any) -> SamplerWrappers:
    module = sys.modules[_ACCELERATE_MODULE]
    wrappers = SamplerWrappers()
    while isinstance(sampler, module.SkipBatchSampler):
        wrappers.skipped_batches = (wrappers.skipped_batches or 0) + sampler.skip_batches
        sampler = sampler.batch_sampler
    if isinstance(sampler, module.BatchSamplerShard):
        wrappers.shard = sampler
    return wrappers


@stored
def select_batches(
    shard: Any, are_indivisible: bool, batches: Iterator[list[Any]]
) -> Iterator[list[Any]]:
    """Yield what `shard` picks from these batches. It may not cut or fill indivisible ones."""
    shard = copy.copy(shard)
    if are_indivisible:
        shard.batch_size = None
    shard.batch_sampler = _GivenBatches(batches, shard.batch_size)
    yield from shard


@dataclasses.dataclass
class _GivenBatches:
    """As much of a batch sampler as a `BatchSamplerShard` uses."""

    batches: Iterator[list[Any]]
    batch_size: int | None

    def __iter__(self) -> Iterator[list[Any]]:
        return self.batches


# Lightning and Fabric


def loader_being_rebuilt() -> Any:
    """Return the user's loader, if Lightning or Fabric is calling its class to put in a sampler."""
    for module, frame in _callers():
        is_rebuilding = frame.f_code.co_name == "_reinstantiate_wrapped_cls"
        if is_rebuilding and module.endswith("fabric.utilities.data"):
            return frame.f_locals["orig_object"]
    return None


def is_called_by_fabric() -> bool:
    """Whether Fabric's wrapper of a loader is asking for an iterator."""
    for module, frame in _callers():
        if module.endswith("fabric.wrappers") and frame.f_code.co_name == "__iter__":
            return True
    return False


def calling_fit_loop() -> "FitLoop | None":
    """Return the loop that is asking its training loader for an iterator or a state, if any."""
    is_through_its_loaders = False  # and not from a callback that uses a loader of its own
    for module, frame in _callers():
        if module.endswith(".utilities.combined_loader"):
            is_through_its_loaders = True
        elif is_through_its_loaders and module.endswith(".loops.fit_loop"):
            loop = frame.f_locals["self"]
            return FitLoop(loop) if loop.trainer.training else None  # it also runs validation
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
    def _batch_counts(self) -> Any:
        """How many of this epoch's batches are ready, started, processed and completed."""
        return self._loop.epoch_loop.batch_progress.current

    @property
    def is_at_first_batch(self) -> bool:
        return not self._batch_counts.ready

    @property
    def is_in_step(self) -> bool:
        return bool(self._batch_counts.ready > self._batch_counts.processed)

    @property
    def reads_ahead(self) -> bool:
        """Whether it fetches a batch early, to see the end of loaders that have no length."""
        fetcher = self._loop._data_fetcher
        return fetcher.length is None and bool(getattr(fetcher, "prefetch_batches", 0))

    def take_unloaded_state(self, loader: object) -> Any:
        """Return the loader's state from the checkpoint, once, if Lightning has not loaded it.

        `estimated_stepping_batches` sets the loaders up before the checkpoint's loops are restored,
        and after that nothing loads their states.
        """
        loop = self._loop
        loop.trainer._checkpoint_connector.restore_loops()  # does nothing if they are restored
        states = list(loop._combined_loader_states_to_load)
        stateful = [each for each in loop._combined_loader.flattened if _is_stateful(each)]
        if not loop.restarting or len(states) != len(stateful) or loader not in stateful:
            return None
        place = stateful.index(loader)
        state = states[place]
        states[place] = None
        loop._combined_loader_states_to_load = states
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
        """Until `resume_counting`, let only a batch that was marked as the last end the epoch.

        A job that stopped in the middle of an epoch and goes on with twice the ranks has had as
        many batches as an epoch then holds. Lightning would not ask for another.
        """
        epoch_loop = self._loop.epoch_loop
        is_last_batch = functools.partial(getattr, epoch_loop.batch_progress, "is_last_batch")
        epoch_loop._num_ready_batches_reached = is_last_batch

    def resume_counting(self) -> None:
        vars(self._loop.epoch_loop).pop("_num_ready_batches_reached", None)

    def set_batches_done(self, loader: object, done: int) -> None:
        """Correct a resumed epoch's count, which is wrong after a change of batch size or ranks."""
        fetcher = self._loop._data_fetcher
        combined = self._loop._combined_loader
        if loader not in combined.flattened:
            return
        limit = combined.limits[combined.flattened.index(loader)]
        decides_epochs_length = fetcher.length == limit  # of several loaders, only one does
        if decides_epochs_length and 0 <= done < limit:
            counts = self._batch_counts
            counts.ready = counts.started = counts.processed = counts.completed = done
            fetcher.fetched = done


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
