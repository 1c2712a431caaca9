"""`check`: inspect a dataset, try it in real workers, and report."""

import dataclasses
import importlib
import math
import numbers
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lazyres._check import evidence as loaders
from lazyres._check import without_fork
from lazyres._check.descriptors import INSIDE_CHECK, is_under_gevent
from lazyres._check.events import SAMPLING, Outcome
from lazyres._check.evidence import Evidence, Inventory, Rule
from lazyres._check.pickling import PickleTester
from lazyres._check.plan import Plan, Reading
from lazyres._check.report import CODES, Finding, Report, condensed, listed, with_whole_fixes
from lazyres._check.rules import duplicates as duplicate_samples
from lazyres._check.rules import duplicates as repeated_on_ranks
from lazyres._check.rules import failures as unsafe_host
from lazyres._check.rules import failures as unseen_mount
from lazyres._check.rules import failures as worker_error
from lazyres._check.rules import failures as worker_hang
from lazyres._check.rules import memory as growing
from lazyres._check.rules import memory as large_object
from lazyres._check.rules import mismatch as harmful_fix
from lazyres._check.rules import mismatch as sample_mismatch
from lazyres._check.rules import mismatch as stale_epoch
from lazyres._check.rules import sharing as repeated_randomness
from lazyres._check.rules import sharing as shared_handle
from lazyres._objects.pickling import Script
from lazyres._os.private.multiprocessing import is_worker_starting

if sys.platform == "linux":
    from lazyres._check import with_fork
else:
    with_fork = without_fork

#: Windows has no fork, and on macOS a forked child may crash in any of the system's frameworks.
FORKS = sys.platform == "linux"
_METHODS = ("fork", "spawn", "forkserver")
# The rules that run in the caller. Those that need live objects are in `static_checks`.
_RULES: list[Rule] = [
    duplicate_samples.find_duplicate_samples,
    growing.find_growing,
    large_object.find_in_fields,
    repeated_randomness.find_repeated_randomness,
    sample_mismatch.find_sample_mismatch,
    stale_epoch.find_stale_epoch,
    unsafe_host.find_unsafe_host,
    unseen_mount.find_unseen_mount,
    worker_error.find_worker_error,
    worker_hang.find_worker_hang,
]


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
    """Find out whether a dataset or a DataLoader works with workers, and if not, where and why.

        print(lazyres.check(loader))

    It inspects the dataset, then has `num_workers` real workers read `samples` samples under each
    of `start_methods`: by default a loader's own, or all for a dataset, and none for `[]`. A loader
    also gives its sampler, `collate_fn`, `worker_init_fn` and persistence. Samples are read only in
    child processes, which are gone within about `timeout` seconds. Findings whose code is in
    `ignore` are left out. On Windows and macOS, workers run only under spawn.
    """
    loader: Any = dataset if loaders.is_loader(dataset) else None
    if loader is not None:
        dataset = loader.dataset
        worker_init_fn = loader.worker_init_fn if worker_init_fn is None else worker_init_fn
        if start_methods is None and loaders.starts_no_processes(loader):
            start_methods = []
        elif start_methods is None:
            start_methods = [loaders.start_method(loader)]
    _require_dataset(dataset)
    if start_methods is None:
        start_methods = _METHODS if FORKS else ["spawn"]
    methods = _chosen("start_methods", start_methods, _METHODS)
    ignored = _chosen("ignore", ignore, CODES)
    for name, count in (("num_workers", num_workers), ("samples", samples)):
        if not isinstance(count, numbers.Integral) or count < 1:
            hint = " To run no workers, pass start_methods=[]." if count == 0 else ""
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.{hint}")
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if worker_init_fn is not None and not callable(worker_init_fn):
        raise TypeError(f"worker_init_fn must be a function, not {worker_init_fn!r}.")
    if INSIDE_CHECK in os.environ:  # a module that checks as it is imported, by a worker
        return Report([], ["This call was skipped, because it is inside another check."])
    if is_worker_starting():
        return Report([], ["This call was skipped, because a worker is importing its module."])
    importlib.import_module("lazyres._loader.loader")  # torch: once, and not in each child
    script = Script.of_caller()
    plan = Plan(
        int(num_workers),
        int(samples),
        worker_init_fn,
        by_value=loaders.is_ours(loader),
        concurrent_options=loaders.concurrent_options(loader),
        watches="shared-handle" not in ignored,
        deadline=time.monotonic() + float(timeout),
    )
    if loader is not None:
        size = None if loader.batch_sampler is None else loader.batch_size or 1
        plan = dataclasses.replace(plan, collate_fn=loader.collate_fn, batch_size=size)
    tester = PickleTester(script, plan.by_value, None if FORKS else plan.deadline)
    starts_no_processes = not methods and loaders.starts_no_processes(loader)
    evidence = Evidence(
        dataset, loader, plan, methods, float(timeout), script, FORKS, starts_no_processes, tester
    )
    with tempfile.TemporaryDirectory(prefix="lazyres-", ignore_cleanup_errors=True) as folder:
        return _gather_and_judge(evidence, ignored, Path(folder))


def _require_dataset(dataset: object) -> None:
    kind = type(dataset)
    if issubclass(kind, type):
        raise TypeError("check takes a dataset, not its class. Make an instance first.")
    if issubclass(kind, str | bytes) or not hasattr(kind, "__getitem__"):
        raise TypeError(
            f"check takes a dataset or a DataLoader, and a {kind.__name__} is not one. A dataset "
            "has __getitem__, or is an IterableDataset."
        )


def _chosen(name: str, given: Iterable[str], known: tuple[str, ...]) -> list[str]:
    chosen = [given] if isinstance(given, str) else list(given)
    for word in chosen:
        if word not in known:
            raise ValueError(f"{name} may hold {listed(map(repr, known))}, but not {word!r}.")
    return list(dict.fromkeys(chosen))


def _gather_and_judge(evidence: Evidence, ignored: list[str], folder: Path) -> Report:
    way = with_fork if evidence.forks else without_fork
    findings, notes = _take_inspection(evidence, way.inspect(evidence, folder)), []
    unpicklable = [finding for finding in findings if finding.code == "unpicklable"]
    if unpicklable and evidence.loader is not None and not evidence.with_pickling:
        notes.append(f"Under spawn or forkserver, {unpicklable[0].path} could not be pickled.")
        ignored = [*ignored, "unpicklable"]
    if evidence.uses_threads:
        notes.append(
            "This loader's workers are threads, so none were tried. They give right samples only "
            "if the dataset is thread-safe, which was not checked."
        )
    elif evidence.starts_no_processes:
        notes.append("Processes cannot start here, so this loader reads without workers.")
    codes = {finding.code for finding in findings}
    findings = condensed(with_whole_fixes([f for f in findings if f.code not in ignored]))
    may_read = bool(evidence.methods) and not is_under_gevent()
    fixes = harmful_fix.worth_trying(findings) if may_read else []
    notes += _drop_pointless_trials(evidence, codes, ignored, folder)
    if evidence.methods or (fixes and evidence.forks):
        evidence.trials = way.run_trials(evidence, folder, evidence.methods, evidence.plan, fixes)
    findings = [harmful_fix.withheld(finding, evidence.trials) for finding in findings]
    if touched := list(shared_handle.find_touched(evidence)):
        evidence.trials.workers["fork"] = []  # whatever else went wrong there has this cause
    if doubt := sample_mismatch.doubt(evidence.trials):  # read it again, more often
        method, index = doubt
        plan = dataclasses.replace(evidence.plan, only=index, extra_seconds=math.inf)
        evidence.retrial = way.run_trials(evidence, folder, [method], plan, [])
        if not evidence.retrial.readings() or not evidence.retrial.expected:
            notes.append(f"Sample {index} may differ in a worker: time ran out.")
    known = {(finding.code, finding.path) for finding in findings if finding.path != "dataset"}
    for finding in [*touched, *(finding for rule in _RULES for finding in rule(evidence))]:
        if finding.code not in ignored and (finding.code, finding.path) not in known:
            findings.append(finding)
    if "duplicate-samples" not in ignored:
        on_ranks, notes_on_ranks = repeated_on_ranks.compare(evidence)
        findings += on_ranks
        notes += notes_on_ranks
    notes += _gaps(evidence)
    if not evidence.forks:
        notes += _gaps_without_fork(evidence, fixes)
    return Report(condensed(findings), notes, list(evidence.trials.workers))


def _take_inspection(evidence: Evidence, outcome: Outcome) -> list[Finding]:
    evidence.inspection = outcome
    # The dataset's own errors are caught, so any but the sampler's is not a finding.
    if outcome.failure and outcome.step != SAMPLING:
        where = "\n".join(f"  {f.file}:{f.line}" for f in outcome.failure.frames[-3:])
        raise RuntimeError(f"check failed while {outcome.step.text}:\n{where}\n{outcome.failure}")
    evidence.inventory = outcome.last(Inventory) or Inventory()
    evidence.plan = dataclasses.replace(evidence.plan, drawn=evidence.inventory.drawn)
    return outcome.all(Finding)


def _drop_pointless_trials(
    evidence: Evidence, codes: set[str], ignored: list[str], folder: Path
) -> list[str]:
    """Leave out the start methods whose failure would only repeat a finding. Returns the notes."""
    is_inspected = evidence.inspection and evidence.inspection.last(Inventory)
    room = unsafe_host.free_shared_memory() if evidence.forks else shutil.disk_usage(folder).free
    tensors_fit = evidence.inventory.tensor_bytes * 2 < room
    store = "shared memory" if evidence.forks else "the temporary folder"
    would_share = "shared-handle" in codes and "shared-handle" not in ignored
    notes, pickling = [], ["spawn", "forkserver"]
    for applies, affected, reason in [
        (not is_inspected, _METHODS, "the inspection did not finish"),
        (is_under_gevent(), _METHODS, "gevent has patched this process"),
        (not evidence.forks, ["fork", "forkserver"], "off Linux, only spawn is tried"),
        (
            would_share,
            ["fork"] if "fork" in evidence.methods else pickling,
            "they would use this process's handles",
        ),
        ("unpicklable" in codes, pickling, "they cannot be sent the dataset"),
        ("large-object" in codes, pickling, "each would copy the dataset"),
        (not tensors_fit, pickling, f"{store} is short for the dataset's tensors"),
    ]:
        if applies and (dropped := [method for method in evidence.methods if method in affected]):
            notes.append(f"No workers ran under {listed(dropped)}: {reason}.")
            evidence.methods = [method for method in evidence.methods if method not in dropped]
    return notes


def _gaps(evidence: Evidence) -> Iterator[str]:
    """Notes on what the trials could not show."""
    trials, inventory = evidence.trials, evidence.inventory
    has_two = any(len(workers) > 1 for workers in trials.readings().values())
    if inventory.generators and not has_two and not loaders.is_ours(evidence.loader):
        first = inventory.generators[0]
        yield f"No two workers read samples, so {first} may repeat its numbers in them."
    if evidence.script.would_run_again and set(evidence.methods) - {"fork"}:
        yield (
            'This script has no `if __name__ == "__main__":` around the call. A DataLoader '
            "needs one under spawn and forkserver, whose workers import the script."
        )
    if trials.skipped:
        yield f"No workers ran under {listed(trials.skipped)} for that reason."
    if any(worker_error.has_unknown_keys(outcome) for _, outcome in trials.outcomes()):
        yield "No samples were read: 0, 1, ... are not its indices. Check the loader instead."
    elif trials.readings() and trials.reference and not trials.expected:
        yield "Samples were not compared: reading them without workers failed."
    elif trials.expected and trials.as_caller and not trials.as_caller.last(Reading):
        yield f"The field {inventory.assigned[0]} was not compared with the value that it replaced."
    yield from growing.doubts(evidence)
    yield from unseen_mount.doubts(evidence)
    if evidence.loader is None and inventory.epoch_setters:
        yield f"{inventory.epoch_setters[0]}.set_epoch would never reach persistent workers."
    if evidence.loader is None and set(evidence.methods) - {"fork"}:
        yield "Your collate_fn and sampler were not tried. To include them, check the loader."


def _gaps_without_fork(evidence: Evidence, fixes: list[str]) -> Iterator[str]:
    if fixes:
        yield "Without fork, no fix was tried. Compare a few samples before and after yours."
    if not evidence.trials.workers:
        if evidence.with_pickling:
            yield "The dataset was not unpickled: without fork, only a worker can try that safely."
        return
    if evidence.loader is not None and not evidence.inventory.can_copy_sampler:
        yield "Your sampler and collate_fn were not tried: the sampler cannot be copied."
    yield (
        "Without fork, workers were compared with a spawned copy and not with this process. So a "
        "global that is set after import, or a field that differs from the attribute it replaced, "
        "is missed. Growing memory and open files were not measured."
    )
