"""`check`: inspect a dataset, try it in real workers, and report."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import multiprocessing
import numbers
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lazyres.diagnose.fixes import comment
from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.reading.outcome import Bench, Outcome, Trials
from lazyres.diagnose.reading.reader import Plan
from lazyres.diagnose.report import CODES, Finding, Report, condensed, listed
from lazyres.diagnose.rules import (
    duplicate_samples,
    repeated_randomness,
    sample_mismatch,
    unsafe_host,
    worker_error,
    worker_hang,
)
from lazyres.diagnose.sandbox.child import Child
from lazyres.diagnose.sandbox.isolation import INSIDE_CHECK, is_gevent_patched
from lazyres.diagnose.survey import survey

_METHODS = ("fork", "spawn", "forkserver")


def check(
    dataset: object,
    *,
    start_methods: Iterable[str] | None = None,
    num_workers: int = 2,
    samples: int = 8,
    timeout: float = 60,
    worker_init_fn: Callable[[int], object] | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Find out whether `dataset` works with workers, and if not, where and why.

    It inspects the object, then has `num_workers` real workers read `samples` samples under each
    start method: all by default, none for `[]`. The dataset's code runs only in child processes,
    which are gone within about `timeout` seconds. Give `worker_init_fn` if your loader has one.
    Findings whose code is in `ignore` are left out.
    """
    _require_dataset(dataset)
    methods = _chosen(
        "start_methods", _METHODS if start_methods is None else start_methods, _METHODS
    )
    ignored = _chosen("ignore", ignore, CODES)
    for name, count in (("num_workers", num_workers), ("samples", samples)):
        if not isinstance(count, numbers.Integral) or count < 1:
            hint = " To run no workers, pass start_methods=[]." if count == 0 else ""
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.{hint}")
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if worker_init_fn is not None and not callable(worker_init_fn):
        raise TypeError(f"worker_init_fn must be a function, not {worker_init_fn!r}.")
    if "fork" not in multiprocessing.get_all_start_methods():
        raise OSError("check needs fork, which this system lacks. Run it on Linux, or in WSL.")
    if INSIDE_CHECK in os.environ:  # a module that checks as it is imported, by a worker
        return Report([], ["This call was skipped, because it is inside another check."])
    importlib.import_module("lazyres.loading.concurrent")  # torch: once, and not in each child
    plan = Plan(int(num_workers), int(samples), worker_init_fn)
    with tempfile.TemporaryDirectory(prefix="lazyres-", ignore_cleanup_errors=True) as folder:
        return _Checkup(dataset, plan, float(timeout), ignored, Path(folder)).run(methods)


def _require_dataset(dataset: object) -> None:
    kind = type(dataset)
    if any(base.__name__ == "DataLoader" for base in kind.__mro__):
        raise TypeError("check takes a dataset, not a DataLoader. Pass loader.dataset.")
    if issubclass(kind, type):
        raise TypeError("check takes a dataset, not its class. Make an instance first.")
    if issubclass(kind, str | bytes) or not hasattr(kind, "__getitem__"):
        raise TypeError(
            f"check takes a dataset, and a {kind.__name__} is not one. A dataset has __getitem__, "
            "or is an IterableDataset."
        )


def _chosen(name: str, given: Iterable[str], known: tuple[str, ...]) -> list[str]:
    chosen = [given] if isinstance(given, str) else list(given)
    for word in chosen:
        if word not in known:
            raise ValueError(f"{name} may hold {listed(map(repr, known))}, but not {word!r}.")
    return list(dict.fromkeys(chosen))


class _Checkup:
    def __init__(
        self, dataset: Any, plan: Plan, timeout: float, ignored: list[str], folder: Path
    ) -> None:
        self.dataset, self.plan, self.timeout, self.ignored = dataset, plan, timeout, ignored
        self.folder, self.deadline = folder, time.monotonic() + timeout
        self.script = Script.of_caller()
        self.findings: list[Finding] = []
        self.notes: list[str] = []

    def run(self, methods: list[str]) -> Report:
        self.findings += unsafe_host.find()
        seen = self._inspect(with_pickling=methods != ["fork"])
        methods = self._worth_trying(methods, seen)
        trials = self._try(methods, seen) if methods else Trials()
        readings = trials.readings().values()
        if not any(len(workers) > 1 for workers in readings) and not self.plan.worker_init_fn:
            self.findings += seen.get("suspects", [])
        self.findings += unsafe_host.shared_memory(
            seen.get("tensor_bytes", 0) if methods != ["fork"] else 0,
            max((reading.sample_bytes for each in readings for reading in each), default=0),
            self.plan.num_workers,
        )
        findings = condensed(f for f in self.findings if f.code not in self.ignored)
        return Report(findings, self.notes, list(trials.workers))

    def _inspect(self, with_pickling: bool) -> dict[str, Any]:
        job = functools.partial(
            survey, self.dataset, self.plan.worker_init_fn, self.script, with_pickling
        )
        child = Child(self.folder / "survey", job, self.deadline)
        try:
            child.wait(self.deadline)
        finally:
            child.stop()
        seen, outcome = child.journal.read(), Outcome.of("", child.journal, child.status)
        self.findings += seen.get("findings", [])
        if outcome.failure:  # the dataset's own errors are caught, so this one is not a finding
            where = "\n".join(f"  {f.file}:{f.line}" for f in outcome.failure.frames[-3:])
            raise RuntimeError(f"check failed while {outcome.step}:\n{where}\n{outcome.failure}")
        if outcome.is_stuck:
            self.findings.append(worker_hang.of_inspection(outcome, self.timeout))
        elif outcome.has_died:
            message = f"The check's child process {worker_error.crash(outcome)}"
            fix = f"{comment('To reproduce it:')}\npickle.loads(pickle.dumps(dataset))"
            self.findings.append(Finding("worker-error", "dataset", message, fix))
        return seen

    def _worth_trying(self, methods: list[str], seen: dict[str, Any]) -> list[str]:
        """Leave out the trials whose failure would only repeat a finding."""
        codes = {finding.code for finding in self.findings}
        tensors_fit = seen.get("tensor_bytes", 0) * 2 < unsafe_host.free_shared_memory()
        pickling = ["spawn", "forkserver"]
        obstacles = [
            (not seen.get("finished"), _METHODS, "the inspection did not finish"),
            (is_gevent_patched(), _METHODS, "gevent has patched this process"),
            (self._would_share(), ["fork"], "they would use this process's handles"),
            ("unpicklable" in codes, pickling, "they cannot be sent the dataset"),
            ("large-object" in codes, pickling, "each would copy the dataset"),
            (not tensors_fit, pickling, "shared memory is short for the dataset's tensors"),
        ]
        for applies, affected, reason in obstacles:
            if applies and (dropped := [method for method in methods if method in affected]):
                self.notes.append(f"No workers ran under {listed(dropped)}: {reason}.")
                methods = [method for method in methods if method not in dropped]
        return methods

    def _would_share(self) -> bool:
        shares = any(finding.code == "shared-handle" for finding in self.findings)
        return shares and "shared-handle" not in self.ignored

    def _try(self, methods: list[str], seen: dict[str, Any]) -> Trials:
        bench = Bench(self.dataset, self.script, seen["from_main"], self.folder, self.deadline)
        trials = bench.run("first", methods, self.plan, with_reference=not self._would_share())
        randomness = list(repeated_randomness.find(trials))
        mismatches = list(sample_mismatch.find(trials))
        if not mismatches and (doubt := sample_mismatch.doubt(trials)):
            # Samples are slow, so they were read too few times. Read this one in full.
            plan = dataclasses.replace(self.plan, indices=[doubt[1]], patience=math.inf)
            second = bench.run("second", [doubt[0]], plan, with_reference=True)
            mismatches += sample_mismatch.find(second)
            if not second.readings() or not second.expected:
                self.notes.append(f"Sample {doubt[1]} may differ in a worker: time ran out.")
        self.findings += randomness + mismatches
        self.findings += duplicate_samples.find(trials, bool(randomness))
        self.findings += worker_error.find(trials, seen["torch_generators"])
        self.findings += worker_hang.find(trials, self.timeout)
        self._note_gaps(trials)
        return trials

    def _note_gaps(self, trials: Trials) -> None:
        if self.script.would_run_again and {*trials.workers, *trials.skipped} - {"fork"}:
            self.notes.append(
                'This script has no `if __name__ == "__main__":` around the call. A DataLoader '
                "needs one under spawn and forkserver, whose workers import the script."
            )
        if trials.skipped:
            self.notes.append(f"No workers ran under {listed(trials.skipped)} for that reason.")
        if any(map(worker_error.has_unknown_keys, trials.outcomes())):
            self.notes.append("No samples were read: there is no __len__, and 0, 1, ... failed.")
        elif trials.readings() and trials.reference and not trials.expected:
            self.notes.append("Samples were not compared: reading them without workers failed.")
