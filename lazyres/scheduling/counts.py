"""Counts of what reads have cost, kept for whoever the reads are for."""

import contextvars
import dataclasses
import os
from typing import Any, NamedTuple


class Failure(NamedTuple):
    """A sample that was replaced."""

    key: Any
    text: str
    #: Its error, or None if that has no pickle.
    pickled: bytes | None


@dataclasses.dataclass(slots=True)
class Traffic:
    """Any thread may add to these. They steer and inform, so a lost count does no harm."""

    requests: int = 0
    #: Those of the requests that went to a local folder.
    local_reads: int = 0
    #: Of `rpc_ref` and `torch_rref`. They are not among the requests, which a cache could save.
    calls: int = 0
    bytes: int = 0
    retries: int = 0
    #: Answers that asked for fewer requests: 429, 503 and the like.
    throttles: int = 0
    hedges: int = 0
    cache_hits: int = 0
    waits: int = 0
    #: Seconds, added up over reads that overlap: in all, and of those for HTTP bodies to arrive.
    reading: float = 0.0
    receiving: float = 0.0
    #: The samples that were replaced, until they are reported.
    failures: list[Failure] = dataclasses.field(default_factory=list)


#: A worker has its own, and so has the iterator of a loader without workers.
traffic = contextvars.ContextVar("lazyres_traffic", default=Traffic())  # noqa: B039

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: traffic.set(Traffic()))
