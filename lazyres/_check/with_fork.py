"""Gather the evidence in forked children, each of which has the dataset as the caller has it."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from lazyres._check import children as forked
from lazyres._check import probe as references
from lazyres._check import trial
from lazyres._check.events import EventLog, Mark, Outcome
from lazyres._check.evidence import Evidence
from lazyres._check.plan import Plan, TrialResults, wait_for
from lazyres._check.static_checks import run_static_checks

assert sys.platform != "win32"

# A fix may first have to copy a large container.
_FIX_SECONDS = 20.0


def inspect(evidence: Evidence, folder: Path) -> Outcome:
    deadline = evidence.plan.deadline
    child = forked.Child(functools.partial(run_static_checks, evidence), folder, deadline)
    try:
        child.wait(deadline)
    finally:
        child.stop()
    return child.log.read()


def run_trials(
    evidence: Evidence, folder: Path, methods: list[str], plan: Plan, fixes: list[str]
) -> TrialResults:
    inventory, script = evidence.inventory, evidence.script
    with contextlib.ExitStack() as running:

        def start(job: Callable[..., None], *arguments: object) -> forked.Child:
            job = functools.partial(job, *arguments, evidence.dataset, plan)
            running.callback((child := forked.Child(job, folder, plan.deadline)).stop)
            return child

        children = {m: start(trial.run_trial, m, script, inventory.from_main) for m in methods}
        others = [start(references.read_with_fields, inventory.has_handles)]
        if inventory.assigned and not plan.only:
            others.append(start(references.read_as_caller))
        fixed = {fix: start(references.read_after, fix, evidence.loader) for fix in fixes}
        grace = _FIX_SECONDS if fixed else 0
        wait_for(children.values(), [*others, *fixed.values()], plan.deadline, grace)
    results = TrialResults(reference=others[0].log.read())
    results.as_caller = others[1].log.read() if others[1:] else None
    results.fixed = {text: child.log.read() for text, child in fixed.items()}
    for method, child in children.items():
        if Mark.SKIPPED in child.log.read().events:
            results.skipped.append(method)
        else:
            results.workers[method] = _outcomes(child.log, plan.num_workers)
    return results


def _outcomes(log: EventLog, count: int) -> list[Outcome]:
    parent, workers = log.read(), [trial.worker_log(log, i).read() for i in range(count)]
    # A worker's own stderr begins only once it has imported the main script.
    workers = [dataclasses.replace(w, stderr=w.stderr or parent.stderr) for w in workers]
    if parent.step == trial.JOINING and not parent.failure:
        return workers
    # A worker that dies as it starts breaks its parent's pipe, or leaves it blocked on it.
    return [w for w in workers if w.failure or w.status or w.stack] or [parent]
