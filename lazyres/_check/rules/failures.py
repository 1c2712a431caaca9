"""`worker-error`: a library that opens files in C, and so does not see a mounted folder.

Nothing of such a call reaches lazyres. The evidence is what the library says about it.

`unsafe-host`: a process or machine in which worker processes fail, whatever the dataset.

`worker-hang`: a process that was still busy when the time was up, and its stack.

`worker-error`: an exception, a crash, or a sample that cannot leave its worker.
"""

import multiprocessing
import os
import re
import shutil
import signal
import sys
from collections.abc import Hashable, Iterator

from lazyres._adopt.recipes.base import lazy_field
from lazyres._check import events as stacks
from lazyres._check import evidence as loaders
from lazyres._check import graph
from lazyres._check.advice import Advice, Fix, local_copy, no_fix
from lazyres._check.events import LAUNCHING, STARTING, UNPICKLING, Flag, Outcome
from lazyres._check.evidence import Evidence, SampleReading, TrialResults
from lazyres._check.report import Finding, finding, listed
from lazyres._check.rules.mismatch import field_difference
from lazyres._check.rules.sharing import SEED_IN_WORKER
from lazyres._check.samples import COLLATING
from lazyres._mount import folder
from lazyres._mount.folder import ROOT_PARENT, ROOT_PREFIX, UNSENT_OPTIONS, Mount, locate, mounts
from lazyres._objects import code
from lazyres._objects.walk import Node
from lazyres._os import gevent
from lazyres._runtime.sizes import format_size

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


def find_worker_error(evidence: Evidence) -> Iterator[Finding]:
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
        elif not has_unknown_keys(outcome) and not explains(evidence, outcome):
            causes.setdefault(_cause(outcome), {}).setdefault(method, outcome)
    yield from (_finding(by_method, trials) for by_method in causes.values())
    yield from _unpicklable_sample(trials)


def _lacks_files(outcome: Outcome) -> bool:
    return any(words in str(outcome.failure) for words in _OUT_OF_DESCRIPTORS)


def _lost_a_tensor(outcome: Outcome) -> bool:
    """Whether a descriptor of shared memory was closed, or reused, on the way to the worker."""
    from lazyres._os.private.torch import REBUILD_FROM_DESCRIPTOR

    if outcome.step not in (LAUNCHING, UNPICKLING) or (failure := outcome.failure) is None:
        return False
    in_rebuild = any(frame.function == REBUILD_FROM_DESCRIPTOR for frame in failure.frames)
    return in_rebuild or "fds_to_keep" in failure.text or "Bad file descriptor" in failure.text


def has_unknown_keys(outcome: Outcome) -> bool:
    """Whether a dataset merely refused the indices that were made up for it."""
    if (failure := outcome.failure) is None:
        return False
    if Flag.GUESSED_INDICES in outcome.events:
        return failure.kind in ("KeyError", "IndexError", "TypeError")
    # As in `index, size = index` or `for i in indices:`, where a sampler gives tuples or lists.
    takes_apart = "non-iterable int" in failure.text or "'int' object is not" in failure.text
    at_once = takes_apart and outcome.step.code == "dataset[0]"
    in_getitem = at_once and failure.frames[-1].function.startswith(("__getitem", "<"))
    return in_getitem and Flag.WHOLE_NUMBERS in outcome.events


def _what(outcome: Outcome) -> str:
    if outcome.failure is None:
        return _crash(outcome)
    shown = f"{stacks.format_stack(outcome.failure.frames)}\n{outcome.failure}".lstrip("\n")
    return f"failed while {outcome.step.text}:\n{shown}"


def _crash(outcome: Outcome) -> str:
    """How a process died, and where."""
    status = outcome.status or 0
    code = f"0x{status:X}" if status > 255 else status  # Windows lists its crashes so
    how = f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with code {code}"
    hint = " The system does that when memory runs out." if how.endswith("SIGKILL") else ""
    last_words = "\n".join(f"  {line[:200]}" for line in outcome.stderr.splitlines()[-4:])
    where = stacks.format_stack(outcome.stack) or last_words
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
        if (reading := outcome.last(SampleReading)) and reading.unpicklable_sample:
            name, failure = reading.unpicklable_sample
            message = (
                f"A worker loads {name}, but cannot send it to the main process, which then waits "
                f"for ever or fails:\n{failure}"
            )
            advice = "Return the data itself, not a handle or part of an autograd graph. Such as:"
            remedy = no_fix(advice, "return h5_dataset[...], file.read(), tensor.detach()")
            yield finding("worker-error", "dataset", message, remedy)
            return


_INHERITED = (
    "Unless that line is only slow, it waits for a thread or a lock of the main process. A forked "
    "worker has none of those threads, and a pool such as polars' or tokenizers' belongs to the "
    "whole process, so no field can rebuild it."
)


def find_worker_hang(evidence: Evidence) -> Iterator[Finding]:
    trials, timeout = evidence.trials, evidence.timeout
    if evidence.inspection and evidence.inspection.is_stuck:
        message = f"The check was {_still(evidence.inspection, timeout)}"
        advice = "Pickling and the sampler must not wait for a lock, a thread or the network."
        yield finding("worker-hang", "dataset", message, _longer_timeout(advice, timeout))
    stuck = [(method, outcome) for method, outcome in trials.outcomes() if outcome.is_stuck]
    # After a short timeout some may still be starting. Those in the user's code say more.
    stuck = [
        (method, outcome) for method, outcome in stuck if stacks.user_frames(outcome.stack)
    ] or stuck
    if not stuck:
        return
    first = next((outcome for _, outcome in stuck if outcome.stack), stuck[0][1])
    methods = list(dict(stuck))
    message = f"Under {listed(methods)}, a worker was {_still(first, timeout)}"
    if first.step == STARTING:
        remedy = _longer_timeout("Workers import the main script, which may be slow.", timeout)
    elif trials.reference and trials.reference.is_stuck and methods != [trials.reference_method]:
        message += "\nThe same happens without workers."
        remedy = _longer_timeout("Give the call on that line a timeout.", timeout)
    elif methods == ["fork"]:
        message += f"\n{_INHERITED}"
        cure = loaders.with_spawn if evidence.can_spawn else loaders.without_processes
        remedy = cure(evidence.loader)
    else:
        advice = "A worker has none of the main process's threads. Build pools in fields."
        remedy = _longer_timeout(advice, timeout)
    yield finding("worker-hang", "dataset", message, remedy)


def _still(outcome: Outcome, timeout: float) -> str:
    where = f":\n{stacks.format_stack(outcome.stack)}" if outcome.stack else "."
    return f"still {outcome.step.text} after {timeout:g} s{where}"


def _longer_timeout(advice: str, timeout: float) -> Advice:
    more = max(60, timeout * 5)
    return no_fix(f"{advice} If it is only slow:", f"lazyres.check(dataset, timeout={more:g})")


_SHARED_MEMORY = "/dev/shm"
_LEAST = 32 * 2**20
# Two batches of 32 are in flight for each worker. Huge samples come in smaller batches.
_IN_FLIGHT, _MOST_IN_FLIGHT = 2 * 32, 2**30


def find_unsafe_host(evidence: Evidence) -> Iterator[Finding]:
    if evidence.starts_no_processes:
        return
    fix = loaders.loader_fix(Fix.NO_WORKERS, evidence.loader, worker_type=None)
    if gevent.is_patched("socket"):
        message = (
            "gevent has patched this process. Its sockets do not block, so the stock DataLoader "
            "fails with BlockingIOError when a worker passes it a tensor."
        )
        yield finding("unsafe-host", "dataset", message, fix)
    if multiprocessing.current_process().daemon:
        message = (
            "This process is daemonic, as a Celery or multiprocessing.Pool worker is, and may not "
            "have children. The stock DataLoader cannot start its workers."
        )
        yield finding("unsafe-host", "dataset", message, fix)
    if debugger := _debugger():
        message = (
            f"A debugger ({debugger}) is attached. Workers may stall as it attaches to them, and "
            "a breakpoint in one has no terminal."
        )
        yield finding("unsafe-host", "dataset", message, loaders.without_processes(evidence.loader))
    yield from _shared_memory(evidence)


def _debugger() -> str | None:
    # A notebook kernel imports pydevd whether or not anything is attached.
    attached = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    if attached and attached():
        return "pydevd"
    if (tracer := sys.gettrace()) is None:
        return None
    owner = getattr(tracer, "__self__", tracer)
    package = str(getattr(owner, "__module__", type(owner).__module__)).partition(".")[0]
    return None if package in ("coverage", "hypothesis", "trace") else package


def free_shared_memory() -> float:
    try:
        return shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        return float("inf")  # not Linux


def _shared_memory(evidence: Evidence) -> Iterator[Finding]:
    held_bytes = evidence.inventory.tensor_bytes if evidence.with_pickling else 0
    sizes = [r.sample_bytes for each in evidence.trials.readings().values() for r in each]
    in_flight = min(_MOST_IN_FLIGHT, max(sizes, default=0) * _IN_FLIGHT * evidence.plan.num_workers)
    need, free = max(_LEAST, held_bytes + in_flight), free_shared_memory()
    if free < need:
        message = (
            f"{_SHARED_MEMORY} has {format_size(free)} free, and workers need about "
            f"{format_size(need)} of shared memory for their tensors. When it runs out they die "
            "of a bus error. Give the container more, as with docker run --shm-size=8g."
        )
        yield finding("unsafe-host", "dataset", message, loaders.without_processes(evidence.loader))


_NOT_OPENED = re.compile(
    r"no such file|not found|(?:not|n't) exist|(?:unable to|failed to|not|n't|error) (?:open|find)",
    re.IGNORECASE,
)
_MOUNTING = os.path.dirname(folder.__file__)
_DEPTH = 3  # as in {"train": [(path, label), ...]}


def find_unseen_mount(evidence: Evidence) -> Iterator[Finding]:
    """One finding for each mount."""
    found: dict[tuple[str, bool], Finding] = {}
    for _, outcome in evidence.trials.outcomes():
        if outcome.failure and outcome.failure.text.startswith(UNSENT_OPTIONS):
            fix = loaders.without_processes(evidence.loader)
            found["", False] = finding("unpicklable", "dataset", outcome.failure.text, fix)
        elif unseen := _unseen(evidence, outcome):
            mount, shown = unseen
            message = (
                f"A library or program does not see the mount of {mount.name}. Only Python's own "
                f"file functions, h5py, cv2.imread and torchvision do:\n{shown}"
            )
            fix = local_copy(mount.root, *mount.shown_arguments())
            found.setdefault((mount.root, True), finding("worker-error", "dataset", message, fix))
    yield from found.values()


def explains(evidence: Evidence, outcome: Outcome) -> bool:
    failure = outcome.failure
    return bool(failure and (failure.text.startswith(UNSENT_OPTIONS) or _unseen(evidence, outcome)))


def _unseen(evidence: Evidence, outcome: Outcome) -> tuple[Mount, str] | None:
    if (failure := outcome.failure) and _NOT_OPENED.search(failure.text):
        mount = _mount_named(failure.text)
        is_ours = any(frame.file.startswith(_MOUNTING) for frame in failure.frames)
        if not mount and not re.search(r"[/\\]", failure.text) and evidence.inventory.mounted:
            mount = mounts[evidence.inventory.mounted[0][1]]  # sqlite does not say which file
        if mount and not is_ours:
            return mount, f"{stacks.format_stack(failure.frames)}\n{failure}"
    # Some only print a complaint, and give no data.
    for line in filter(_NOT_OPENED.search, outcome.stderr.splitlines()):
        if mount := _mount_named(line):
            return mount, f"  {line[:300]}"
    return None


def _mount_named(text: str) -> Mount | None:
    """That of a path in the text which exists. A path that does not is no library's fault."""
    rest = ROOT_PARENT + text[text.find(ROOT_PREFIX) :] if ROOT_PREFIX in text else ""
    for end in re.finditer(r"""['"`>)]|[:,;.]?(?:\s|$)""", rest):
        if os.path.exists(path := rest[: end.start()]) and (place := locate(path)):
            return place.mount
    return None


def paths_read(nodes: list[Node]) -> list[tuple[str, str]]:
    """The attributes that hold paths in a mount and that a sample's code names, with its root."""
    found = []
    for node in nodes if mounts else ():
        if hasattr(type(node.value), "__getitem__") or hasattr(type(node.value), "__iter__"):
            for name, value in graph.attributes(node.value).items():
                root = _root_in(value, _DEPTH)
                if root and name in code.attributes_named(
                    type(node.value), ["__getitem__", "__iter__"]
                ):
                    found.append((f"{node.path}.{name}", root))
    return found


def _root_in(value: object, depth: int) -> str | None:
    if type(value) is str or type(value).__module__.startswith("pathlib"):
        place = locate(str(value))
        return place and place.mount.root
    if depth and type(value) in (list, tuple, dict):
        items = iter(value.values() if isinstance(value, dict) else value)  # type: ignore[call-overload]
        roots = (_root_in(item, depth - 1) for _, item in zip(range(8), items, strict=False))
        return next(filter(None, roots), None)
    return None


def doubts(evidence: Evidence) -> Iterator[str]:
    """`cv2.VideoCapture` neither raises nor prints: it gives no frames."""
    outcomes = [outcome for _, outcome in evidence.trials.outcomes()]
    is_quiet = not any(Flag.READ_OBJECTS in o.events or _unseen(evidence, o) for o in outcomes)
    if evidence.inventory.mounted and evidence.trials.readings() and is_quiet:
        yield (
            f"{evidence.inventory.mounted[0][0]} leads into a mount, but no sample opened a file "
            "there. If they should, their library does not see the folder, and their data is "
            "missing. Give it a local copy, with an object store's `store.path(key)`."
        )
