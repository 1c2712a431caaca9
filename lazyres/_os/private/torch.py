"""torch's private names, behind names of ours. Importing this imports torch."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._device import DeviceContext
from torch.utils.data import DataLoader, _utils, dataloader

#: The function that rebuilds a tensor from a descriptor of shared memory, as a traceback names it.
REBUILD_FROM_DESCRIPTOR = "rebuild_storage_fd"
#: The function in `torch.storage` with which a plain pickle loads a tensor's `torch.save` file.
STORAGE_LOADER = "_load_from_bytes"

_is_profiling = torch._C._autograd._profiler_enabled

BaseIterator = dataloader._BaseDataLoaderIter


# The loader and its iterators


class Fetcher(Protocol):
    """torch's object that loads and collates a batch."""

    def fetch(self, indices: Any, /) -> Any: ...


class StockInlineIterator(dataloader._SingleProcessDataLoaderIter):
    """torch's own, except that only the sampler can end an epoch of a map-style dataset."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)  # type: ignore[no-untyped-call, unused-ignore]
        if self._dataset_kind == dataloader._DatasetKind.Map:
            self._dataset_fetcher: Fetcher = _FetcherWithoutStop(self._dataset_fetcher)


class _FetcherWithoutStop:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def fetch(self, indices: Any) -> Any:
        try:
            return self._fetcher.fetch(indices)
        except StopIteration as error:
            message = "A sample raised StopIteration, which would end the epoch early."
            raise RuntimeError(message) from error


class StockProcessIterator(dataloader._MultiProcessingDataLoaderIter):
    def after_workers_ended(self) -> None:
        """For a subclass. It may be called more than once."""

    def _shutdown_workers(self) -> None:
        super()._shutdown_workers()  # type: ignore[no-untyped-call, unused-ignore]
        self.after_workers_ended()


class CustomIterator(BaseIterator):
    """The base of an iterator that draws the same seeds and indices as torch's own.

    A subclass writes `start_epoch` and `next_batch`, and calls `reset` for its first epoch.
    """

    def start_epoch(self, indices: Iterator[Any]) -> None:
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def fetcher_factory(self) -> Callable[[], Fetcher]:
        """Return a function that makes fetchers. It does not keep this iterator alive."""
        create: Callable[..., Fetcher] = dataloader._DatasetKind.create_fetcher
        settings = (self._dataset, self._auto_collation, self._collate_fn, self._drop_last)
        return functools.partial(create, self._dataset_kind, *settings)

    def reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)  # type: ignore[no-untyped-call, unused-ignore]
        self.start_epoch(self._sampler_iter)

    _reset = reset  # the loader calls this for each later epoch of persistent workers

    def _next_data(self) -> Any:  # type: ignore[override, unused-ignore]
        batch = self.next_batch()
        if not self._pin_memory:
            return batch
        pin: Callable[..., Any] = _utils.pin_memory.pin_memory
        return pin(batch, self._pin_memory_device)


class IteratorMixin(BaseIterator):
    """Lets an iterator change what it sends for each item of its sampler, and saves it time."""

    def wrap_request(self, indices: Any) -> Any:
        raise NotImplementedError

    def _next_index(self) -> Any:
        return self.wrap_request(next(self._sampler_iter))

    def __next__(self) -> Any:
        # torch's own also checks a stream's stated length, and marks the call for the profiler.
        # That mark takes as long as a small batch, even with no profiler to read it.
        if self._IterableDataset_len_called is not None or _is_profiling():
            return super().__next__()
        batch = self._next_data()  # type: ignore[no-untyped-call, var-annotated, unused-ignore]
        self._num_yielded += 1
        return batch


def set_iterator_factory(loader_class: Any, method: Callable[[Any], BaseIterator]) -> None:
    """Make a DataLoader subclass get its iterators from `method`."""
    loader_class._get_iterator = method


def forget_iterator(loader: DataLoader[Any]) -> None:
    """Make a loader with `persistent_workers` ask for a new iterator."""
    loader._iterator = None


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the loader's batch sampler if it has one, and otherwise its sampler."""
    return loader._index_sampler


def set_batch_sampler(proxy: Any, batches: Iterable[list[Any]]) -> None:
    """Make a proxy of a loader pass these lists, as they are, to `__getitems__`."""
    proxy._index_sampler = batches
    proxy._auto_collation = True


def datasets_with_workers() -> list[Any]:
    """Return the dataset of each iterator whose worker processes are running, of any loader."""
    kinds: list[type] = [BaseIterator]
    for kind in kinds:  # the list grows, so this reaches subclasses at any depth
        kinds += kind.__subclasses__()
    datasets = []
    for referrer in gc.get_referrers(*kinds):  # each instance refers to its class
        if type(referrer) in kinds and vars(referrer).get("_shutdown") is False:
            datasets.append(vars(referrer)["_dataset"])
    return datasets


# Workers


def replace_worker_seed(info: Any, read: Callable[[], int]) -> None:
    """Make `get_worker_info().seed`, which is read-only, call `read` in all of this process."""
    type(info).seed = property(lambda _: read())


def replace_worker_dataset(info: object, dataset: object) -> None:
    """Set `get_worker_info().dataset`, which is read-only."""
    object.__setattr__(info, "dataset", dataset)


def ignore_dead_workers() -> None:
    """Keep later loaders from raising in the main thread, wherever it is, when a worker dies."""
    _utils.signal_handling._SIGCHLD_handler_set = True


# Collating


def replace_shared_allocator(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Call `allocate(size)` wherever this process would make a storage in /dev/shm to collate into.

    `default_collate` does that in a worker, and so do its many copies, such as PyG's.
    """

    def new_shared(size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
        if torch.device(device).type == "cpu":
            return allocate(size)
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def collates_as_shipped() -> bool:
    """Whether the user has left `default_collate` alone for tensors, arrays and containers."""
    functions = _utils.collate.default_collate_fn_map
    if any(issubclass(container, tuple(functions)) for container in (tuple, list, dict)):
        return False
    return (
        functions.get(torch.Tensor) is _utils.collate.collate_tensor_fn
        and functions.get(np.ndarray) is _utils.collate.collate_numpy_array_fn
    )


def default_collate_with(
    samples: list[Any], kind: type, collate: Callable[[list[Any]], Any]
) -> Any:
    """Like `default_collate`, with `collate` for the values where the first sample has a `kind`."""
    functions = dict(_utils.collate.default_collate_fn_map)
    functions[kind] = lambda values, collate_fn_map: collate(values)
    return _utils.collate.collate(samples, collate_fn_map=functions)


# Devices


def default_device() -> torch.device | None:
    """Return this thread's default device, if it has one.

    `torch.get_default_device` may start CUDA, and fails in torch 2.4.
    """
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call, unused-ignore]
    for mode in reversed(modes):
        if isinstance(mode, DeviceContext):
            return mode.device
    return None


def has_inherited_cuda() -> bool:
    """Whether this process was forked from one that used CUDA. Any CUDA call then fails."""
    return bool(torch.cuda._is_in_bad_fork())  # type: ignore[no-untyped-call, unused-ignore]


# `torch.load`


@functools.cache
def data_globals() -> set[str]:
    """Return the names that `torch.load` takes for data, with one that older releases leave out."""
    from torch._weights_only_unpickler import _get_allowed_globals

    return {*_get_allowed_globals(), "torch.Tensor"}


def safe_globals() -> dict[str, Any]:
    """Return what `torch.serialization.add_safe_globals` has allowed, by its name in a pickle."""
    from torch._weights_only_unpickler import _get_user_allowed_globals

    allowed: dict[str, Any] = _get_user_allowed_globals()  # type: ignore[no-untyped-call, unused-ignore]
    return allowed


# `torch.distributed`


def process_group_store() -> Any:
    """Return the key-value store through which the default process group's ranks met."""
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def is_rpc_running() -> bool:
    from torch.distributed import rpc

    return bool(rpc._is_current_rpc_agent_set())  # type: ignore[attr-defined]
