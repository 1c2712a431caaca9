"""Who is running: this process, a thread worker in it, or a thread.

Each is a `Scope`: the key that values are cached under, and the lifetime that ends them. A
loader's worker id cannot be that key, since worker 0 of every epoch, loader and rank has the same.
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
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from lazyres._os.memory import page_wiped_on_fork
from lazyres._os.private.multiprocessing import call_at_exit

if TYPE_CHECKING:
    from lazyres._fields.state import FieldState
    from lazyres._fields.values import ConnectionWatch

P = ParamSpec("P")
T = TypeVar("T")
#: `(get, key, value)`: something was built while `get(key)` gave `value`. A plain tuple, since
#: each read of a field unpacks it.
Input = tuple[Callable[[Any], Any], Any, Any]

logger = logging.getLogger("lazyres")

# A fork from C skips Python's hooks, and getpid() costs several times a field's whole read. So two
# words live in a page that the kernel zeroes in every child. Without such a page they stay zero,
# which sends each read through the pid check.
_page = page_wiped_on_fork()
_words = bytearray(16) if _page is None else _page
_unforked = ctypes.c_int64.from_buffer(_words, 0)
#: A field's cached value is good while this is as it was when the value was cached. It is
#: `Process.generation`, or 0 while there are thread workers, which have values of their own.
cache_epoch = ctypes.c_int64.from_buffer(_words, 8)

_serials = itertools.count()


class ManagedValue(Generic[T]):
    """A value with its cleanup, which runs once, and only in the process that made the value."""

    #: The attributes that it was built from.
    inputs: tuple[Input, ...] = ()
    #: Set if the value holds a connection, or may come to.
    watch: ConnectionWatch | None = None

    def __init__(
        self,
        value: T,
        cleanup: Callable[[], object] | None,
        scope: Scope,
        user_assigned: bool = False,
    ) -> None:
        self.value, self.process, self.serial = value, scope.process, next(_serials)
        #: An assigned value may be in use elsewhere, so only an explicit `close` cleans it up.
        self.user_assigned = user_assigned
        self._cleanups = [] if cleanup is None else [cleanup]
        scope.held[self.serial] = self

    def skip_cleanup(self) -> None:
        """Others use the value too, so releasing it only drops this reference."""
        self._cleanups.clear()

    def rest_on(self, base: object) -> None:
        """Name a handle that the value hides, so that a forked child can find and release it."""
        self._base = ManagedValue(base, None, self.process, user_assigned=True)

    def release(self) -> None:
        if self.user_assigned or self.process is not current_process():
            return
        try:
            cleanup = self._cleanups.pop()  # atomic: of two racing threads, one cleans up
        except IndexError:
            return
        cleanup()


def release_all(values: Iterable[ManagedValue[Any]]) -> list[Exception]:
    """Release newest first, since a value may use an older one. Returns what failed."""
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
        self.held: weakref.WeakValueDictionary[int, ManagedValue[Any]] = (
            weakref.WeakValueDictionary()
        )
        self.states: weakref.WeakSet[FieldState] = weakref.WeakSet()
        #: Bookkeeping that pools and shared values keep for each worker.
        self.shared: dict[Hashable, Any] = {}
        process.scopes[self] = None

    def values(self) -> list[ManagedValue[Any]]:
        return [held for ref in self.held.valuerefs() if (held := ref()) is not None]

    def end(self) -> None:
        if self.process is current_process():
            release_all(self.values())
            with self.process.lock:
                states = list(self.states)
            for state in states:
                state.forget(self)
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
        self.inherited: list[ManagedValue[Any]] = []
        self.thread_workers = 0
        self.is_frozen = False
        self.local: threading.local | None = None
        self._will_end: Callable[[], bool] = lambda: False

    def update_cache_epoch(self) -> None:
        if _page is not None:
            _unforked.value = 1
            cache_epoch.value = 0 if self.thread_workers else self.generation

    def end_at_exit(self) -> None:
        # Asked at each build: a starting child forgets such calls, perhaps after its first build.
        if not self._will_end():
            self._will_end = call_at_exit(self._end_all)

    def _end_all(self) -> None:
        # Threads first: their values may use the process's.
        for scope in [*(scope for scope in list(self.scopes) if scope is not self), self]:
            scope.end()
        self.scopes[self] = None  # a later atexit handler may still use a field


_process = Process(generation=1)
_process.update_cache_epoch()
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
    _process.update_cache_epoch()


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
        values: dict[Hashable, T] = find_scope().shared
        key = (make, args, *kwargs.items())
        if key in values:
            return values[key]
        return values.setdefault(key, make(*args, **kwargs))

    return get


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
        process.update_cache_epoch()
    try:
        yield
    finally:
        end_thread()
        scope.end()
        _thread_worker.reset(token)
        with process.lock:
            process.thread_workers -= 1
            process.update_cache_epoch()


def in_thread_worker() -> bool:
    return current_worker() is not current_process()


def worker_info() -> Any:
    """What the loader says of this worker process. None elsewhere, and in a thread worker."""
    get_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_info is None or in_thread_worker():
        return None
    return get_info()


def worker_id() -> int | None:
    info = worker_info()
    return current_worker().worker_id if info is None else int(info.id)


def describe_worker() -> str:
    number = worker_id()
    return f"{'the main process' if number is None else f'worker {number}'} (pid {os.getpid()})"
