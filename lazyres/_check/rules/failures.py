"""Workers that do not deliver.

`worker-error` is an exception, a crash, or a sample that cannot leave its worker. `worker-hang` is
a process that was still busy when the time was up. `unsafe-host` is a process or a machine in which
workers fail, whatever the dataset.
"""

import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Hashable, Iterator

from lazyres._adopt.recipes import lazy_field
from lazyres._check.advice import Fix, loader_fix, no_fix, with_spawn, without_processes
from lazyres._check.events import (
    LAUNCHING,
    STARTING,
    UNPICKLING,
    CaughtError,
    Flag,
    Outcome,
    culprit,
    format_stack,
    user_frames,
)
from lazyres._check.evidence import Evidence, SampleReading, TrialResults
from lazyres._check.report import Advice, Finding, finding, listed
from lazyres._check.rules.mismatch import field_difference
from lazyres._check.rules.sharing import SEED_IN_WORKER
from lazyres._check.samples import COLLATING
from lazyres._mount import folder
from lazyres._mount.folder import ROOT_PARENT, ROOT_PREFIX, UNSENT_OPTIONS, Mount, locate
from lazyres._os import gevent

# What unpickling raises for a class that the worker does not have.
_NOT_FOUND = ("AttributeError", "ImportError", "ModuleNotFoundError")
# From the system, from the forkserver, and from a worker that could not receive them all.
_OUT_OF_DESCRIPTORS = ("Too many open files", "too many fds", "items of ancdata")
# Where a path may end in a text: at a quote or a bracket, or at a space after any punctuation.
_END_OF_PATH = re.compile(r"""['"`>)]|[:,;.]?(?:\s|$)""")
_MOUNT_PACKAGE = os.path.dirname(folder.__file__)

_MANY_TENSORS = (
    "It holds many tensors, and each goes to a spawn or forkserver worker as an open file. That is "
    "too many open files:"
)
_TORCH_GENERATOR = (
    "A torch.Generator does not reach spawn and forkserver workers: its state is sent as a "
    "temporary tensor, which is gone before they start."
)
_INHERITED_LOCK = (
    "Unless that line is only slow, it waits for a thread or a lock of the main process. A forked "
    "worker has none of those threads, and a pool such as polars' or tokenizers' belongs to the "
    "whole process, so no field can rebuild it."
)
_ALSO_WITHOUT_WORKERS = "The same happens without workers."
_ADVICE_BY_METHOD = {
    "fork": "build handles, clients and threads in each worker, with lazy fields.",
    "spawn": "a worker has only what pickles with the dataset, and what an import sets up.",
}
_BUILD_IN_WORKERS = no_fix(
    "The dataset relies on something that only the main process has. Keep plain settings on self, "
    "and build handles, clients and threads in each worker. In the class body:",
    f"client = {lazy_field()}",
)
_SAVE_DESCRIPTORS = no_fix(
    "Each open file, and each tensor sent to a worker, takes a descriptor. Stack small tensors, "
    "keep files in a lazyres.pool, or raise `ulimit -n`."
)
_AVOID_MOUNTED_PATH = no_fix(
    "Pass the library an open file or the bytes. If it needs a path, give it a local copy:",
    "with lazyres.local(path) as copy:\n    sample = read(copy)",
)


def find_worker_error(evidence: Evidence) -> Iterator[Finding]:
    inspection = evidence.inspection
    inventory = evidence.inventory
    if inspection and (inspection.has_died or inspection.failure):
        message = f"The check's child process {_describe(inspection)}"
        yield finding("worker-error", "dataset", message, no_fix("Debug the line that is shown."))
    failed = _failed_workers(evidence.trials)
    for _, outcome in failed:
        is_arriving = outcome.step in (LAUNCHING, UNPICKLING)
        if inventory.most_tensors and is_arriving and _lacks_descriptors(outcome):
            path, fix = inventory.most_tensors
            yield finding("unpicklable", path, f"{_MANY_TENSORS}\n{outcome.failure}", fix)
            failed = [(method, other) for method, other in failed if method == "fork"]
            break
    # For each cause, the first outcome under each start method.
    causes: dict[Hashable, dict[str, Outcome]] = {}
    for method, outcome in failed:
        if inventory.torch_generators and _lost_a_tensor(outcome):
            for path in inventory.torch_generators:
                yield finding("unpicklable", path, _TORCH_GENERATOR, SEED_IN_WORKER)
        elif not has_unknown_keys(outcome):
            causes.setdefault(_cause(outcome), {}).setdefault(method, outcome)
    for by_method in causes.values():
        yield _mount_finding(by_method, evidence) or _error_finding(by_method, evidence.trials)


def _failed_workers(trials: TrialResults) -> list[tuple[str, Outcome]]:
    """Return each worker that raised or died, with its start method."""
    # If only the value that a field builds makes reading fail, `sample-mismatch` reports that.
    explained = _cause(trials.reference) if trials.reference and field_difference(trials) else None
    return [
        (method, outcome)
        for method, outcome in trials.outcomes()
        if _cause(outcome) not in (None, explained)
    ]


def _cause(outcome: Outcome) -> Hashable:
    """Return a key that is equal for failures with one cause, or None if there was no failure."""
    if outcome.failure:  # its text is left out, since that may hold a worker's pid
        return outcome.failure.kind, culprit(outcome.failure.frames)
    if outcome.has_died:
        return outcome.status, culprit(outcome.stack)
    return None


def _lacks_descriptors(outcome: Outcome) -> bool:
    return any(words in str(outcome.failure) for words in _OUT_OF_DESCRIPTORS)


def _lost_a_tensor(outcome: Outcome) -> bool:
    """Whether a descriptor of shared memory was closed, or reused, on the way to the worker."""
    from lazyres._os.private.torch import REBUILD_FROM_DESCRIPTOR

    error = outcome.failure
    if error is None or outcome.step not in (LAUNCHING, UNPICKLING):
        return False
    in_rebuild = any(frame.function == REBUILD_FROM_DESCRIPTOR for frame in error.frames)
    return in_rebuild or "fds_to_keep" in error.text or "Bad file descriptor" in error.text


def has_unknown_keys(outcome: Outcome) -> bool:
    """Whether a dataset merely refused the indices that were made up for it."""
    error = outcome.failure
    if error is None:
        return False
    if Flag.GUESSED_INDICES in outcome.events:
        return error.kind in ("KeyError", "IndexError", "TypeError")
    if Flag.WHOLE_NUMBERS not in outcome.events or outcome.step.code != "dataset[0]":
        return False
    # As in `index, size = index` or `for i in indices:`, where a sampler gives tuples or lists.
    takes_index_apart = "non-iterable int" in error.text or "'int' object is not" in error.text
    return takes_index_apart and error.frames[-1].function.startswith(("__getitem", "<"))


def _mount_finding(by_method: dict[str, Outcome], evidence: Evidence) -> Finding | None:
    """Return the finding for an error that a mount has caused, or None for any other."""
    error = next(iter(by_method.values())).failure
    if error is None:
        return None
    if error.text.startswith(UNSENT_OPTIONS):
        return finding("unpicklable", "dataset", error.text, without_processes(evidence.loader))
    mount = _mount_named_in(error)
    if mount is None:
        return None
    message = (
        "A worker's error names a mounted file that exists. Unless that file is damaged, this "
        f"library opens files in C, and does not see the mount of {mount.name}. Only Python's own "
        "file functions and some common libraries do. Any other needs lazyres.local:\n"
        f"{format_stack(error.frames)}\n{error}"
    )
    return finding("worker-error", "dataset", message, _AVOID_MOUNTED_PATH)


def _mount_named_in(error: CaughtError) -> Mount | None:
    """Return the mount of a path in a library's error. A missing file is no library's fault."""
    start = error.text.find(ROOT_PREFIX)
    if start < 0 or any(frame.file.startswith(_MOUNT_PACKAGE) for frame in error.frames):
        return None
    text = ROOT_PARENT + error.text[start:]
    for end in _END_OF_PATH.finditer(text):  # a path may itself have spaces
        path = text[: end.start()]
        located = locate(path)
        if located and os.path.exists(path):
            return located.mount
    return None


def _error_finding(by_method: dict[str, Outcome], trials: TrialResults) -> Finding:
    """Return the finding for failures that have one cause."""
    first = next(iter(by_method.values()))
    code = "worker-error"
    message = f"Under {listed(by_method)}, a worker {_describe(first)}"
    fix = _BUILD_IN_WORKERS
    # The reference was started by this method too, so it shares any failure that the method causes.
    method = trials.reference_method
    has_started = first.step not in (LAUNCHING, STARTING, UNPICKLING)
    also_in_reference = (
        has_started and trials.reference and _cause(trials.reference) == _cause(first)
    )
    if also_in_reference and list(by_method) != [method]:
        message += f"\n{_ALSO_WITHOUT_WORKERS}"
        fix = no_fix("Workers are not the cause. Debug it here:", first.step.code)
    elif also_in_reference and list(trials.workers) == [method]:
        prose = f"If this line fails too, workers are not the cause. If it works, {method} is:"
        fix = no_fix(f"{prose} {_ADVICE_BY_METHOD[method]}", first.step.code)
    elif first.step == UNPICKLING and first.failure:
        code = "unpicklable"
        if first.failure.kind in _NOT_FOUND:
            fix = no_fix("Define every class at the top level of a module, as it is imported.")
    elif first.step == STARTING:
        prose = "Workers import the main script. Move what they must not run under this line:"
        fix = no_fix(prose, 'if __name__ == "__main__":')
    if _lacks_descriptors(first):
        fix = _SAVE_DESCRIPTORS
    path = "loader.collate_fn" if first.step == COLLATING else "dataset"
    return finding(code, path, message, fix)


def _describe(outcome: Outcome) -> str:
    """Say how a process failed or died, and where, in words that follow "a worker"."""
    if outcome.failure:
        shown = f"{format_stack(outcome.failure.frames)}\n{outcome.failure}".lstrip("\n")
        return f"failed while {outcome.step.text}:\n{shown}"
    how = _describe_exit(outcome.status or 0)
    hint = " The system does that when memory runs out." if how.endswith("SIGKILL") else ""
    end_of_stderr = "\n".join(f"  {line[:200]}" for line in outcome.stderr.splitlines()[-4:])
    where = format_stack(outcome.stack) or end_of_stderr
    return f"{how} while {outcome.step.text}.{hint}\n{where}".strip()


def _describe_exit(status: int) -> str:
    if status > 255:  # Windows lists its crashes in hexadecimal
        return f"exited with code 0x{status:X}"
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def find_unpicklable_sample(evidence: Evidence) -> Iterator[Finding]:
    for _, outcome in evidence.trials.outcomes():
        reading = outcome.last(SampleReading)
        if reading and reading.unpicklable_sample:
            name, error = reading.unpicklable_sample
            message = (
                f"A worker loads {name}, but cannot send it to the main process, which then waits "
                f"for ever or fails:\n{error}"
            )
            prose = "Return the data itself, not a handle or part of an autograd graph. Such as:"
            fix = no_fix(prose, "return h5_dataset[...], file.read(), tensor.detach()")
            yield finding("worker-error", "dataset", message, fix)
            return


def find_worker_hang(evidence: Evidence) -> Iterator[Finding]:
    trials = evidence.trials
    timeout = evidence.timeout
    if evidence.inspection and evidence.inspection.is_stuck:
        message = f"The check was {_describe_hang(evidence.inspection, timeout)}"
        prose = "Pickling and the sampler must not wait for a lock, a thread or the network."
        yield finding("worker-hang", "dataset", message, _or_longer_timeout(prose, timeout))
    stuck = [(method, outcome) for method, outcome in trials.outcomes() if outcome.is_stuck]
    if not stuck:
        return
    # After a short timeout some workers may still be starting. Those in the user's code say more.
    in_users_code = [(method, outcome) for method, outcome in stuck if user_frames(outcome.stack)]
    stuck = in_users_code or stuck
    methods = list(dict.fromkeys(method for method, _ in stuck))
    outcomes = [outcome for _, outcome in stuck]
    shown = next((outcome for outcome in outcomes if outcome.stack), outcomes[0])
    message = f"Under {listed(methods)}, a worker was {_describe_hang(shown, timeout)}"
    if shown.step == STARTING:
        fix = _or_longer_timeout("Workers import the main script, which may be slow.", timeout)
    elif trials.reference and trials.reference.is_stuck and methods != [trials.reference_method]:
        message += f"\n{_ALSO_WITHOUT_WORKERS}"
        fix = _or_longer_timeout("Give the call on that line a timeout.", timeout)
    elif methods == ["fork"]:
        message += f"\n{_INHERITED_LOCK}"
        make_fix = with_spawn if evidence.can_spawn else without_processes
        fix = make_fix(evidence.loader)
    else:
        prose = "A worker has none of the main process's threads. Build pools in fields."
        fix = _or_longer_timeout(prose, timeout)
    yield finding("worker-hang", "dataset", message, fix)


def _describe_hang(outcome: Outcome, timeout: float) -> str:
    where = f":\n{format_stack(outcome.stack)}" if outcome.stack else "."
    return f"still {outcome.step.text} after {timeout:g} s{where}"


def _or_longer_timeout(prose: str, timeout: float) -> Advice:
    longer = max(60, timeout * 5)
    return no_fix(f"{prose} If it is only slow:", f"lazyres.check(dataset, timeout={longer:g})")


def find_unsafe_host(evidence: Evidence) -> Iterator[Finding]:
    if evidence.starts_no_processes:
        return
    no_workers = loader_fix(Fix.NO_WORKERS, evidence.loader, worker_type=None)
    if gevent.is_patched("socket"):
        message = (
            "gevent has patched this process. Its sockets do not block, so the stock DataLoader "
            "fails with BlockingIOError when a worker passes it a tensor."
        )
        yield finding("unsafe-host", "dataset", message, no_workers)
    if multiprocessing.current_process().daemon:
        message = (
            "This process is daemonic, as a Celery or multiprocessing.Pool worker is, and may not "
            "have children. The stock DataLoader cannot start its workers."
        )
        yield finding("unsafe-host", "dataset", message, no_workers)
    debugger = _attached_debugger()
    if debugger:
        message = (
            f"A debugger ({debugger}) is attached. Workers may stall as it attaches to them, and "
            "a breakpoint in one has no terminal."
        )
        yield finding("unsafe-host", "dataset", message, without_processes(evidence.loader))


def _attached_debugger() -> str | None:
    # A notebook kernel imports pydevd whether or not anything is attached.
    get_debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    if get_debugger and get_debugger():
        return "pydevd"
    tracer = sys.gettrace()
    if tracer is None:
        return None
    owner = getattr(tracer, "__self__", tracer)
    module = getattr(owner, "__module__", type(owner).__module__)
    package = str(module).partition(".")[0]
    return None if package in ("coverage", "hypothesis", "trace") else package
