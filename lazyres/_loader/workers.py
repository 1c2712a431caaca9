"""How `lazyres.DataLoader` starts its worker processes.

torch's iterator makes its queues and processes from a multiprocessing context, so it is given a
`WorkerContext`. The queues are those of `channels.py`, and a process runs `run_worker`.
"""

import multiprocessing
import os
import shutil
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from lazyres._formats.shared_rows import Segment
from lazyres._loader import forkserver
from lazyres._loader.channels import ResultQueue, TaskQueue
from lazyres._loader.orphans import Trainer
from lazyres._loader.worker import Job, receive_job, run_worker
from lazyres._objects.pickling import Reduced, WorkerPickle
from lazyres._os.private.multiprocessing import (
    handle_classes,
    take_passed_values,
    watch_passed_handles,
)
from lazyres._os.private.worker_loop import WorkerArguments, shared_copy
from lazyres._os.shared_memory import nameless_file
from lazyres._runtime.errors import warn_once

# A pipe is read in steps of 64 KB, and each step allocates all that is left of the message.
_PIECE_BYTES = 1 << 20

_COPIED_TENSORS = (
    "/dev/shm has too little room for the dataset's tensors, so workers get one copy of the "
    "largest. Call share_memory_() on any tensor whose later changes they must see."
)


class WorkerContext:
    """Serves one iterator, which asks for the queue of results before those of the tasks."""

    def __init__(self, context: Any, workers: int, timeout: float) -> None:
        self._context = context
        self._timeout = timeout
        self._results: ResultQueue | None = None
        #: Each worker takes one, so that the pickle is freed once all have started.
        self._picklers = [_JobPickler()] * workers

    def Queue(self) -> ResultQueue | TaskQueue:
        if self._results is not None:
            return TaskQueue()
        self._results = ResultQueue()
        return self._results

    def Event(self) -> threading.Event:
        return threading.Event()  # a worker learns of the end from its tasks

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "_Worker":
        worker = _Worker(self._context, self._picklers.pop(), target, WorkerArguments.of(args))
        # A timeout is meant for a batch, and the workers' imports may take longer.
        if self._timeout and not self._picklers:
            worker.awaits_all_starts = True
        return worker


class _Worker:
    """Stands for a process of `context`, which it makes in `start`."""

    #: Set on the last worker. Later, torch's pinning thread would be reading the same pipes.
    awaits_all_starts = False

    def __init__(
        self,
        context: Any,
        pickler: "_JobPickler",
        loop: Callable[..., None],
        arguments: WorkerArguments,
    ) -> None:
        self._process: Any = None
        #: Dropped at the start, as it holds the dataset and its pickle.
        self._unstarted = context, pickler, loop, arguments

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def start(self) -> None:
        context, pickler, loop, arguments = self._unstarted
        del self._unstarted
        method = context.get_start_method()
        tasks: TaskQueue = arguments.tasks
        results: ResultQueue = arguments.results
        trainer = Trainer.this_process(uses_forkserver=method == "forkserver")
        reader, writer = multiprocessing.Pipe(duplex=False)
        job = Job(arguments.dataset, arguments.collate, arguments.init)
        pieces: list[bytes] = []

        # `Process.start` waits until a long pickle has been read, which is after the worker's
        # imports, and for ever if the worker dies. So the job follows through the task queue.
        def pickle_job() -> tuple[Any, ...]:
            pieces.extend(pickler.pieces_for_next_worker(job, passed_values))
            return trainer, tasks.worker_end, len(pieces)

        sent_job = job if method == "fork" else Reduced(receive_job, pickle_job)
        with tasks.worker_end, writer:  # closed here, so that the worker's death ends the pipes
            self._process = context.Process(
                target=run_worker,
                args=(loop, arguments.settings(), sent_job, trainer, tasks.worker_end, writer),
            )
            self._process.daemon = True
            if method != "fork":
                passed_values = take_passed_values(self._process)
            if method == "forkserver":
                forkserver.start(self._process)
            else:
                self._process.start()
        results.add_worker(reader, self._process, tasks)
        for piece in pieces:
            tasks.send(piece)
        if self.awaits_all_starts and method != "fork":
            results.await_starts()


class _JobPickler:
    """Pickles a job once for all workers, apart from what each must be handed by the system."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._handles: list[object] = []
        self._is_reusable = False

    def pieces_for_next_worker(self, job: Job, passed_values: object) -> list[bytes]:
        """The first piece is this worker's own. Call this while the worker is being pickled."""
        if not self._is_reusable:
            with watch_passed_handles() as passed:
                pickled = WorkerPickle.of(job, _is_handle)
            # An object's own `__reduce__` may pass a descriptor, which is good for one worker only.
            self._is_reusable = not passed
            self._handles = _within_dev_shm(pickled.left_out)
            starts = range(0, len(pickled.data), _PIECE_BYTES)
            self._pieces = [pickled.data[start : start + _PIECE_BYTES] for start in starts]
        own_piece = bytes(ForkingPickler.dumps((passed_values, self._handles)))
        return [own_piece, *self._pieces]


_HANDLE_CLASSES = (torch.UntypedStorage, Segment, *handle_classes())


def _is_handle(value: Any) -> bool:
    """Whether each pickle of it passes a descriptor, or counts as one reference."""
    if issubclass(type(value), torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_cpu
    return issubclass(type(value), _HANDLE_CLASSES)


def _within_dev_shm(handles: list[Any]) -> list[Any]:
    """torch moves the dataset's tensors to /dev/shm. Copy those that do not fit elsewhere.

    The smallest stay, since a program may count on workers seeing it change one, such as an epoch.
    """
    if sys.platform == "linux":
        free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
        room = free // 2  # other ranks may be doing the same
        handles = handles.copy()
        moving = [index for index, handle in enumerate(handles) if _would_move(handle)]
        for index in sorted(moving, key=lambda index: handles[index].nbytes()):
            room -= handles[index].nbytes()
            if room < 0:
                warn_once(_COPIED_TENSORS)
                with nameless_file("lazyres-dataset") as file:
                    handles[index] = shared_copy(handles[index], file.fileno())
    return handles


def _would_move(handle: object) -> bool:
    if type(handle) is not torch.UntypedStorage or handle.device.type != "cpu":
        return False
    return handle.nbytes() > 0 and not handle.is_shared()
