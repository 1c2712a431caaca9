"""`worker-error`: an exception, a crash, or a sample that cannot leave its worker."""

from __future__ import annotations

import signal
from collections.abc import Hashable, Iterator

from lazyres.diagnose.fixes import UNKNOWN, comment, lazily
from lazyres.diagnose.reading.outcome import STARTING, Outcome, Trials
from lazyres.diagnose.reading.trial import LAUNCHING, UNPICKLING
from lazyres.diagnose.report import Finding, listed
from lazyres.diagnose.sandbox import stacks

BUILD_IN_WORKER = f"client = {lazily(UNKNOWN)}"

_NOT_FOUND = ("AttributeError", "ImportError", "ModuleNotFoundError")
_ONLY_IN_WORKERS = comment(
    "The dataset relies on something that only the main process has. Keep plain settings on self, "
    "and build handles, clients and threads in each worker. In the class body:"
)
_TORCH_GENERATOR = (
    "A torch.Generator does not reach spawn and forkserver workers: its state is sent as a "
    "temporary tensor, which is gone before they start."
)


def find(trials: Trials, torch_generators: dict[str, str]) -> Iterator[Finding]:
    """`torch_generators` has the path and the fix of each one that the dataset holds."""
    causes: dict[Hashable, list[Outcome]] = {}
    for outcome in trials.outcomes():
        if torch_generators and _lost_a_tensor(outcome):
            for path, fix in torch_generators.items():
                yield Finding("unpicklable", path, _TORCH_GENERATOR, fix)
        elif (outcome.failure or outcome.has_died) and not has_unknown_keys(outcome):
            causes.setdefault(_cause(outcome), []).append(outcome)
    reference = trials.reference
    failed = [reference] if reference and (reference.failure or reference.has_died) else []
    for cause, outcomes in causes.items():
        yield _finding(outcomes, trials, cause in map(_cause, failed))
    yield from _stranded(trials)


def _lost_a_tensor(outcome: Outcome) -> bool:
    """Whether a descriptor of shared memory was closed, or reused, on the way to the worker."""
    if outcome.step not in (LAUNCHING, UNPICKLING) or (failure := outcome.failure) is None:
        return False
    in_rebuild = any(frame.function == "rebuild_storage_fd" for frame in failure.frames)
    return in_rebuild or "fds_to_keep" in failure.text or "Bad file descriptor" in failure.text


def has_unknown_keys(outcome: Outcome) -> bool:
    """Whether a dataset without `__len__` merely refused the indices that were made up for it."""
    kinds = ("KeyError", "IndexError", "TypeError")
    return outcome.guessed and outcome.failure is not None and outcome.failure.kind in kinds


def crash(outcome: Outcome) -> str:
    """How a process died, and where."""
    status = outcome.status or 0
    how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with code {status}"
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    last_words = "\n".join(f"  {line[:200]}" for line in outcome.stderr.splitlines()[-4:])
    return f"{how} while {outcome.step}.{hint}\n{stacks.show(outcome.stack) or last_words}".strip()


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _cause(outcome: Outcome) -> Hashable:
    # Not the error's text, which may hold a worker's id or pid.
    if outcome.failure:
        return outcome.failure.kind, stacks.culprit(outcome.failure.frames)
    return outcome.status, stacks.culprit(outcome.stack)


def _finding(outcomes: list[Outcome], trials: Trials, also_in_reference: bool) -> Finding:
    first, code = outcomes[0], "worker-error"
    methods = listed(dict.fromkeys(outcome.method for outcome in outcomes))
    if first.failure:
        shown = f"{stacks.show(first.failure.frames)}\n{first.failure}".lstrip("\n")
        what = f"failed while {first.step}:\n{shown}"
    else:
        what = crash(first)
    message = f"Under {methods}, a worker {what}"
    fix = f"{_ONLY_IN_WORKERS}\n{BUILD_IN_WORKER}"
    # The reference is a forked child too, so it shares any failure that fork causes.
    if also_in_reference and any(outcome.method != "fork" for outcome in outcomes):
        message += "\nThe same happens without workers."
        fix = f"{comment('Workers are not the cause. Debug it here:')}\n{reproduction(first)}"
    elif also_in_reference and list(trials.workers) == ["fork"]:
        advice = (
            "If this line fails too, workers are not the cause. If it works, fork is: build "
            "handles, clients and threads in each worker, with lazy fields."
        )
        fix = f"{comment(advice)}\n{reproduction(first)}"
    elif first.step == UNPICKLING and first.failure and first.failure.kind not in _NOT_FOUND:
        code = "unpicklable"
    elif first.step == UNPICKLING and first.failure:
        code = "unpicklable"
        advice = "Workers must be able to import every class, from the top level of a module."
        fix = comment(f"{advice} Or let this loader send classes to them:")
        fix += "\nloader = lazyres.DataLoader(dataset, num_workers=2)"
    elif first.step == STARTING:
        advice = "Workers import the main script. Move what they must not run under this line:"
        fix = f'{comment(advice)}\nif __name__ == "__main__":\n    main()'
    elif first.failure and "Too many open files" in first.failure.text:
        advice = "Each open file, and each tensor sent to a worker, takes a descriptor."
        fix = comment(f"{advice} Stack small tensors, keep files in a lazyres.pool, or allow more:")
        fix += "\nhard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]"
        fix += "\nresource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))"
    return Finding(code, "dataset", message, fix)


def reproduction(outcome: Outcome) -> str:
    """A line that does what the process was doing."""
    if outcome.step.startswith("loading sample "):
        return f"dataset[{outcome.step.split()[-1]}]"
    if outcome.step.startswith("loading item "):
        return f"list(itertools.islice(dataset, {int(outcome.step.split()[-1]) + 1}))"
    if "len(" in outcome.step:
        return "len(dataset)"
    return "list(torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=len))"


def _stranded(trials: Trials) -> Iterator[Finding]:
    for outcome in trials.outcomes():
        if outcome.reading and outcome.reading.stranded:
            name, failure = outcome.reading.stranded
            message = (
                f"A worker loads {name}, but cannot send it to the main process, which then waits "
                f"for ever or fails:\n{failure}"
            )
            advice = "Return the data itself, not a handle or part of an autograd graph. Such as:"
            fix = f"{comment(advice)}\nreturn h5_dataset[...], file.read(), tensor.detach()"
            yield Finding("worker-error", "dataset", message, fix)
            return
