"""Gather the evidence where there is no fork (Windows), or where it is unsafe (macOS).

The caller inspects the dataset itself. Of the dataset's code it runs only the pickling, as a loader
does. Spawned children get copies, and do all else: load them, draw indices and read samples.
"""

import contextlib
import dataclasses
import functools
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

from lazyres._check import graph
from lazyres._check import trial as copies
from lazyres._check.children import Spawned, TimeIsUp, call_by
from lazyres._check.events import LAUNCHING, EventLog, Failure, Mark, Outcome
from lazyres._check.evidence import Evidence
from lazyres._check.plan import Plan, TrialResults, wait_for
from lazyres._check.static_checks import run_static_checks
from lazyres._objects import pickling as script


def inspect(evidence: Evidence, folder: Path) -> Outcome:
    log = EventLog(folder / uuid.uuid4().hex)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a test runner may have made them errors
            run_static_checks(evidence, log)
    except TimeIsUp as late:
        return dataclasses.replace(log.read(), stack=late.stack)
    finally:
        graph.clear_caches()
        script.can_find.cache_clear()
    log.add(Mark.FINISHED)
    return log.read()


def run_trials(
    evidence: Evidence, folder: Path, methods: list[str], plan: Plan, fixes: list[str]
) -> TrialResults:
    """`methods` is spawn alone. No fix is tried: that takes samples from the handle it replaces."""
    copy = copies.Copy.of(evidence.dataset, plan, evidence.inventory.from_main)
    if evidence.inventory.can_copy_sampler:
        copy = copy._replace(samplers=(evidence.loader.sampler, evidence.loader.batch_sampler))
    dump = copies.Sender(evidence.script, folder / uuid.uuid4().hex).dump
    imports_main = evidence.script.is_guarded
    with contextlib.ExitStack() as running:

        def start(job: Callable[..., None], *arguments: object) -> Spawned:
            running.callback((child := Spawned(folder, plan.deadline)).stop)
            child.log.add(LAUNCHING)
            job = functools.partial(job, copy, *arguments)
            try:
                call_by(plan.deadline, lambda: child.prepare(job, dump, imports_main))
            except Exception as error:
                child.log.add(Failure.of(error))
            except TimeIsUp:
                pass  # its log shows a child that is stuck
            else:
                child.start()
            return child

        workers = [start(copies.read_as_worker, number) for number in range(plan.num_workers)]
        reference = start(copies.read_as_reference)
        wait_for(workers, [reference], plan.deadline)
    outcomes = [worker.log.read() for worker in workers]
    if not imports_main and outcomes[0].failure and outcomes[0].step == LAUNCHING:
        return TrialResults(skipped=methods)  # the script's classes name a global that cannot go
    return TrialResults(reference.log.read(), "spawn", workers={"spawn": outcomes})
