"""Who is running: this process, a thread worker in it, or a thread.

Each is a `Scope`: the key that values are cached under, and the lifetime that ends them. A
loader's worker id cannot be that key, since worker 0 of every epoch, loader and rank has the same.
A forked child starts with a new `Process`, and never releases or frees its parent's values.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from lazyres._os.memory import page_wiped_on_fork
from lazyres._os.private.multiprocessing import call_at_exit
from lazyres._stored import stored

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("lazyres")

# A fork from C skips Python's hooks, and getpid() costs several times a field's whole read. So two
# integers live in a page that the kernel zeroes in every child. Where there is no such page they
# stay zero, which sends each read through the check of the pid.
_page = page_wiped_on_fork()
_memory = bytearray(16) if _page is None else _page
#: 1 while `_process` is known to be this process.
_unforked = ctypes.c_int64.from_buffer(_memory, 0)
#: A field's cached value is good while this is as it was when the value was cached. It is
#: `Process.generation`, or 0 while there are thread workers, which have values of their own.
live_generation = ctypes.c_int64.from_buffer(_memory, 8)

_serials = itertools.count()


class ManagedValue(Generic[T]):
    """A value with its cleanup, which runs once, and only in the process that made the value."""

    def __init__(
        self,
        value: T,
        cleanup: Callable[[], object] | None,
        scope: Scope,
        user_assigned: bool = False,
    ) -> None:
        self.value = value
        self.process = scope.process
        #: Later values have higher numbers.
        self.serial = next(_serials)
        #: An assigned value may be in use elsewhere, so only an explicit `close` cleans it up.
        self.user_assigned = user_assigned
        # A list, because its `pop` is atomic: of two racing threads, only one cleans up.
        self._cleanups = [] if cleanup is None else [cleanup]
        scope.add(self)

    def skip_cleanup(self) -> None:
        """Make `release` do nothing, for a value that others use too."""
        self._cleanups.clear()

    def release(self) -> None:
        if self.user_assigned or self.process is not current_process():
            return
        try:
            cleanup = self._cleanups.pop()
        except IndexError:
            return
        cleanup()


def release_all(values: Iterable[ManagedValue[Any]]) -> list[Exception]:
    """Release the newest first, since a value may use an older one. Returns the errors."""
    errors = []
    for held in sorted(values, key=lambda held: -held.serial):
        try:
            held.release()
        except Exception as error:
            logger.debug("Releasing a %s failed", type(held.value).__name__, exc_info=True)
            errors.append(error)
    return errors


class KeyedByScope(Protocol):
    """Keeps something under a scope's key, and must drop that when the scope ends."""

    def forget(self, scope: Scope) -> None: ...


class Scope:
    """A lifetime. It knows its values only weakly: their owners keep them alive."""

    def __init__(self, process: Process, worker_id: int | None = None) -> None:
        self.process = process
        self.worker_id = worker_id
        #: These are told when the scope ends. `process.lock` guards the set.
        self.dependents: weakref.WeakSet[KeyedByScope] = weakref.WeakSet()
        #: The results of the functions under `process_local` and `worker_local`.
        self._locals: dict[Hashable, Any] = {}
        self._values: weakref.WeakValueDictionary[int, ManagedValue[Any]] = (
            weakref.WeakValueDictionary()
        )
        process.scopes[self] = None

    def add(self, held: ManagedValue[Any]) -> None:
        self._values[held.serial] = held

    def hand_over(self, held: ManagedValue[Any], successor: Scope) -> None:
        """Have one of this scope's values end with another scope instead."""
        successor.add(self._values.pop(held.serial))

    def values(self) -> list[ManagedValue[Any]]:
        # `valuerefs` makes a copy at once, so another thread may add a value meanwhile.
        values = [reference() for reference in self._values.valuerefs()]
        return [held for held in values if held is not None]

    def end(self) -> None:
        if self.process is not current_process():
            return
        release_all(self.values())
        with self.process.lock:
            dependents = list(self.dependents)
        for dependent in dependents:
            dependent.forget(self)
        self.process.scopes.pop(self, None)


class Process(Scope):
    """The scope of a process, with the state that a fork must not carry over."""

    def __init__(self, generation: int) -> None:
        #: This scope and the live ones inside it, as an ordered set.
        self.scopes: dict[Scope, None] = {}
        super().__init__(self)
        self.pid = os.getpid()
        #: 1 in a new program, and one more than the parent's in a forked child.
        self.generation = generation
        #: For bookkeeping only. It is reentrant because the garbage collector releases values.
        self.lock = threading.RLock()
        #: The parent's values, until the first build here has looked through them.
        self.inherited: list[ManagedValue[Any]] = []
        self.thread_workers = 0
        #: Holds each thread's scope. It is made at first use, so that gevent's patching applies.
        self.thread_locals: threading.local | None = None
        self._is_exit_call_due: Callable[[], bool] = lambda: False

    def publish_generation(self) -> None:
        if _page is not None:
            _unforked.value = 1
            live_generation.value = 0 if self.thread_workers else self.generation

    def end_at_exit(self) -> None:
        """Have all values released at exit.

        Each build calls this, because a starting child of multiprocessing forgets its calls at
        exit, and may have built a value before that.
        """
        if not self._is_exit_call_due():
            self._is_exit_call_due = call_at_exit(self._end_all)
            keep_worker_info()

    def _end_all(self) -> None:
        for scope in list(self.scopes):
            if scope is not self:
                scope.end()
        self.end()  # last, since the values of threads may use those of the process
        self.scopes[self] = None  # a later atexit handler may still use a field


_process = Process(generation=1)
_process.publish_generation()
_thread_worker: ContextVar[Scope | None] = ContextVar("lazyres_thread_worker", default=None)


def current_process() -> Process:
    if not _unforked.value:
        _notice_fork()
    return _process


def _notice_fork() -> None:
    """Start a new `Process` if this is a forked child that still has its parent's."""
    global _process
    is_wiped = _page is not None and not _unforked.value
    if _process.pid == os.getpid() and not is_wiped:
        return
    parent = _process
    values = [held for scope in list(parent.scopes) for held in scope.values()]
    # Keep the parent's values alive for good, even through interpreter shutdown: a finalizer would
    # end the parent's database session, flush its buffer again or delete its temporary file.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((parent, values)))
    _process = Process(parent.generation + 1)
    _process.inherited = parent.inherited + values
    _process.publish_generation()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notice_fork)


def current_worker() -> Scope:
    """Return the scope of the thread worker that this code runs for, or else of the process."""
    process = current_process()
    worker = _thread_worker.get()
    if worker is not None and worker.process is process:  # a fork's child is no thread worker
        return worker
    return process


def in_thread_worker() -> bool:
    return current_worker() is not current_process()


@contextlib.contextmanager
def thread_worker(worker_id: int) -> Iterator[None]:
    """Make the calling thread a worker, with field values of its own, for the block."""
    process = current_process()
    scope = Scope(process, worker_id)
    token = _thread_worker.set(scope)
    with process.lock:
        process.thread_workers += 1
        process.publish_generation()
    try:
        yield
    finally:
        end_thread()
        scope.end()
        _thread_worker.reset(token)
        with process.lock:
            process.thread_workers -= 1
            process.publish_generation()


def current_thread() -> Scope:
    process = current_process()
    if process.thread_locals is None:
        with process.lock:
            process.thread_locals = process.thread_locals or threading.local()
    try:
        lifetime: _ThreadLifetime = process.thread_locals.lifetime
    except AttributeError:
        lifetime = _ThreadLifetime(Scope(process))
        process.thread_locals.lifetime = lifetime
    return lifetime.scope


def end_thread() -> None:
    """Release this thread's values at once, while thread-bound handles can still be closed."""
    thread_locals = current_process().thread_locals
    if thread_locals is not None and hasattr(thread_locals, "lifetime"):
        thread_locals.lifetime.scope.end()
        del thread_locals.lifetime


class _ThreadLifetime:
    """Is freed with its thread's locals, and then ends the thread's scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        finalizer = weakref.finalize(self, scope.end)
        finalizer.atexit = False  # `Process.end_at_exit` sees to that, in the right order


def process_local(make: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, but a forked child starts with no values.

    The child never frees its parent's values. If two threads race, `make` may run twice, and both
    get the same result.
    """
    return _cached_in_scope(current_process, make)


def worker_local(make: Callable[P, T]) -> Callable[P, T]:
    """Like `process_local`, but each thread worker also has values of its own."""
    return _cached_in_scope(current_worker, make)


def _cached_in_scope(find_scope: Callable[[], Scope], make: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(make)
    def get(*args: P.args, **kwargs: P.kwargs) -> T:
        values: dict[Hashable, T] = find_scope()._locals
        # Some are called for each request, and a tuple is slow to make and to hash.
        key = (make, args, *kwargs.items()) if args or kwargs else make
        if key in values:
            return values[key]
        return values.setdefault(key, make(*args, **kwargs))

    return get


@stored
def worker_info() -> Any:
    """Return torch's `WorkerInfo` in a worker process. Anywhere else it is None."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info is None or in_thread_worker():
        return None
    return get_worker_info()


def keep_worker_info() -> None:
    """In a worker process, have `get_worker_info()` answer during the calls at exit too.

    From torch 2.14 it is None by then, but samples that were read ahead and cleanups still run.
    """
    info = worker_info()
    if info is not None:
        call_at_exit(functools.partial(_restore_worker_info, info), priority=100)


def _restore_worker_info(info: object) -> None:
    from lazyres._os.private.worker_loop import replace_worker_info

    if worker_info() is None:
        replace_worker_info(info)
        # torch has dropped it so that the dataset's `__del__` runs, which it still should.
        call_at_exit(functools.partial(replace_worker_info, None), priority=-100)


def worker_id() -> int | None:
    """Return the number of this worker process or thread worker, or None outside a worker."""
    info = worker_info()
    return current_worker().worker_id if info is None else int(info.id)


def describe_worker() -> str:
    number = worker_id()
    name = "the main process" if number is None else f"worker {number}"
    return f"{name} (pid {os.getpid()})"
