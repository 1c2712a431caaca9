"""What a recipe says about a handle."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Handle:
    """An open handle: what it is, and either how to reopen it or why that cannot be done."""

    #: In plain words: "a boto3 client".
    kind: str
    #: Source text of a field that would replace it. It holds no secret.
    field: str
    #: Why it cannot be reopened, as a clause that follows "because".
    why: str = ""
    #: False if a forked child can use it safely, so that only pickling is a problem.
    shared: bool = True
    #: `reopen(*args)` gives an equal handle. Handles among `args` are reopened first.
    #: Given together with `why`, the obstacle is in `args[0]`, the handle that this one rests on.
    reopen: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    args: tuple[Any, ...] = dataclasses.field(default=(), repr=False)
    #: Equal for two objects that wrap one handle. Without it, each object is its own.
    identity: Hashable = None
    #: The last of `args` is a position, to be brought up to date from `tell()`.
    seeks: bool = False
    #: Other owners may use the same value in this process, so `lazyres.close` only lets go of it.
    communal: bool = False
    #: It may become reopenable once the handle that it belongs to has been described.
    orphan: bool = False

    @property
    def reopenable(self) -> bool:
        """Whether a bare `adopt` takes it."""
        return self.reopen is not None and not self.why


WRITABLE = "it is open for writing"
LOST = "its file has no name, or was deleted or replaced"
SUBCLASS = "its class adds state of its own"


def call(function: str, *args: object, **options: object) -> str:
    """Source text of a call. An argument that is not known is `...`."""
    parts = [*map(_source, args), *(f"{name}={_source(value)}" for name, value in options.items())]
    return f"{function}({', '.join(parts)})"


def lazy(expression: str, *, per_thread: bool = False) -> str:
    """Source text of a field whose value is `expression`."""
    per = ', per="thread"' if per_thread else ""
    return f"lazyres.LazyResource(lambda self: {expression}{per})"


def _source(value: object) -> str:
    return "..." if value is ... else repr(value)
