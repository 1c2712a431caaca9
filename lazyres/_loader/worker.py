"""What a worker process of `lazyres.DataLoader` runs: torch's loop, with every error caught.

torch's own handling loses an error that is no `Exception`, one whose class has no pickle, and one
from `__iter__` in a later epoch. So the loop gets a `FailedBatch` in the place of any error.
"""

import functools
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from lazyres._loader.channels import STARTED, Connection, Sender, TaskReceiver
from lazyres._loader.orphans import Interrupted, Trainer, end_with, interruptible
from lazyres._loader.report import Collate
from lazyres._objects.pickling import WorkerPickle
from lazyres._os.private.multiprocessing import restore_passed_values
from lazyres._os.private.torch import Fetcher
from lazyres._os.private.worker_loop import (
    FailedBatch,
    WorkerArguments,
    create_fetcher,
    replace_fetchers,
)
from lazyres._runtime.errors import ErrorFactory, add_note
from lazyres._runtime.scopes import keep_worker_info


class Job(NamedTuple):
    """The user's objects. They go into one pickle, as they may share parts."""

    dataset: Any
    collate: Collate | None
    init: Callable[[int], None] | None
    #: Only in a spawned worker: its values of `PassedToChildren`, and why it has no dataset.
    passed_values: dict[Hashable, Any] | None = None
    error: BaseException | None = None


def receive_job(trainer: Trainer, tasks: Connection, piece_count: int) -> Job:
    """Load a spawned worker's job. This runs while its process is unpickled."""
    end_with(trainer)
    try:
        own_piece = tasks.recv_bytes()
        data = b"".join(tasks.recv_bytes() for _ in range(piece_count - 1))
    except (EOFError, OSError):  # the training process has died
        sys.exit()
    try:
        passed_values, handles = pickle.loads(own_piece)
        job: Job = WorkerPickle(data, handles).load()
    except BaseException as error:
        add_note(error, "while a worker unpickled the dataset, collate_fn and worker_init_fn")
        return Job([None], None, None, error=error)  # a list suits every release of torch
    return job._replace(passed_values=passed_values)


def run_worker(
    loop: Callable[..., None],
    settings: WorkerArguments,
    job: Job,
    trainer: Trainer,
    tasks: Connection,
    results: Connection,
) -> None:
    end_with(trainer)
    restore_passed_values(job.passed_values or {})
    guard = _ErrorGuard(job, settings)
    replace_fetchers(guard.start_epoch)
    receiver = TaskReceiver(tasks)
    sender = Sender(results)
    sender.send(STARTED)  # which starts its thread, before samples take all that the system allows
    arguments = settings._replace(
        dataset=job.dataset,
        collate=job.collate,
        init=guard.init_worker,
        tasks=receiver,
        done=receiver,
        results=sender,
    )
    with interruptible():
        arguments.pass_to(loop)


def unpickling_error(arguments: tuple[object, ...]) -> BaseException | None:
    """If these are the arguments of `run_worker`, return the error that a first batch would be."""
    return next((job.error for job in arguments if type(job) is Job), None)


class _ErrorGuard:
    """Calls the user's code for torch's loop, and is its fetcher."""

    def __init__(self, job: Job, settings: WorkerArguments) -> None:
        self._pid = os.getpid()
        self._init = job.init
        self._number = settings.number
        self._is_stream = settings.is_stream()
        self._start_failure = None if job.error is None else self._failure(job.error)
        #: The epoch's fetcher, or why it has none. None once a stream has reported why.
        self._fetcher: Fetcher | FailedBatch | None = None

    def init_worker(self, number: int) -> None:
        keep_worker_info()  # for the user's own calls at exit
        try:
            if self._init is not None:
                self._init(number)
        except BaseException as error:
            self._start_failure = self._failure(error)

    def start_epoch(
        self, kind: int, dataset: Any, is_batched: bool, collate: Collate, drop_last: bool
    ) -> Fetcher:
        self._fetcher = self._start_failure
        if self._is_stream:
            collate = functools.partial(_collate_without_stopping, collate)
        try:
            if self._fetcher is None:
                self._fetcher = create_fetcher(kind, dataset, is_batched, collate, drop_last)
        except BaseException as error:
            self._fetcher = self._failure(error)
        return self

    def fetch(self, indices: Any) -> Any:
        fetcher = self._fetcher
        if fetcher is None:
            raise StopIteration
        if isinstance(fetcher, FailedBatch):
            if self._is_stream:  # or a loop that skips errors would never end
                self._fetcher = None
            return fetcher
        try:
            return fetcher.fetch(indices)
        except BaseException as error:
            if self._is_stream and isinstance(error, StopIteration):
                raise
            return self._failure(error)

    def _failure(self, error: BaseException) -> FailedBatch:
        is_datasets_own_fork = os.getpid() != self._pid  # whose `sys.exit` must end it
        if isinstance(error, Interrupted) or is_datasets_own_fork:
            raise error
        try:
            trace = "".join(traceback.format_exception(error))
        except Exception:  # its `__getattr__` may raise anything for `__notes__`
            trace = "".join(traceback.format_tb(error.__traceback__))
        heading = f"Caught {type(error).__name__} in DataLoader worker process {self._number}."
        return FailedBatch(ErrorFactory.of(error), f"{heading}\nOriginal {trace}")


def _collate_without_stopping(collate: Collate, samples: Any) -> Any:
    try:
        return collate(samples)
    except StopIteration as error:
        message = "collate_fn raised StopIteration, which would end the stream early."
        raise RuntimeError(message) from error
