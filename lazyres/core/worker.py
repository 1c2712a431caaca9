"""Who is running: this process, a thread worker in it, or a thread.

Each is a `Scope`: the key that values are cached under, and the lifetime that ends them. torch's
worker id cannot be that key, since worker 0 of every epoch, loader and rank has the same one.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import logging
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from lazyres.core.cell import Cell

T = TypeVar("T")

logger = logging.getLogger("lazyres")

_MADV_WIPEONFORK = 18  # Linux 4.14; the mmap module has no name for it


def _page_wiped_on_fork() -> mmap.mmap | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
            page.madvise(_MADV_WIPEONFORK)
            return page
    return None


# A fork from C skips Python's hooks, and getpid() costs several times a field's whole read. So two
# words live in a page that the kernel zeroes in every child. Without such a page they stay zero,
# which sends each read through the pid check.
_page = _page_wiped_on_fork()
_words = bytearray(16) if _page is None else _page
_unforked = ctypes.c_int64.from_buffer(_words, 0)
#: `Process.generation` while every thread of this process is the same worker, else 0.
stamp = ctypes.c_int64.from_buffer(_words, 8)

_serials = itertools.count()


class Held(Generic[T]):
    """A value and the duty to clean it up: once, and only in the process that made it."""

    def __init__(
        self, value: T, cleanup: Callable[[], object] | None, scope: Scope, borrowed: bool = False
    ) -> None:
        self.value, self.process, self.serial = value, scope.process, next(_serials)
        #: An assigned value may be in use elsewhere, so only an explicit `close` cleans it up.
        self.is_borrowed = borrowed
        self._cleanups = [] if cleanup is None else [cleanup]
        scope.held[self.serial] = self

    def release(self) -> None:
        if self.is_borrowed or self.process is not current_process():
            return
        try:
            cleanup = self._cleanups.pop()  # atomic: of two racing threads, one cleans up
        except IndexError:
            return
        cleanup()


def release_all(values: Iterable[Held[Any]]) -> list[Exception]:
    """Release newest first, since a value may rest on an older one. Returns what failed."""
    errors = []
    for held in sorted(values, key=lambda held: -held.serial):
        try:
            held.release()
        except Exception as error:
            logger.debug("Releasing a %s failed", type(held.value).__name__, exc_info=True)
            errors.append(error)
    return errors


class Scope:
    """A lifetime. It knows its values weakly: their owners keep them alive."""

    def __init__(self, process: Process, worker_id: int | None = None) -> None:
        self.process = process
        self.worker_id = worker_id
        self.held: weakref.WeakValueDictionary[int, Held[Any]] = weakref.WeakValueDictionary()
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        #: Bookkeeping that pools and shared values keep for each worker.
        self.state: dict[Hashable, Any] = {}
        process.scopes[self] = None

    def values(self) -> list[Held[Any]]:
        return [held for ref in self.held.valuerefs() if (held := ref()) is not None]

    def end(self) -> None:
        if self.process is current_process():
            release_all(self.values())
            with self.process.lock:
                cells = list(self.cells)
            for cell in cells:
                cell.forget(self)
            self.process.scopes.pop(self, None)


class Process(Scope):
    """The scope of a process, with the state that a fork must not carry over."""

    def __init__(self, generation: int) -> None:
        self.scopes: dict[Scope, None] = {}
        super().__init__(self)
        self.pid = os.getpid()
        self.generation = generation
        #: For bookkeeping only. Reentrant, because the garbage collector releases values.
        self.lock = threading.RLock()
        #: The parent's values, until the first build here has looked through them.
        self.inherited: list[Held[Any]] = []
        self.thread_workers = 0
        self.is_frozen = False
        self.local: threading.local | None = None
        self._finalizer: Any = None

    def publish(self) -> None:
        if _page is not None:
            _unforked.value = 1
            stamp.value = 0 if self.thread_workers else self.generation

    def end_at_exit(self) -> None:
        # atexit does not run in a forked worker. multiprocessing's finalizers do, but it clears
        # them as a child starts, which may be after the first build.
        if self._finalizer is None or not self._finalizer.still_active():
            from multiprocessing.util import Finalize

            self._finalizer = Finalize(None, self._end_all, exitpriority=0)

    def _end_all(self) -> None:
        # Threads first: their values may rest on the process's.
        for scope in [*(scope for scope in list(self.scopes) if scope is not self), self]:
            scope.end()
        self.scopes[self] = None  # a later atexit handler may still use a field


_process = Process(generation=1)
_process.publish()
_thread_worker: ContextVar[Scope | None] = ContextVar("lazyres_thread_worker", default=None)


def _after_fork() -> None:
    global _process
    parent = _process
    values = [held for scope in list(parent.scopes) for held in scope.values()]
    # Keep the parent's values alive for good, even through interpreter shutdown: a finalizer would
    # end the parent's database session, flush its buffer again or delete its temporary file.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((parent, values)))
    _process = Process(parent.generation + 1)
    _process.inherited = parent.inherited + values
    _process.publish()


def _on_fork() -> None:
    # A finalizer that ran before this hook may have noticed the fork already.
    if _process.pid != os.getpid() or (_page is not None and not _unforked.value):
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_on_fork)


def current_process() -> Process:
    if not _unforked.value:
        _on_fork()
    return _process


def current_worker() -> Scope:
    """The thread worker that this code runs for, or else the process."""
    process, worker = current_process(), _thread_worker.get()
    return worker if worker is not None and worker.process is process else process


class _ThreadLife:
    """Dies with its thread's locals, and ends the thread's scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        weakref.finalize(self, scope.end).atexit = False


def current_thread() -> Scope:
    process = current_process()
    if process.local is None:
        with process.lock:  # made at first use, so that gevent's patching applies
            process.local = process.local or threading.local()
    try:
        life: _ThreadLife = process.local.life
    except AttributeError:
        life = process.local.life = _ThreadLife(Scope(process))
    return life.scope


def end_thread() -> None:
    """Release this thread's values now, while thread-bound handles can still be closed."""
    local = current_process().local
    if life := getattr(local, "life", None):
        life.scope.end()
        delattr(local, "life")


@contextlib.contextmanager
def thread_worker(worker_id: int) -> Iterator[None]:
    """Make the calling thread a worker, with field values of its own, for the block."""
    process = current_process()
    scope = Scope(process, worker_id)
    token = _thread_worker.set(scope)
    with process.lock:
        process.thread_workers += 1
        process.publish()
    try:
        yield
    finally:
        end_thread()
        scope.end()
        _thread_worker.reset(token)
        with process.lock:
            process.thread_workers -= 1
            process.publish()


def in_thread_worker() -> bool:
    return current_worker() is not current_process()


def worker_info() -> Any:
    """torch's `WorkerInfo` in a worker process, else None. Never imports torch."""
    get = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return None if get is None or in_thread_worker() else get()


def worker_id() -> int | None:
    info = worker_info()
    return current_worker().worker_id if info is None else int(info.id)


def describe_worker() -> str:
    number = worker_id()
    return f"{'the main process' if number is None else f'worker {number}'} (pid {os.getpid()})"
