"""Running a class's own `close`, `__del__` or `__getstate__` without opening anything for it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

from lazyres.core.field import fields_of
from lazyres.core.resource import LazyResource
from lazyres.core.state import FieldState

Reason = Literal["closing", "pickling"]

suppressed_for: ContextVar[Reason | None] = ContextVar("lazyres_suppressed_for", default=None)

# Methods that only end or flush what is open, and so have nothing to do on an unopened value.
_ENDINGS = {"close", "abort", "commit", "flush", "sync", "release", "disconnect", "shutdown"}
# These lead on to what gets closed, as in `self.data.file.close()` and `self.array._mmap.close()`.
_WAYS_TO_THE_FILE = {"file", "_mmap"}


@contextlib.contextmanager
def suppress_opening(reason: Reason | None) -> Iterator[None]:
    token = suppressed_for.set(reason)
    try:
        yield
    finally:
        suppressed_for.reset(token)


class Unopened:
    """A value that this worker has not opened. Closing it does nothing; other uses open it."""

    def __init__(self, open: Callable[[], Any], owner: object) -> None:
        self._open, self._owner = open, owner

    def _opened(self) -> Any:
        with suppress_opening(None):
            return self._open()

    def __getattr__(self, name: str) -> Any:
        if name in _ENDINGS:
            return lambda *args, **kwargs: None
        if name in _WAYS_TO_THE_FILE:
            return Unopened(lambda: getattr(self._opened(), name), None)
        if suppressed_for.get() == "closing":
            if name == "closed":
                return False
            if name in ("values", "items"):  # a field whose value is a dict of handles
                return tuple
        return getattr(self._opened(), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._opened())

    def __iter__(self) -> Iterator[Any]:
        return iter(() if suppressed_for.get() == "closing" else self._opened())

    def __getitem__(self, key: Any) -> Any:
        return self._opened()[key]

    def __exit__(self, *_: object) -> None:
        pass


class NoOpenResource(LazyResource[Any]):
    """A field that builds nothing just to have it closed or pickled."""

    def _resolve(self, owner: object) -> Any:
        if suppressed_for.get() and self.current(owner) is None:
            return Unopened(lambda: self._resolve(owner), owner)
        return super()._resolve(owner)

    def _is_callers_own(self, owner: object, state: FieldState, value: Any) -> bool:
        if value is None and suppressed_for.get():  # the class's `close` or `__getstate__`
            return True
        return super()._is_callers_own(owner, state, value)

    def _is_rebuilt(self, data: object) -> bool:
        return True  # the field was declared in order to replace it


def resources_of(kind: type) -> list[LazyResource[Any]]:
    return [field for _, field in fields_of(kind) if isinstance(field, LazyResource)]
