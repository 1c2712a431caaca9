"""Lightning's loops, which offer a loader no hooks. This does not import it.

Where Accelerate builds a stock loader in the place of a user's. This does not import it.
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

_MODULE = "accelerate.data_loader"
_BUILDERS = "prepare_data_loader", "skip_first_batches"


@dataclasses.dataclass
class Rebuilding:
    """One call of `prepare` or `skip_first_batches`."""

    #: The loader that was passed, or the one inside it if it was prepared already.
    original: Any
    #: The stock loader that Accelerate has made of it.
    stock: Any
    #: Accelerate's object around that, which the user gets. None if they get the loader itself.
    wrapper: Any


def intercept(replace: Callable[[Rebuilding], Any]) -> None:
    """From now on Accelerate uses what `replace` returns, in the place of each stock loader."""
    module: Any = sys.modules.get(_MODULE)
    if getattr(module, "DataLoader", None) is not data.DataLoader:
        return  # it is not imported, or this has been done

    def make_loader(*args: Any, **kwargs: Any) -> Any:
        stock = data.DataLoader(*args, **kwargs)
        if sys._getframe(1).f_code.co_name in _BUILDERS:
            return replace(Rebuilding(_original(), stock, None))
        return stock

    init = module.DataLoaderAdapter.__init__

    @functools.wraps(init)
    def init_wrapper(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        init(wrapper, *args, **kwargs)
        wrapper.base_dataloader = replace(Rebuilding(_original(), wrapper.base_dataloader, wrapper))

    module.DataLoader = make_loader
    module.DataLoaderAdapter.__init__ = init_wrapper


def _original() -> Any:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == _MODULE and frame.f_code.co_name in _BUILDERS:
            loader = frame.f_locals["dataloader"]
            return getattr(loader, "base_dataloader", loader)
    return None


def change_class(wrapper: Any, kind: type) -> None:
    """Its own `__class__` is a property, which shows the class of the loader inside."""
    vars(object)["__class__"].__set__(wrapper, kind)


def is_prepared(wrapper: Any) -> bool:
    """False for the one that only skips batches of a stream."""
    return not isinstance(wrapper, sys.modules[_MODULE].SkipDataLoader)


def is_dispatcher(wrapper: Any) -> bool:
    """Whether rank 0 reads all batches, and sends the others theirs."""
    return isinstance(wrapper, sys.modules[_MODULE].DataLoaderDispatcher)


@dataclasses.dataclass
class Layers:
    """What Accelerate has put around a batch sampler."""

    skipped_batches: int | None = None
    #: The `BatchSamplerShard` that picks this rank's batches.
    shard: Any = None


def layers_of(sampler: Any) -> Layers:
    module = sys.modules[_MODULE]
    layers = Layers()
    while isinstance(sampler, module.SkipBatchSampler):
        layers.skipped_batches = (layers.skipped_batches or 0) + sampler.skip_batches
        sampler = sampler.batch_sampler
    if isinstance(sampler, module.BatchSamplerShard):
        layers.shard = sampler
    return layers


@dataclasses.dataclass
class _Batches:
    batches: Iterator[list[Any]]
    batch_size: int | None

    def __iter__(self) -> Iterator[list[Any]]:
        return self.batches


def select(shard: Any, are_whole: bool, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """What `shard` picks from these batches. With `are_whole` it may not cut or fill them."""
    shard = copy.copy(shard)
    if are_whole:
        shard.batch_size = None
    shard.batch_sampler = _Batches(batches, shard.batch_size)
    yield from shard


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
