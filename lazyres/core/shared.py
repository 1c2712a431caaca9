"""One value for many owners: an S3 client for equal arguments, an lmdb environment for a path."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from lazyres.core.factory import default_close
from lazyres.core.inherited import release_inherited_handles
from lazyres.core.turns import keeping_turn
from lazyres.core.worker import Held, current_process, current_worker

T = TypeVar("T")


class _Share:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.held: Held[Any] | None = None


@contextlib.contextmanager
def shared(
    key: Hashable,
    build: Callable[[], T],
    close: Callable[[T], object] = default_close,
    *,
    whole_process: bool = False,
) -> Iterator[T]:
    """Use this worker's value for `key`. The first user builds it and the last one closes it.

    Meant for a generator factory: `with shared(...) as value: yield value`. With `whole_process`
    thread workers share it too.
    """
    scope = current_process() if whole_process else current_worker()
    with scope.process.lock:
        share = scope.state.setdefault((shared, key), _Share())
        share.users += 1
    try:
        with keeping_turn(), share.lock:
            if share.held is None:
                release_inherited_handles()
                value = build()
                share.held = Held(value, functools.partial(close, value), scope)
        yield share.held.value
    finally:
        if scope.process is current_process():
            with scope.process.lock:
                share.users -= 1
                last = not share.users
            if last:
                _retire(scope.state, (shared, key), share)


def _retire(state: dict[Hashable, Any], key: Hashable, share: _Share) -> None:
    # Under the share's lock, so that a newcomer builds only after the old value has closed.
    with share.lock:
        held = None
        with current_process().lock:
            if not share.users:
                held, share.held = share.held, None
        try:
            if held is not None:
                held.release()
        finally:
            with current_process().lock:
                if not share.users and state.get(key) is share:
                    del state[key]
