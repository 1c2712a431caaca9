"""Run the trials side by side, and collect what became of each process."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing.util
import time
from pathlib import Path
from typing import Any

from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.reading import trial
from lazyres.diagnose.reading.reader import Plan, Reading, read_without_workers
from lazyres.diagnose.sandbox.child import Child
from lazyres.diagnose.sandbox.journal import Failure, Journal
from lazyres.diagnose.sandbox.stacks import Frame

STARTING = "starting"
# A dataset may work in workers alone, so the reference gets only so much longer than they took.
_GRACE_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The end of one process."""

    #: A start method, or "" without workers.
    method: str
    #: What it did last, like "loading sample 3".
    step: str
    reading: Reading | None
    failure: Failure | None
    #: Whether it ended by itself, and in order.
    finished: bool
    #: The exit code, negative for a signal. None if it had to be killed.
    status: int | None
    stack: list[Frame]
    stderr: str
    #: The dataset has no `__len__`, so its keys may not be the indices that were tried.
    guessed: bool = False

    @classmethod
    def of(cls, method: str, journal: Journal, status: int | None) -> Outcome:
        said = journal.read()
        return cls(
            method,
            said.get("step", STARTING),
            said.get("reading"),
            said.get("failure") or said.get("broken"),
            said.get("finished", False),
            status,
            journal.stack(),
            journal.stderr(),
            said.get("guessed", False),
        )

    @property
    def is_stuck(self) -> bool:
        return self.status is None and not self.finished and not self.failure

    @property
    def has_died(self) -> bool:
        return self.status is not None and not self.finished and not self.failure


@dataclasses.dataclass
class Trials:
    reference: Outcome | None = None
    #: By start method. If the workers never started, the one outcome is their parent's.
    workers: dict[str, list[Outcome]] = dataclasses.field(default_factory=dict)
    skipped: dict[str, Failure] = dataclasses.field(default_factory=dict)

    @property
    def expected(self) -> Reading | None:
        return self.reference.reading if self.reference else None

    def outcomes(self) -> list[Outcome]:
        return [outcome for outcomes in self.workers.values() for outcome in outcomes]

    def readings(self) -> dict[str, list[Reading]]:
        """By start method, where every worker got to the end."""
        return {
            method: [outcome.reading for outcome in outcomes if outcome.reading]
            for method, outcomes in self.workers.items()
            if all(outcome.reading for outcome in outcomes)
        }


@dataclasses.dataclass(frozen=True)
class Bench:
    """What every round of trials of one check has in common."""

    dataset: Any
    script: Script
    from_main: set[str]
    folder: Path
    deadline: float

    def run(self, name: str, methods: list[str], plan: Plan, with_reference: bool) -> Trials:
        jobs: dict[str, Any] = {
            method: functools.partial(
                trial.run_trial, self.dataset, method, plan, self.script, self.from_main
            )
            for method in methods
        }
        if with_reference:
            jobs[""] = functools.partial(_reference, self.dataset, plan)
        children, started = {}, time.monotonic()
        try:
            for method, job in jobs.items():
                children[method] = Child(self.folder / f"{name}-{method}", job, self.deadline)
            for method in methods:
                children[method].wait(self.deadline)
            if with_reference:
                now = time.monotonic()
                children[""].wait(min(self.deadline, now + max(_GRACE_SECONDS, now - started)))
        finally:
            for child in children.values():
                child.stop()
        trials = Trials()
        for method, child in children.items():
            if not method:
                trials.reference = Outcome.of("", child.journal, child.status)
            elif skipped := child.journal.read().get("skipped"):
                trials.skipped[method] = skipped
            else:
                trials.workers[method] = _outcomes(method, child, plan.num_workers)
        return trials


def _reference(dataset: Any, plan: Plan, journal: Journal) -> None:
    try:
        read_without_workers(dataset, plan, journal)
    finally:
        vars(multiprocessing.util)["_run_finalizers"](0)  # the fields that were built here
    journal.add("finished", True)


def _outcomes(method: str, child: Child, count: int) -> list[Outcome]:
    parent, said = Outcome.of(method, child.journal, child.status), child.journal.read()
    workers = [
        # A worker's own stderr begins only once it has imported the main script.
        Outcome.of(method, trial.worker_journal(child.journal, i), said.get(f"status-{i}"))
        for i in range(count)
    ]
    workers = [dataclasses.replace(w, stderr=w.stderr or parent.stderr) for w in workers]
    if parent.step == trial.DONE and not parent.failure:
        return workers
    # A worker that dies as it starts breaks its parent's pipe, or leaves it blocked on it.
    return [w for w in workers if w.failure or w.status or w.stack] or [parent]
