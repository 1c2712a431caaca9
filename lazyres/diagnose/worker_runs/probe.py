"""What a process of a trial does once it has the dataset: as a worker, or to be compared with one.

A worker reads in `worker_init_fn`, and records that in an event log. Through the loader's own queue
an error or a sample that cannot be pickled would be lost, and the loader would hang.
"""

import gc
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from lazyres.diagnose.processes.events import EventLog, Mark, Step
from lazyres.diagnose.report import ALIKE
from lazyres.diagnose.worker_runs.holders import holder_of
from lazyres.diagnose.worker_runs.plan import Plan
from lazyres.diagnose.worker_runs.samples import SampleReader, Watch
from lazyres.scheduling.counts import Traffic, traffic
from lazyres.system.private.multiprocessing import run_exit_calls


def read_in_worker(plan: Plan, log: EventLog, watch: Callable[[], Watch] | None = None) -> NoReturn:
    with log.catching():
        log.watch()  # torch has just installed crash handlers of its own
        gc.freeze()  # measuring memory collects garbage, and need not go through all of torch
        _read(plan, watch() if watch else None, log)
        log.add(Step("closing its fields"))
    with log.catching():
        run_exit_calls()
        log.add(Mark.FINISHED)
    os._exit(0)


def _read(plan: Plan, watch: Watch | None, log: EventLog) -> None:
    from torch.utils.data import get_worker_info

    info: Any = get_worker_info()
    reader = SampleReader(info.dataset, plan, log, info, watch)
    try:
        if plan.worker_init_fn is not None:
            log.add(Step("running worker_init_fn"))
            plan.worker_init_fn(info.id)
        traffic.set(counts := Traffic())
        reader.run()
        if counts.requests or counts.cache_hits:
            log.add(Mark.READ_OBJECTS)
    finally:  # an error may be only the effect of a shared descriptor
        if watch:
            watch.look()
            for touched in watch.touched[:ALIKE]:
                log.add(holder_of(touched, reader.nearby()))
    if not (watch and watch.touched):
        reader.follow_growth()


def read_without_workers(dataset: Any, plan: Plan, log: EventLog, overlaps: bool = False) -> None:
    """It sees through an outermost `Concurrent`."""
    from lazyres.loading.concurrent import Concurrent

    wrapped = isinstance(dataset, Concurrent)
    inner = dataset.dataset if wrapped else dataset
    reader, started = SampleReader(inner, plan, log, in_batches=not wrapped), time.monotonic()
    with log.catching():
        if len(reader.run().samples) > 1 and overlaps:
            if not wrapped and plan.concurrent_options is None:
                # Nobody has asked it to work under Concurrent, so a deadlock is no finding.
                threading.Timer(3 + 2 * (time.monotonic() - started), os._exit, [1]).start()
            options = plan.concurrent_options or {}
            reader.overlap(dataset if wrapped else Concurrent(dataset, **options))
    run_exit_calls()  # the fields that were built here
