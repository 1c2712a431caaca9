"""The queues between the training process and its workers, with the methods that torch calls.

Each worker has a pipe for its tasks and one for its results. multiprocessing's queues would share
one pipe under a lock. Such locks take room in /dev/shm, and a worker that is killed while it writes
leaves half a message, for whose rest the training loop waits for ever.
"""

import collections
import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
import weakref
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

from lazyres._loader.batch_pickler import pickled_in_band
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._runtime.scopes import process_local

if sys.platform == "win32":
    Connection = connection.PipeConnection
else:
    Connection = connection.Connection

# The pickle of the None with which torch tells a worker to end.
_LAST_TASK = pickled_in_band(None)
#: A worker's first message, once it has done its imports and loaded the dataset.
STARTED = b""
# After this long, a worker that has not started is left to the loader's `timeout`.
_LONGEST_START_SECONDS = 300
# A dying process closes its pipes a moment before it counts as dead.
_DEATH_POLL_SECONDS = 0.05


class Sender:
    """Writes to a pipe on a thread, so that `put` never waits for the reader."""

    def __init__(self, pipe: Connection) -> None:
        self._pid = os.getpid()
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_write_all, args=(self._messages, pipe), name="lazyres-sender", daemon=True
        )
        self._finish = weakref.finalize(self, self._messages.put, None)
        self._finish.atexit = False

    def put(self, value: object) -> None:
        # torch would pass an index that is a tensor by a descriptor, which a skipped task leaks.
        self.send(pickled_in_band(value))

    def send(self, message: bytes) -> None:
        # The thread starts this late so that the workers are forked from a process without it.
        # A fork may collect its parent's iterator, and must not tell the parent's workers to end.
        if self._thread.ident is None and self._pid == os.getpid():
            self._thread.start()
        self._messages.put(message)

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._finish()

    def cancel_join_thread(self) -> None:
        """Nothing waits for the thread."""


def _write_all(messages: queue.SimpleQueue[bytes | None], pipe: Connection) -> None:
    if sys.platform != "win32":  # the program may have restored this signal's default action
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    with pipe, contextlib.suppress(OSError):  # the reader has ended
        for message in iter(messages.get, None):
            pipe.send_bytes(message)


class TaskQueue(Sender):
    """One worker's tasks, in the training process."""

    def __init__(self) -> None:
        self.worker_end, own_end = multiprocessing.Pipe(duplex=False)
        super().__init__(own_end)
        self.has_ended = False
        _queues_to_end_at_exit().add(self)

    def put(self, value: object) -> None:
        if value is None:
            self.has_ended = True
        super().put(value)


@process_local
def _queues_to_end_at_exit() -> weakref.WeakSet[TaskQueue]:
    call_at_exit(_end_queues)
    return weakref.WeakSet()


def _end_queues() -> None:
    """multiprocessing only sends SIGTERM, and then waits. A worker's own handler may outlive that.

    One that calls `sys.exit` inside a sample does, since that is an error like any other.
    """
    for tasks in list(_queues_to_end_at_exit()):
        if tasks.is_running():
            tasks.put(None)


class TaskReceiver:
    """The same in the worker. It is also torch's event that tells the worker to skip the rest."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._arrived: collections.deque[bytes] = collections.deque()
        self._has_ended = False

    def get(self, timeout: float) -> Any:
        try:
            while not self._has_ended and self._pipe.poll(0 if self._arrived else timeout):
                self._arrived.append(self._pipe.recv_bytes())
                self._has_ended = self._arrived[-1] == _LAST_TASK
        except (EOFError, OSError):  # the training process has died
            self._has_ended = True
        if self._has_ended:
            return None
        if not self._arrived:
            raise queue.Empty
        return pickle.loads(self._arrived.popleft())

    def is_set(self) -> bool:
        return self._has_ended


class ResultQueue:
    """The results of all workers, in the training process."""

    def __init__(self) -> None:
        self._own_reader, self._own_writer = multiprocessing.Pipe(duplex=False)
        self._workers: dict[Connection, tuple[BaseProcess, TaskQueue]] = {}
        self._ready: list[Any] = []
        #: Workers whose pipe has ended before they were told to end.
        self._dying: list[BaseProcess] = []

    def add_worker(self, pipe: Connection, process: BaseProcess, tasks: TaskQueue) -> None:
        self._workers[pipe] = process, tasks

    def await_starts(self) -> None:
        """Return once each worker has started or died."""
        deadline = time.monotonic() + _LONGEST_START_SECONDS
        for pipe in self._workers:
            connection.wait([pipe], max(deadline - time.monotonic(), 0))

    def get(self, timeout: float) -> Any:
        """Raises `Empty` early once a worker has died, since torch then looks for dead ones."""
        deadline = time.monotonic() + timeout
        while True:
            if not self._ready:
                self._wait(deadline)
            pipe = self._ready.pop()
            try:
                message = pipe.recv_bytes()
            except (EOFError, OSError):
                process, tasks = self._workers.pop(pipe)
                pipe.close()
                if not tasks.has_ended:
                    self._dying.append(process)
            else:
                if message != STARTED:
                    return pickle.loads(message)

    def _wait(self, deadline: float) -> None:
        while True:
            seconds = deadline - time.monotonic()
            if self._dying:
                seconds = min(seconds, _DEATH_POLL_SECONDS)
            self._ready = connection.wait([self._own_reader, *self._workers], max(seconds, 0))
            if self._ready:
                return
            if self._dying and not self._dying[0].is_alive():
                del self._dying[0]
                raise queue.Empty
            if time.monotonic() >= deadline:
                raise queue.Empty

    def put(self, value: object) -> None:
        """torch wakes its pinning thread with this."""
        self._own_writer.send(value)

    def close(self) -> None:
        for pipe in (self._own_reader, self._own_writer, *self._workers):
            pipe.close()

    def cancel_join_thread(self) -> None:
        """There is no thread."""
