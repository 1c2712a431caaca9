"""Where Accelerate builds a stock loader in the place of a user's. This does not import it."""

import copy
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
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
