"""torch's private names, behind names of ours. Importing this imports torch."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils.data import _utils, dataloader

#: The function that rebuilds a tensor from a descriptor of shared memory, as a traceback names it.
REBUILD_FROM_DESCRIPTOR = "rebuild_storage_fd"

BaseIterator = dataloader._BaseDataLoaderIter
InlineIterator = dataloader._SingleProcessDataLoaderIter
ProcessIterator = dataloader._MultiProcessingDataLoaderIter


def set_iterator_factory(loader_class: Any, method: Callable[[Any], Any]) -> None:
    """Make a DataLoader subclass get its iterators from `method`."""
    loader_class._get_iterator = method


def forget_iterator(loader: Any) -> None:
    """Make a loader with `persistent_workers` ask for a new iterator."""
    loader._iterator = None


def index_sampler(loader: Any) -> Any:
    """What the loader reads its indices from: its batch sampler if it has one, else its sampler."""
    return loader._index_sampler


def set_batch_sampler(proxy: Any, batches: Iterable[list[Any]]) -> None:
    """Make a proxy of a loader pass these lists, as they are, to `__getitems__`."""
    proxy._index_sampler, proxy._auto_collation = batches, True


def replace_worker_seed(info: Any, read: Callable[[], int]) -> None:
    """Make `get_worker_info().seed` call `read`, in all of this process. It cannot be assigned."""
    type(info).seed = property(lambda _: read())


def replace_worker_dataset(info: Any, dataset: Any) -> None:
    """Set `get_worker_info().dataset`, which is read-only."""
    object.__setattr__(info, "dataset", dataset)


def ignore_dead_workers() -> None:
    """Keep later loaders from raising in the main thread, wherever it is, when a worker dies."""
    _utils.signal_handling._SIGCHLD_handler_set = True


def default_device() -> torch.device | None:
    """This thread's, if any. `torch.get_default_device` may start CUDA, and fails in torch 2.4."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call, unused-ignore]
    for mode in reversed(modes):
        if isinstance(mode, DeviceContext):
            return mode.device
    return None


def has_inherited_cuda() -> bool:
    """Whether this process was forked from one that used CUDA. Any CUDA call then fails."""
    return bool(torch.cuda._is_in_bad_fork())  # type: ignore[no-untyped-call, unused-ignore]


class LoaderIterator(BaseIterator):
    """The base of an iterator that draws the same seeds and indices as torch's own."""

    def start_epoch(self, indices: Iterator[Any]) -> None:
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def fetcher_factory(self) -> Callable[[], Any]:
        """Makes objects whose `fetch(indices)` gives a batch. It does not keep `self` alive."""
        settings = self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        create: Callable[..., Any] = dataloader._DatasetKind.create_fetcher
        return functools.partial(create, self._dataset_kind, *settings)

    def reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)  # type: ignore[no-untyped-call, unused-ignore]
        self.start_epoch(self._sampler_iter)

    _reset = reset  # the loader calls it for each later epoch of persistent workers

    def _next_data(self) -> Any:  # type: ignore[override, unused-ignore]
        batch = self.next_batch()
        pin: Callable[..., Any] = _utils.pin_memory.pin_memory
        return pin(batch, self._pin_memory_device) if self._pin_memory else batch


#: The function in `torch.storage` with which a plain pickle loads a tensor's `torch.save` file.
STORAGE_LOADER = "_load_from_bytes"


def process_group_store() -> Any:
    """The key-value store through which the default process group's ranks met."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


@functools.cache
def data_globals() -> set[str]:
    """The names that `torch.load` takes for data, with one that older releases leave out."""
    from torch._weights_only_unpickler import _get_allowed_globals

    return {*_get_allowed_globals(), "torch.Tensor"}


def safe_globals() -> dict[str, Any]:
    """What `torch.serialization.add_safe_globals` has allowed, by its name in a pickle."""
    from torch._weights_only_unpickler import _get_user_allowed_globals

    allowed: dict[str, Any] = _get_user_allowed_globals()  # type: ignore[no-untyped-call, unused-ignore]
    return allowed


def is_rpc_running() -> bool:
    from torch.distributed import rpc

    return bool(rpc._is_current_rpc_agent_set())  # type: ignore[attr-defined]


def datasets_with_workers() -> list[Any]:
    """The dataset of each iterator whose worker processes are running, a stock loader's too."""
    kinds: list[type] = [BaseIterator]
    for kind in kinds:
        kinds += kind.__subclasses__()
    iterators = [vars(each) for each in gc.get_referrers(*kinds) if type(each) in kinds]
    return [each["_dataset"] for each in iterators if each.get("_shutdown") is False]
