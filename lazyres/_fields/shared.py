"""One value for many owners: an S3 client, say, for all fields with equal arguments."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from lazyres._fields.factory import default_close
from lazyres._fields.inherited import release_inherited_handles
from lazyres._fields.state import explicit_close
from lazyres._runtime.scopes import ManagedValue, current_process, current_worker
from lazyres._runtime.waits import no_yield

T = TypeVar("T")


class _Share:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.held: ManagedValue[Any] | None = None


@contextlib.contextmanager
def shared(
    key: Hashable, build: Callable[[], T], close: Callable[[T], object] = default_close
) -> Iterator[T]:
    """Use this worker's value for `key`. The first user builds it and the last one closes it.

    Meant for a generator factory: `with shared(...) as value: yield value`. `lazyres.close`
    promises a new value, so once a user has left that way the old one takes no new users.
    """
    scope, key = current_worker(), (shared, key)
    with scope.process.lock:
        share = scope.shared.setdefault(key, _Share())
        share.users += 1
    try:
        with no_yield(), share.lock:
            if share.held is None:
                release_inherited_handles()
                value = build()
                share.held = ManagedValue(value, functools.partial(close, value), scope)
        yield share.held.value
    finally:
        if scope.process is current_process():
            unused = None
            with scope.process.lock:
                share.users -= 1
                if not share.users:
                    unused, share.held = share.held, None
                if (not share.users or explicit_close.get()) and scope.shared.get(key) is share:
                    del scope.shared[key]
            if unused is not None:
                unused.release()


def renew_shared() -> None:
    """Have this worker's next users build new values. The present users keep theirs."""
    scope = current_worker()
    with scope.process.lock:
        for key, share in list(scope.shared.items()):
            if type(share) is _Share:
                del scope.shared[key]
