"""`check`: inspect a dataset, try it in real workers, and report."""

import contextlib
import dataclasses
import functools
import importlib
import math
import numbers
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lazyres._check import graph
from lazyres._check.advice import in_paste_order, with_fields_together
from lazyres._check.events import SAMPLING, EventLog, Flag, Outcome, Step, stack_of
from lazyres._check.evidence import (
    Evidence,
    Inventory,
    ReadPlan,
    Rule,
    SampleReading,
    concurrent_options,
    is_lazyres_loader,
    is_loader,
    start_method_of,
    starts_no_processes,
)
from lazyres._check.measures import is_own_generator
from lazyres._check.pickling import PickleTester
from lazyres._check.report import CODES, Finding, Report, condensed, listed
from lazyres._check.rules import duplicates, failures, memory, mismatch, sharing, shm, unpicklable
from lazyres._check.samples import draw_indices
from lazyres._check.trial import INSIDE_CHECK, is_under_gevent, run_forked, run_trials
from lazyres._objects.pickling import Script
from lazyres._objects.walk import Node
from lazyres._os.children import TimeIsUp
from lazyres._os.private.multiprocessing import is_worker_starting

#: Windows has no fork, and on macOS a forked child may crash in any of the system's frameworks.
FORKS = sys.platform == "linux"
_PICKLING_METHODS = ("spawn", "forkserver")
_METHODS = ("fork", *_PICKLING_METHODS)

# The rules that need the live objects, and so run in the process that inspects the dataset.
_INSPECTION_RULES: dict[Rule, Step] = {
    sharing.find_shared_handle: Step("looking for open handles"),
    unpicklable.find_unpicklable: Step("pickling the dataset, as spawn and forkserver do"),
    memory.find_large_object: Step("measuring the dataset"),
}
# The rules that run in the caller, after the trials.
_TRIAL_RULES: list[Rule] = [
    duplicates.find_duplicate_samples,
    memory.find_growth,
    memory.find_large_field,
    sharing.find_repeated_randomness,
    mismatch.find_sample_mismatch,
    mismatch.find_stale_epoch,
    failures.find_unsafe_host,
    shm.find_small_shared_memory,
    failures.find_worker_error,
    failures.find_unpicklable_sample,
    failures.find_worker_hang,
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
    loader: Any = dataset if is_loader(dataset) else None
    if loader is not None:
        dataset = loader.dataset
        if worker_init_fn is None:
            worker_init_fn = loader.worker_init_fn
    _require_dataset(dataset)
    if start_methods is None:
        start_methods = _default_methods(loader)
    methods = _checked_words("start_methods", start_methods, _METHODS)
    ignored = _checked_words("ignore", ignore, CODES)
    _require_count("num_workers", num_workers)
    _require_count("samples", samples)
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if worker_init_fn is not None and not callable(worker_init_fn):
        raise TypeError(f"worker_init_fn must be a function, not {worker_init_fn!r}.")

    # A module may call `check` as it is imported, and so again in each process that imports it.
    if INSIDE_CHECK in os.environ:
        return Report([], ["This call was skipped, because it is inside another check."])
    if is_worker_starting():
        return Report([], ["This call was skipped, because a worker is importing its module."])
    # These are imported once here, and not in each forked child. The first brings torch.
    importlib.import_module("lazyres._loader.loader")
    importlib.import_module("psutil")

    script = Script.of_caller()
    is_batched = loader is not None and loader.batch_sampler is not None
    plan = ReadPlan(
        int(num_workers),
        int(samples),
        worker_init_fn,
        collate_fn=None if loader is None else loader.collate_fn,
        batch_size=(loader.batch_size or 1) if is_batched else None,
        has_lazyres_loader=is_lazyres_loader(loader),
        concurrent_options=concurrent_options(loader),
        watches_descriptors="shared-handle" not in ignored,
        deadline=time.monotonic() + float(timeout),
    )
    evidence = Evidence(
        dataset,
        loader,
        plan,
        methods,
        float(timeout),
        script,
        forks=FORKS,
        starts_no_processes=not methods and starts_no_processes(loader),
        tester=PickleTester(script, plan.has_lazyres_loader, None if FORKS else plan.deadline),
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


def _require_count(name: str, count: int) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        hint = " To run no workers, pass start_methods=[]." if count == 0 else ""
        raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.{hint}")


def _checked_words(name: str, given: Iterable[str], known: tuple[str, ...]) -> list[str]:
    words = [given] if isinstance(given, str) else list(given)
    for word in words:
        if word not in known:
            raise ValueError(f"{name} may hold {listed(map(repr, known))}, but not {word!r}.")
    return list(dict.fromkeys(words))


def _default_methods(loader: Any) -> list[str]:
    if loader is None:
        return list(_METHODS) if FORKS else ["spawn"]
    return [] if starts_no_processes(loader) else [start_method_of(loader)]


def _gather_and_judge(evidence: Evidence, ignored: list[str], folder: Path) -> Report:
    notes = []
    inspected = _inspect(evidence, folder)
    unsendable = [finding for finding in inspected if finding.code == "unpicklable"]
    if unsendable and evidence.loader is not None and not evidence.with_pickling:
        notes.append(f"Under spawn or forkserver, {unsendable[0].path} could not be pickled.")
        ignored = [*ignored, "unpicklable"]
    if evidence.uses_threads:
        notes.append(
            "This loader's workers are threads, so none were tried. They give right samples only "
            "if the dataset is thread-safe, which was not checked."
        )
    elif evidence.starts_no_processes:
        notes.append("Processes cannot start here, so this loader reads without workers.")
    findings = [finding for finding in inspected if finding.code not in ignored]
    findings = condensed(in_paste_order(with_fields_together(findings)))

    may_read = evidence.methods and not is_under_gevent()
    fixes = mismatch.fixes_to_try(findings) if may_read else []
    notes += _drop_pointless_methods(evidence, inspected, ignored, folder)
    if evidence.methods or (fixes and evidence.forks):
        evidence.trials = run_trials(evidence, folder, evidence.methods, evidence.plan, fixes)
    findings = [mismatch.without_harmful_fix(finding, evidence.trials) for finding in findings]
    from_trials = list(sharing.find_used_descriptor(evidence))
    if from_trials:  # whatever else went wrong under fork has the shared descriptor as its cause
        evidence.trials.workers["fork"] = []
    notes += _retry_doubtful_sample(evidence, folder)

    for rule in _TRIAL_RULES:
        from_trials += rule(evidence)
    known = {(finding.code, finding.path) for finding in findings if finding.path != "dataset"}
    for finding in from_trials:
        if finding.code not in ignored and (finding.code, finding.path) not in known:
            findings.append(finding)
    if "duplicate-samples" not in ignored:
        findings_on_ranks, notes_on_ranks = duplicates.compare_ranks(evidence)
        findings += findings_on_ranks
        notes += notes_on_ranks
    notes += _notes_on_gaps(evidence)
    if not evidence.forks:
        notes += _notes_without_fork(evidence, fixes)
    return Report(condensed(in_paste_order(findings)), notes, list(evidence.trials.workers))


def _inspect(evidence: Evidence, folder: Path) -> list[Finding]:
    """Apply the rules that need no workers, and add the inventory to the evidence."""
    if evidence.forks:
        job = functools.partial(_log_inspection, evidence)
        outcome = run_forked(job, folder, evidence.plan.deadline)
    else:
        outcome = _inspect_in_caller(evidence, EventLog.new_in(folder))
    # The rules catch the dataset's own errors. So any error but the sampler's is a bug of ours.
    if outcome.failure and outcome.step != SAMPLING:
        where = "\n".join(f"  {frame.file}:{frame.line}" for frame in outcome.failure.frames[-3:])
        raise RuntimeError(f"check failed while {outcome.step.text}:\n{where}\n{outcome.failure}")
    evidence.inspection = outcome
    evidence.inventory = outcome.last(Inventory) or Inventory()
    evidence.plan = dataclasses.replace(evidence.plan, drawn=evidence.inventory.drawn)
    return outcome.all(Finding)


def _inspect_in_caller(evidence: Evidence, log: EventLog) -> Outcome:
    """Inspect without fork. Of the dataset's code this runs only the pickling, as a loader does."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a test runner may have made them errors
            _log_inspection(evidence, log)
    except TimeIsUp as late:
        return dataclasses.replace(log.read(), stack=stack_of(late.thread))
    log.add(Flag.FINISHED)
    return log.read()


def _log_inspection(evidence: Evidence, log: EventLog) -> None:
    log.add(Step("looking through the dataset"))
    for root in (Node(evidence.dataset), Node(evidence.plan.collate_fn, "loader.collate_fn")):
        # No worker gets what a field has built in the caller.
        evidence.nodes += graph.reachable(root, graph.MOST_OBJECTS, graph.handle_of, built=False)
    for rule, step in _INSPECTION_RULES.items():
        log.add(step)
        for finding in rule(evidence):  # one by one: the search for the next may hang or crash
            log.add(finding)
    inventory = _take_inventory(evidence)
    if evidence.loader is not None and evidence.methods:
        log.add(SAMPLING)
        samplers = evidence.loader.sampler, evidence.loader.batch_sampler
        if evidence.forks:
            inventory.drawn = draw_indices(evidence.dataset, *samplers)
            if inventory.drawn:  # a stream's length does not bound its workers' batches
                with contextlib.suppress(Exception):  # the sampler may have no length
                    inventory.batch_count = len(evidence.loader)
        else:
            trusted = {id(evidence.dataset): evidence.dataset}
            inventory.can_copy_sampler = evidence.tester.can_send_by_value(samplers, trusted)
    log.add(inventory)


def _take_inventory(evidence: Evidence) -> Inventory:
    import torch

    nodes = evidence.nodes
    tester = evidence.tester
    generators = [node for node in nodes if is_own_generator(node.value)]
    of_torch = [node for node in generators if type(node.value) is torch.Generator]
    fields = [pair for node in nodes for pair in graph.field_values(node)]
    handles = (graph.handle_of(node.value) for node in nodes)
    sent = evidence.dataset, evidence.plan.collate_fn, evidence.plan.worker_init_fn
    return Inventory(
        generators=[node.path for node in generators],
        torch_generators=[node.path for node in of_torch if node.anchor().edge == "attribute"],
        from_main=tester.from_main,
        tensor_bytes=_unshared_tensor_bytes(tester.bulk.values()),
        most_tensors=memory.most_tensors(evidence),
        can_be_sent=not tester.failed or tester.can_send_by_value(sent),
        assigned=[field.path for field, held in fields if held.user_assigned],
        epoch_setters=mismatch.epoch_setters(nodes),
        knows_workers=any(map(duplicates.knows_workers, nodes)),
        has_handles=any(handle.shared for handle in handles if handle),
    )


def _unshared_tensor_bytes(values: Iterable[object]) -> int:
    import torch

    sizes = {}  # by address, since views share a storage
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
            storage: Any = value.untyped_storage()
            if not storage.is_shared():
                sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())


def _drop_pointless_methods(
    evidence: Evidence, inspected: list[Finding], ignored: list[str], folder: Path
) -> list[str]:
    """Leave out the start methods whose failure would only repeat a finding. Returns the notes."""
    notes = []

    def drop(affected: tuple[str, ...], reason: str) -> None:
        dropped = [method for method in evidence.methods if method in affected]
        if dropped:
            notes.append(f"No workers ran under {listed(dropped)}: {reason}.")
            evidence.methods = [method for method in evidence.methods if method not in dropped]

    codes = {finding.code for finding in inspected}
    # If fork was not asked for, only a socket is a finding, and that reaches spawned workers too.
    sharing_methods = ("fork",) if "fork" in evidence.methods else _PICKLING_METHODS
    if evidence.inspection is None or evidence.inspection.last(Inventory) is None:
        drop(_METHODS, "the inspection did not finish")
    if is_under_gevent():
        drop(_METHODS, "gevent has patched this process")
    if not evidence.forks:
        drop(("fork", "forkserver"), "off Linux, only spawn is tried")
    if "shared-handle" in codes and "shared-handle" not in ignored:
        drop(sharing_methods, "they would use this process's handles")
    if "unpicklable" in codes:
        drop(_PICKLING_METHODS, "they cannot be sent the dataset")
    if "large-object" in codes:
        drop(_PICKLING_METHODS, "each would copy the dataset")
    room = shm.free_shared_memory() if evidence.forks else shutil.disk_usage(folder).free
    if evidence.inventory.tensor_bytes * 2 >= room:
        place = "shared memory" if evidence.forks else "the temporary folder"
        drop(_PICKLING_METHODS, f"{place} is short for the dataset's tensors")
    return notes


def _retry_doubtful_sample(evidence: Evidence, folder: Path) -> list[str]:
    """Read a slow sample more often, if it seems to differ in a worker. Returns the notes."""
    doubt = mismatch.doubtful_sample(evidence.trials)
    if doubt is None:
        return []
    method, index = doubt
    plan = dataclasses.replace(evidence.plan, only_index=index, extra_seconds=math.inf)
    evidence.retrial = run_trials(evidence, folder, [method], plan, fixes=[])
    if evidence.retrial.readings() and evidence.retrial.expected:
        return []
    return [f"Sample {index} may differ in a worker: time ran out."]


def _notes_on_gaps(evidence: Evidence) -> Iterator[str]:
    """Say what the trials could not show."""
    trials = evidence.trials
    inventory = evidence.inventory
    tried_pickling = any(method != "fork" for method in evidence.methods)
    has_two_workers = any(len(workers) > 1 for workers in trials.readings().values())
    if inventory.generators and not has_two_workers and not is_lazyres_loader(evidence.loader):
        first = inventory.generators[0]
        yield f"No two workers read samples, so {first} may repeat its numbers in them."
    if evidence.script.would_run_again and tried_pickling:
        yield (
            'This script has no `if __name__ == "__main__":` around the call. A DataLoader '
            "needs one under spawn and forkserver, whose workers import the script."
        )
    if trials.skipped:
        yield f"No workers ran under {listed(trials.skipped)} for that reason."
    if any(failures.has_unknown_keys(outcome) for _, outcome in trials.outcomes()):
        yield "No samples were read: 0, 1, ... are not its indices. Check the loader instead."
    elif trials.readings() and trials.reference and not trials.expected:
        yield "Samples were not compared: reading them without workers failed."
    elif trials.expected and trials.as_caller and not trials.as_caller.last(SampleReading):
        yield f"The field {inventory.assigned[0]} was not compared with the value that it replaced."
    yield from memory.notes_on_growth(evidence)
    if evidence.loader is None and inventory.epoch_setters:
        yield f"{inventory.epoch_setters[0]}.set_epoch would never reach persistent workers."
    if evidence.loader is None and tried_pickling:
        yield "Your collate_fn and sampler were not tried. To include them, check the loader."


def _notes_without_fork(evidence: Evidence, fixes: list[str]) -> Iterator[str]:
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
