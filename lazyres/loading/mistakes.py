"""Two mistakes that `Concurrent` looks for in a worker's first samples, since neither raises."""

import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset

from lazyres.core.state import FieldState
from lazyres.loading import code
from lazyres.scheduling import traffic
from lazyres.scheduling.sample import Sample
from lazyres.system.processes import times_blocked

SAMPLES = 64
_BLOCKED_IN_A_ROW, _BLOCKED_SECONDS = 8, 0.001
_OBJECTS, _ATTRIBUTES = 64, 256
_BY_VALUE = (str, bytes, int, float)
_UNSET = object()


class Mistakes:
    """Watches one dataset's first samples. `warn(kind, message)` is told what it finds."""

    def __init__(self, dataset: Any, warn: Callable[[str, str], None]) -> None:
        self.holders, self.warn = list(filter(_is_users, _holders(dataset))), warn
        self.samples_left = SAMPLES
        self.has_waited = False
        self._blocked = 0

    def watch(self, sample: Sample, load: Callable[[], Any]) -> Any:
        self.samples_left -= 1
        sample.observer = _Attributes(self)
        started, cpu, blocks = time.perf_counter(), time.process_time(), times_blocked()
        hits = traffic.get().cache_hits
        result = load()
        cpu = time.process_time() - cpu
        idle = time.perf_counter() - started - cpu
        # Idle time alone may mean that other processes had the cores.
        was_blocked = idle > max(_BLOCKED_SECONDS, cpu / 2) and times_blocked() != blocks
        self._blocked = self._blocked + 1 if was_blocked else 0
        has_marks = self.has_waited or traffic.get().cache_hits > hits
        if self._blocked == _BLOCKED_IN_A_ROW and not has_marks:
            self.warn(
                "unmarked",
                f"Nothing overlaps under Concurrent: each sample blocks for about {idle * 1e3:.0f} "
                "ms in a call that is not marked as a wait. Put that call inside `with "
                "lazyres.waiting():`, or read through a field such as lazyres.object_store.",
            )
        return result


class _Attributes:
    """Notices that what one sample has set before a wait is something else after it."""

    def __init__(self, mistakes: Mistakes) -> None:
        self._mistakes = mistakes
        self._own: list[tuple[Any, str, Any]] = []
        self._before = [vars(holder).copy() for holder in mistakes.holders]

    def before_wait(self) -> None:
        self._mistakes.has_waited = True
        self._own = [
            (holder, name, value)
            for holder, before in zip(self._mistakes.holders, self._before, strict=True)
            for name, value in vars(holder).copy().items()
            if before.get(name, _UNSET) is not value and type(value) is not FieldState
        ]

    def after_wait(self) -> None:
        self._before = [vars(holder).copy() for holder in self._mistakes.holders]
        for holder, name, own in self._own:
            now = vars(holder).get(name, _UNSET)
            if now is not own and not (type(now) is type(own) in _BY_VALUE and now == own):
                self._mistakes.warn(
                    "attribute",
                    f"A sample set {type(holder).__name__}.{name}, and another changed it while "
                    "the first was waiting, so the first may go on with the other's value. Keep "
                    "it in a local variable, or set it after the sample's last read.",
                )


def _is_users(holder: Any) -> bool:
    """False for a library's transform: albumentations notes each call, which no user can change."""
    return isinstance(holder, Dataset) or not code.is_library(type(holder).__module__)


def _holders(dataset: Any) -> list[Any]:
    """The dataset, and the objects with attributes that are nearest to it: transforms, mostly."""
    found: dict[int, Any] = {}
    queue = [dataset]
    for value in queue:
        kind = type(value)
        if len(found) >= _OBJECTS or len(queue) > _OBJECTS * _ATTRIBUTES:
            break
        if kind in (list, tuple):
            queue += value[:8]
        elif _has_own_attributes(value) and id(value) not in found:
            found[id(value)] = value
            queue += vars(value).values()
    return list(found.values())


def _has_own_attributes(value: Any) -> bool:
    kind = type(value)
    is_ours = kind.__module__.partition(".")[0] in ("lazyres", "builtins", "logging")
    if issubclass(kind, type) or not kind.__dictoffset__:
        return False
    try:
        return (not is_ours or issubclass(kind, Dataset)) and len(vars(value)) <= _ATTRIBUTES
    except Exception:  # a proxy answers for every attribute, as the `f` of an open .npz file does
        return False
