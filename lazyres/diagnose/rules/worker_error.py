"""`worker-error`: an exception, a crash, or a sample that cannot leave its worker."""

import signal
from collections.abc import Hashable, Iterator

from lazyres.diagnose.advice import no_fix
from lazyres.diagnose.evidence import Evidence
from lazyres.diagnose.processes import stacks
from lazyres.diagnose.processes.events import LAUNCHING, STARTING, UNPICKLING, Mark, Outcome
from lazyres.diagnose.report import Finding, finding, listed
from lazyres.diagnose.rules import unseen_mount
from lazyres.diagnose.rules.repeated_randomness import SEED_IN_WORKER
from lazyres.diagnose.rules.sample_mismatch import field_difference
from lazyres.diagnose.worker_runs.plan import Reading
from lazyres.diagnose.worker_runs.results import TrialResults
from lazyres.diagnose.worker_runs.samples import COLLATING
from lazyres.retrofit.fixes import lazy_field

_NOT_FOUND = ("AttributeError", "ImportError", "ModuleNotFoundError")
# From the system, from the forkserver, and from a worker that could not receive them all.
_OUT_OF_DESCRIPTORS = ("Too many open files", "too many fds", "items of ancdata")
_ONLY_IN_WORKERS = no_fix(
    "The dataset relies on something that only the main process has. Keep plain settings on self, "
    "and build handles, clients and threads in each worker. In the class body:",
    f"client = {lazy_field()}",
)
_LOST_BY = {
    "fork": "build handles, clients and threads in each worker, with lazy fields.",
    "spawn": "a worker has only what pickles with the dataset, and what an import sets up.",
}
_MANY_TENSORS = (
    "It holds many tensors, and each goes to a spawn or forkserver worker as an open file. That is "
    "too many open files:"
)
_TORCH_GENERATOR = (
    "A torch.Generator does not reach spawn and forkserver workers: its state is sent as a "
    "temporary tensor, which is gone before they start."
)


def find(evidence: Evidence) -> Iterator[Finding]:
    trials, inventory, inspection = evidence.trials, evidence.inventory, evidence.inspection
    if inspection and (inspection.has_died or inspection.failure):
        message = f"The check's child process {_what(inspection)}"
        yield finding("worker-error", "dataset", message, no_fix("Debug the line that is shown."))
    # For each cause, the first outcome under each start method.
    causes: dict[Hashable, dict[str, Outcome]] = {}
    explained = _cause(trials.reference) if trials.reference and field_difference(trials) else None
    outcomes = [pair for pair in trials.outcomes() if _cause(pair[1]) not in (None, explained)]
    crowded = [o for _, o in outcomes if o.step in (LAUNCHING, UNPICKLING) and _lacks_files(o)]
    if crowded and inventory.most_tensors:
        path, fix = inventory.most_tensors
        yield finding("unpicklable", path, f"{_MANY_TENSORS}\n{crowded[0].failure}", fix)
        outcomes = [(method, outcome) for method, outcome in outcomes if method == "fork"]
    for method, outcome in outcomes:
        if inventory.torch_generators and _lost_a_tensor(outcome):
            for path in inventory.torch_generators:
                yield finding("unpicklable", path, _TORCH_GENERATOR, SEED_IN_WORKER)
        elif not has_unknown_keys(outcome) and not unseen_mount.explains(evidence, outcome):
            causes.setdefault(_cause(outcome), {}).setdefault(method, outcome)
    yield from (_finding(by_method, trials) for by_method in causes.values())
    yield from _unpicklable_sample(trials)


def _lacks_files(outcome: Outcome) -> bool:
    return any(words in str(outcome.failure) for words in _OUT_OF_DESCRIPTORS)


def _lost_a_tensor(outcome: Outcome) -> bool:
    """Whether a descriptor of shared memory was closed, or reused, on the way to the worker."""
    from lazyres.system.private.torch import REBUILD_FROM_DESCRIPTOR

    if outcome.step not in (LAUNCHING, UNPICKLING) or (failure := outcome.failure) is None:
        return False
    in_rebuild = any(frame.function == REBUILD_FROM_DESCRIPTOR for frame in failure.frames)
    return in_rebuild or "fds_to_keep" in failure.text or "Bad file descriptor" in failure.text


def has_unknown_keys(outcome: Outcome) -> bool:
    """Whether a dataset merely refused the indices that were made up for it."""
    if (failure := outcome.failure) is None:
        return False
    if Mark.GUESSED_INDICES in outcome.events:
        return failure.kind in ("KeyError", "IndexError", "TypeError")
    # As in `index, size = index` or `for i in indices:`, where a sampler gives tuples or lists.
    takes_apart = "non-iterable int" in failure.text or "'int' object is not" in failure.text
    at_once = takes_apart and outcome.step.code == "dataset[0]"
    in_getitem = at_once and failure.frames[-1].function.startswith(("__getitem", "<"))
    return in_getitem and Mark.WHOLE_NUMBERS in outcome.events


def _what(outcome: Outcome) -> str:
    if outcome.failure is None:
        return _crash(outcome)
    shown = f"{stacks.show(outcome.failure.frames)}\n{outcome.failure}".lstrip("\n")
    return f"failed while {outcome.step.text}:\n{shown}"


def _crash(outcome: Outcome) -> str:
    """How a process died, and where."""
    status = outcome.status or 0
    code = f"0x{status:X}" if status > 255 else status  # Windows lists its crashes so
    how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with code {code}"
    hint = " The system does that when memory runs out." if how.endswith("SIGKILL") else ""
    last_words = "\n".join(f"  {line[:200]}" for line in outcome.stderr.splitlines()[-4:])
    where = stacks.show(outcome.stack) or last_words
    return f"{how} while {outcome.step.text}.{hint}\n{where}".strip()


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _cause(outcome: Outcome) -> Hashable:
    """None if all went well. It leaves out the error's text, which may hold a worker's pid."""
    if outcome.failure:
        return outcome.failure.kind, stacks.culprit(outcome.failure.frames)
    return (outcome.status, stacks.culprit(outcome.stack)) if outcome.has_died else None


def _finding(outcomes: dict[str, Outcome], trials: TrialResults) -> Finding:
    first, code = next(iter(outcomes.values())), "worker-error"
    has_started, twin = first.step not in (LAUNCHING, STARTING, UNPICKLING), trials.reference_method
    also_in_reference = (
        has_started and trials.reference and _cause(trials.reference) == _cause(first)
    )
    message, remedy = f"Under {listed(outcomes)}, a worker {_what(first)}", _ONLY_IN_WORKERS
    if also_in_reference and list(outcomes) != [twin]:
        message += "\nThe same happens without workers."
        remedy = no_fix("Workers are not the cause. Debug it here:", first.step.code)
    elif also_in_reference and list(trials.workers) == [twin]:
        advice = f"If this line fails too, workers are not the cause. If it works, {twin} is:"
        remedy = no_fix(f"{advice} {_LOST_BY[twin]}", first.step.code)
    elif first.step == UNPICKLING and first.failure:
        code = "unpicklable"
        if first.failure.kind in _NOT_FOUND:
            remedy = no_fix("Define every class at the top level of a module, as it is imported.")
    elif first.step == STARTING:
        advice = "Workers import the main script. Move what they must not run under this line:"
        remedy = no_fix(advice, 'if __name__ == "__main__":')
    if _lacks_files(first):
        remedy = no_fix(
            "Each open file, and each tensor sent to a worker, takes a descriptor. Stack small "
            "tensors, keep files in a lazyres.pool, or raise `ulimit -n`."
        )
    return finding(
        code, "loader.collate_fn" if first.step == COLLATING else "dataset", message, remedy
    )


def _unpicklable_sample(trials: TrialResults) -> Iterator[Finding]:
    for _, outcome in trials.outcomes():
        if (reading := outcome.last(Reading)) and reading.unpicklable_sample:
            name, failure = reading.unpicklable_sample
            message = (
                f"A worker loads {name}, but cannot send it to the main process, which then waits "
                f"for ever or fails:\n{failure}"
            )
            advice = "Return the data itself, not a handle or part of an autograd graph. Such as:"
            remedy = no_fix(advice, "return h5_dataset[...], file.read(), tensor.detach()")
            yield finding("worker-error", "dataset", message, remedy)
            return
