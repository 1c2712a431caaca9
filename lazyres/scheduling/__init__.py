"""Many samples in flight, and one at a time in user code. Other layers import from here."""

from lazyres.core import hooks
from lazyres.scheduling.counts import traffic
from lazyres.scheduling.held_locks import must_keep_turn
from lazyres.scheduling.parallel import gather
from lazyres.scheduling.sample import current_sample
from lazyres.scheduling.waits import (
    after_batch,
    as_wait,
    cancellable_sleep,
    no_yield,
    notice_built,
    waiting,
)

__all__ = [
    "after_batch",
    "as_wait",
    "cancellable_sleep",
    "current_sample",
    "gather",
    "must_keep_turn",
    "no_yield",
    "traffic",
    "waiting",
]

hooks.no_yield, hooks.current_sample, hooks.built = no_yield, current_sample, notice_built
hooks.after_batch = after_batch
hooks.waiting_if_safe = lambda: no_yield() if must_keep_turn() else waiting()
