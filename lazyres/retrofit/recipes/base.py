"""What a recipe says about a handle."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from lazyres.core.resource import Per


@dataclasses.dataclass(frozen=True)
class HandleInfo:
    """An open handle: what it is, and either how to reopen it or why that cannot be done."""

    #: In plain words: "a boto3 client".
    kind: str
    #: Source text that opens one like it, for the field that a fix shows. It holds no secret.
    source: str
    #: Why it cannot be reopened, as a clause that follows "because".
    why: str = ""
    #: That field's `per`. None if `source` is itself a field, such as `lazyres.h5_file(...)`.
    per: Per | None = "worker"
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
    shared_in_process: bool = False
    #: It may become reopenable once the handle that it belongs to has been described.
    needs_parent: bool = False
    #: It may be no handle at all, so `adopt` warns where it would otherwise refuse.
    only_warn: bool = False

    @property
    def reopenable(self) -> bool:
        """Whether a bare `adopt` takes it."""
        return self.reopen is not None and not self.why


#: Describes a value of one type, or gives None if it is no open handle.
Recipe = Callable[[Any], HandleInfo | None]

WRITABLE = "it is open for writing"
LOST = "its file has no name, or was deleted or replaced"
REMOTE = "the remote file may have changed"
SUBCLASS = "its class adds state of its own"
