"""Running a class's own `close`, `__del__` or `__getstate__` without opening anything for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

from lazyres.core.resource import LazyResource

Purpose = Literal["closing", "pickling"]

purpose: ContextVar[Purpose | None] = ContextVar("lazyres_purpose", default=None)

_ENDINGS = {"close", "abort", "commit", "flush", "sync", "release", "disconnect", "shutdown"}
# As in `self.data.file.close()` and `self.array._mmap.close()`.
_WAYS_TO_THE_FILE = {"file", "_mmap"}


@contextlib.contextmanager
def quietly(reason: Purpose | None) -> Iterator[None]:
    token = purpose.set(reason)
    try:
        yield
    finally:
        purpose.reset(token)


class Unopened:
    """A value that this worker has not opened. Closing it does nothing; other uses open it."""

    def __init__(self, open: Callable[[], Any], source: object) -> None:
        self._open, self._source = open, source

    def _opened(self) -> Any:
        with quietly(None):
            return self._open()

    def __getattr__(self, name: str) -> Any:
        if name in _ENDINGS:
            return lambda *args, **kwargs: None
        if name in _WAYS_TO_THE_FILE:
            return Unopened(lambda: getattr(self._opened(), name), None)
        if purpose.get() == "closing":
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
        return iter(() if purpose.get() == "closing" else self._opened())

    def __getitem__(self, key: Any) -> Any:
        return self._opened()[key]

    def __exit__(self, *_: object) -> None:
        pass


class QuietResource(LazyResource[Any]):
    """A field that builds nothing just to have it closed or pickled."""

    def _resolve(self, owner: object) -> Any:
        if purpose.get() and held_by(self, owner) is None:
            return Unopened(lambda: self._resolve(owner), owner)
        return super()._resolve(owner)


def held_by(field: LazyResource[Any], owner: object) -> Any:
    """The `Held` that reading the field would give the value of, or None. Builds nothing."""
    cell = field.find_cell(owner)
    slot = cell.slots.get(field._scope()) if cell else None
    return slot.current if slot else None
