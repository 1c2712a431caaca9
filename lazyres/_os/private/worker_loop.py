"""The private parts of torch's loop in a worker process. Importing this imports torch."""

import os
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.utils.data
from torch._utils import ExceptionWrapper
from torch.utils.data import _utils, dataloader

from lazyres._os.private.torch import Fetcher


class WorkerArguments(NamedTuple):
    """The arguments of the loop, in their order."""

    kind: int
    #: From torch 2.14, in a list.
    dataset: Any
    tasks: Any
    results: Any
    done: Any
    is_batched: bool
    collate: Any
    drop_last: bool
    base_seed: int
    init: Any
    number: int
    others: tuple[Any, ...]

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> "WorkerArguments":
        named = len(cls._fields) - 1
        return cls._make((*arguments[:named], arguments[named:]))

    def settings(self) -> "WorkerArguments":
        """Return the plain values only."""
        return self._replace(
            dataset=None, tasks=None, results=None, done=None, collate=None, init=None
        )

    def is_stream(self) -> bool:
        return self.kind == dataloader._DatasetKind.Iterable

    def pass_to(self, loop: Callable[..., None]) -> None:
        loop(*self[:-1], *self.others)


def create_fetcher(*settings: Any) -> Fetcher:
    create: Callable[..., Fetcher] = dataloader._DatasetKind.create_fetcher
    return create(*settings)


def replace_fetchers(create: Callable[..., Fetcher]) -> None:
    """Have the loop call `create(kind, dataset, is_batched, collate, drop_last)` for each epoch.

    A loader inside the dataset is not affected, as it finds the name in another module.
    """
    kinds = dataloader._DatasetKind
    replacement = types.SimpleNamespace(
        Map=kinds.Map, Iterable=kinds.Iterable, create_fetcher=create
    )
    vars(torch.utils.data)["_DatasetKind"] = replacement


def replace_worker_info(info: Any) -> None:
    """Set what `get_worker_info()` returns."""
    _utils.worker._worker_info = info


def shared_copy(storage: torch.UntypedStorage, descriptor: int) -> torch.UntypedStorage:
    """Copy a storage into an empty file. torch then passes that file to a worker."""
    os.ftruncate(descriptor, storage.nbytes())
    kind: Any = torch.UntypedStorage
    copy: torch.UntypedStorage = kind._new_shared_fd_cpu(descriptor, storage.nbytes())
    copy.copy_(storage)
    return copy


class FailedBatch(ExceptionWrapper):
    """In the place of a batch, this makes the iterator raise `make_error(text)` at that batch."""

    def __init__(self, make_error: Callable[[str], BaseException], text: str) -> None:
        self._make_error = make_error
        self._text = text

    def reraise(self) -> None:
        raise self._make_error(self._text)
