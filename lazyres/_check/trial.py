"""Running a check's jobs in child processes, which end on time and leave nothing behind.

On Linux a child is forked, and so has the dataset as the caller has it. Elsewhere it is spawned,
and gets a copy. `run_trials` starts all the children of a round side by side.
"""

import abc
import contextlib
import ctypes
import dataclasses
import functools
import gc
import math
import mmap
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from lazyres._check import descriptors, probe
from lazyres._check.events import (
    LAUNCHING,
    SAMPLING,
    STARTING,
    UNPICKLING,
    CaughtError,
    EventLog,
    Flag,
    Outcome,
)
from lazyres._check.evidence import Evidence, ReadPlan, TrialResults
from lazyres._check.measures import seed_globals
from lazyres._check.samples import draw_indices
from lazyres._objects.pickling import ByValuePickler, Reduced, Script, is_definition
from lazyres._os import children, gevent
from lazyres._os.children import KILL_SECONDS, POLL_SECONDS, Child
from lazyres._os.private.multiprocessing import (
    as_if_spawning,
    run_as_spawned,
    spawn_preparation,
    spawned_interpreter,
    start_afresh,
    unlink_semaphores,
)

#: One of the functions of `probe`, with all but its last three arguments bound.
TrialJob = Callable[[Any, ReadPlan, EventLog], object]

#: An environment variable that is set in every process that a check starts.
INSIDE_CHECK = "LAZYRES_INSIDE_CHECK"

# A dataset may work in workers alone. So the references get only this much longer than the
# workers, or as long again as those took. A fix may first have to copy a large container.
_GRACE_SECONDS = 5.0
_FIX_GRACE_SECONDS = 20.0
_STACK_SECONDS = 0.3  # for a stuck process to be scheduled and write its stack
_ALIGNMENT = 64  # of a tensor's data, as torch's own allocator has it
_SPAWNED_PROGRAM = (
    "import sys; sys.path[:] = {path!a}; "
    "from {module} import spawned_main; spawned_main({log!a}, {deadline})"
)


def run_trials(
    evidence: Evidence, folder: Path, methods: list[str], plan: ReadPlan, fixes: list[str]
) -> TrialResults:
    """Read the plan's samples in workers under each start method, and in the references.

    Without fork, `methods` is spawn alone. Nothing that needs the caller's own handles is tried
    then: neither a fix, nor the value that a field has replaced.
    """
    inventory = evidence.inventory
    launcher_class = _ForkLauncher if evidence.forks else _SpawnLauncher
    launcher = launcher_class(evidence, plan, folder)
    as_caller = None
    fixed = {}
    with launcher.running:
        workers = {method: launcher.start_workers(method) for method in methods}
        references = [launcher.start_reference()]
        if evidence.forks:
            if inventory.assigned and not plan.only_index:
                as_caller = launcher.start(probe.read_as_caller)
                references.append(as_caller)
            for fix in fixes:
                job = functools.partial(probe.read_after_fix, fix, evidence.loader)
                fixed[fix] = launcher.start(job)
        grace = _FIX_GRACE_SECONDS if fixed else _GRACE_SECONDS
        all_workers: list[Child] = [child for each in workers.values() for child in each]
        _wait_for(all_workers, [*references, *fixed.values()], plan.deadline, grace)
    results = TrialResults(
        reference=references[0].log.read(),
        reference_method="fork" if evidence.forks else "spawn",
        as_caller=as_caller.log.read() if as_caller else None,
        fixed={fix: child.log.read() for fix, child in fixed.items()},
    )
    for method, started in workers.items():
        outcomes = launcher.worker_outcomes(started)
        if outcomes:
            results.workers[method] = outcomes
        else:
            results.skipped.append(method)
    return results


def run_forked(job: Callable[[EventLog], object], folder: Path, deadline: float) -> Outcome:
    """Run one job in a forked child, and wait for it."""
    child = _SupervisedChild(job, EventLog.new_in(folder), deadline)
    try:
        child.wait(deadline)
    finally:
        child.stop()
    return child.log.read()


def is_under_gevent() -> bool:
    return gevent.is_patched("socket", "threading", "time")


class _LoggedChild(Child):
    """A child that runs a job of the check's. After `stop`, its log is complete."""

    log: EventLog


def _wait_for(workers: list[Child], references: list[Child], deadline: float, grace: float) -> None:
    started = time.monotonic()
    for child in workers:
        child.wait(deadline)
    now = time.monotonic()
    for child in references:
        child.wait(min(deadline, now + max(grace, now - started)))


def _isolate(log: EventLog, deadline: float | None = None) -> None:
    """Cut a new child loose from the caller's terminal, child processes and warning filters."""
    os.environ[INSIDE_CHECK] = "1"
    children.silence_stdio()
    log.record_stderr_and_stack(deadline)
    start_afresh(log.tracker_path)
    warnings.simplefilter("ignore")  # a test runner may have made them errors


class _Launcher(abc.ABC):
    """Starts the children of one round, in one of the two ways."""

    def __init__(self, evidence: Evidence, plan: ReadPlan, folder: Path) -> None:
        self.evidence = evidence
        self.plan = plan
        self.folder = folder
        #: Leaving this stops all the children.
        self.running = contextlib.ExitStack()

    def start(self, job: TrialJob) -> _LoggedChild:
        child = self._make_child(job, EventLog.new_in(self.folder))
        self.running.callback(child.stop)
        return child

    @abc.abstractmethod
    def _make_child(self, job: TrialJob, log: EventLog) -> _LoggedChild: ...

    @abc.abstractmethod
    def start_reference(self) -> _LoggedChild: ...

    @abc.abstractmethod
    def start_workers(self, method: str) -> list[_LoggedChild]: ...

    @abc.abstractmethod
    def worker_outcomes(self, started: list[_LoggedChild]) -> list[Outcome]:
        """What became of the workers. Empty if they could not be sent the script's classes."""


class _ForkLauncher(_Launcher):
    """Forks one child for each start method, in which a real loader starts the workers."""

    def _make_child(self, job: TrialJob, log: EventLog) -> _LoggedChild:
        bound = functools.partial(job, self.evidence.dataset, self.plan)
        return _SupervisedChild(bound, log, self.plan.deadline)

    def start_reference(self) -> _LoggedChild:
        has_handles = self.evidence.inventory.has_handles
        return self.start(functools.partial(probe.read_with_new_fields, has_handles))

    def start_workers(self, method: str) -> list[_LoggedChild]:
        from_main = self.evidence.inventory.from_main
        job = functools.partial(probe.run_workers, method, self.evidence.script, from_main)
        return [self.start(job)]

    def worker_outcomes(self, started: list[_LoggedChild]) -> list[Outcome]:
        log = started[0].log
        parent = log.read()
        if Flag.SKIPPED in parent.events:
            return []
        workers = []
        for worker_id in range(self.plan.num_workers):
            worker = log.of_worker(worker_id).read()
            # A worker's own stderr begins only once it has imported the main script.
            workers.append(dataclasses.replace(worker, stderr=worker.stderr or parent.stderr))
        if parent.step == probe.JOINING and not parent.failure:
            return workers
        # A worker that dies as it starts breaks its parent's pipe, or leaves it blocked on it.
        broken = [worker for worker in workers if worker.failure or worker.status or worker.stack]
        return broken or [parent]


class _SupervisedChild(_LoggedChild):
    """A job in a forked child, below a forked supervisor.

    The supervisor runs no code of the dataset's, so it cannot be stuck. It kills all processes
    below it when the job ends, when it is told to, at the deadline, or when the caller dies.
    """

    def __init__(self, job: Callable[[EventLog], object], log: EventLog, deadline: float) -> None:
        self.log = log
        self._job = job
        self._deadline = deadline
        self._stop_file = log.path.with_suffix(".stop")
        self._caller = os.getpid()
        self._supervisor = children.ForkedChild(self._supervise)

    def has_ended(self) -> bool:
        return self._supervisor.has_ended()

    def stop(self) -> None:
        self._stop_file.touch()
        self.wait(time.monotonic() + _STACK_SECONDS + KILL_SECONDS + 2)
        self._supervisor.stop()  # a fork hook of the caller's may have held it up

    def _supervise(self) -> None:
        with self.log.catching():
            gc.freeze()  # the finalizers of the caller's garbage are the caller's to run
            children.reset_signals(signal.SIG_DFL)
            group = children.ForkedGroup(self._start_job)
            try:
                self._watch(group)
            finally:
                group.stop()
                unlink_semaphores(self.log.tracker_path)
                if self._caller_has_died():
                    shutil.rmtree(self.log.path.parent, ignore_errors=True)

    def _watch(self, group: children.ForkedGroup) -> None:
        sleep = gevent.unpatched("time", "sleep")
        while time.monotonic() < self._deadline and not self._stop_file.exists():
            if group.has_ended() or self._caller_has_died():
                self.log.record_exit(group.exit_code)
                return
            sleep(POLL_SECONDS)
        group.ask_for_stacks()
        sleep(_STACK_SECONDS)

    def _caller_has_died(self) -> bool:
        return os.getppid() != self._caller

    def _start_job(self) -> None:
        if is_under_gevent():
            # Or at its first wait the child would start serving the caller's requests.
            children.continue_on_new_thread(self._run_job)
        self._run_job()

    def _run_job(self) -> None:
        import torch

        with self.log.catching():
            descriptors.unshare_file_positions()
            _isolate(self.log)
            torch.set_num_threads(1)  # as a worker does: OpenMP's threads are gone after a fork
            self._job(self.log)
            self.log.add(Flag.FINISHED)


class _DatasetCopy(NamedTuple):
    """What a spawned child is sent, in the order in which it must be unpickled."""

    #: Fills the child's `__main__`, which is empty if the child has not imported the script.
    definitions: Reduced
    dataset: Any
    plan: ReadPlan
    #: A loader's sampler and batch sampler. To draw from the caller's own would advance them.
    samplers: tuple[Any, Any] | None


class _SpawnLauncher(_Launcher):
    """Spawns each worker directly, with a copy of the dataset."""

    def __init__(self, evidence: Evidence, plan: ReadPlan, folder: Path) -> None:
        super().__init__(evidence, plan, folder)
        named = probe.definitions_in_main(evidence.inventory.from_main)
        definitions = Reduced(probe.define_in_main, lambda: (named,))
        samplers = None
        if evidence.inventory.can_copy_sampler:
            samplers = evidence.loader.sampler, evidence.loader.batch_sampler
        self._copy = _DatasetCopy(definitions, evidence.dataset, plan, samplers)
        self._sender = _Sender(evidence.script, folder / uuid.uuid4().hex)

    def _make_child(self, job: TrialJob, log: EventLog) -> _LoggedChild:
        return _SpawnedChild(job, self._copy, self._sender, log)

    def start_reference(self) -> _LoggedChild:
        return self.start(functools.partial(probe.read_without_workers, also_overlapped=True))

    def start_workers(self, method: str) -> list[_LoggedChild]:
        worker_ids = range(self.plan.num_workers)
        return [self.start(functools.partial(probe.become_worker, each)) for each in worker_ids]

    def worker_outcomes(self, started: list[_LoggedChild]) -> list[Outcome]:
        workers = [child.log.read() for child in started]
        was_not_pickled = workers[0].failure and workers[0].step == LAUNCHING
        if was_not_pickled and not self.evidence.script.is_guarded:
            return []  # the script's classes went by value, and name a global that cannot go
        return workers


class _SpawnedChild(_LoggedChild):
    """A job in a new interpreter. If the dataset's pickling fails or hangs, none is started.

    The child runs multiprocessing's own code, but `Process.start` is not used. That would run a
    script without a guard again, refuse a daemonic caller, fix the start method, leave a resource
    tracker running, and block on its pipe for as long as the child is stuck in an import.
    """

    def __init__(self, job: TrialJob, copy: _DatasetCopy, sender: "_Sender", log: EventLog) -> None:
        self.log = log
        self._deadline = copy.plan.deadline
        self._group: children.SpawnedGroup | None = None
        # The file has no name, since a dataset may hold secrets.
        self._pickles = tempfile.TemporaryFile(dir=log.path.parent)  # noqa: SIM115
        log.add(LAUNCHING)
        try:
            passed = children.call_by(self._deadline, lambda: self._pickle(job, copy, sender))
        except Exception as error:
            log.add(CaughtError.of(error))
        except children.TimeIsUp:
            pass  # the log shows a child that is stuck
        else:
            self._spawn(passed)

    def has_ended(self) -> bool:
        return self._group is None or self._group.has_ended()

    def wait(self, until: float = math.inf) -> None:
        if until >= self._deadline:  # then the child writes its stack
            until += _STACK_SECONDS
        super().wait(until)

    def stop(self) -> None:
        with self._pickles:
            if self._group:
                status = self._group.exit_code if self._group.has_ended() else None
                self._group.stop()
                self.log.record_exit(status)
                unlink_semaphores(self.log.tracker_path)

    def _pickle(self, job: TrialJob, copy: _DatasetCopy, sender: "_Sender") -> set[int]:
        """Write the child's input, and return the descriptors that it must inherit."""
        # The log is unpickled after the script's import and before the dataset, and logs that.
        log = Reduced(_log_unpickling, lambda: (self.log,))
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_run_on_copy, args=(log, copy, job), daemon=True)
        with as_if_spawning() as passed:
            sender.dump(spawn_preparation(imports_main=sender.script.is_guarded), self._pickles)
            sender.dump(process, self._pickles)
        self._pickles.seek(0)
        return passed

    def _spawn(self, passed: set[int]) -> None:
        self.log.add(STARTING)
        path = [entry for entry in sys.path if type(entry) is str]
        program = _SPAWNED_PROGRAM.format(
            path=path, module=__name__, log=str(self.log.path), deadline=self._deadline
        )
        command = [*spawned_interpreter(), "-c", program]
        with open(self.log.stderr_path, "ab") as stderr:
            self._group = children.SpawnedGroup(command, passed, self._pickles, stderr)


def spawned_main(log_path: str, deadline: float) -> NoReturn:
    """The start of a spawned child, which finds its pickles on stdin."""
    children.end_with_parent()
    pickles = os.dup(0)
    log = EventLog(Path(log_path))
    with log.catching():
        _isolate(log, deadline)
        run_as_spawned(pickles)
    os._exit(1)


def _log_unpickling(log: EventLog) -> EventLog:
    log.add(UNPICKLING)
    return log


def _run_on_copy(log: EventLog, copy: _DatasetCopy, job: TrialJob) -> NoReturn:
    with log.catching():
        plan = copy.plan
        if copy.samplers is not None:
            log.add(SAMPLING)
            seed_globals(plan.seed)  # so that every child draws the same
            plan = dataclasses.replace(plan, drawn=draw_indices(copy.dataset, *copy.samplers))
        job(copy.dataset, plan, log)
        log.add(Flag.FINISHED)
    os._exit(0)  # the `__del__` of a copy might remove a folder that the original still uses


class _Sender:
    """Pickles as a loader does, except for tensors, whose data it copies to the file `path`.

    A loader moves the caller's tensors to shared memory. A sample that changes one in place, as
    `self.images[index].div_(255)` does, would then change the caller's data at every read.
    """

    def __init__(self, script: Script, path: Path) -> None:
        self.script = script
        self._path = path
        # By address and size, each storage and its offset in the file. The storage is kept, so that
        # no other can get its address.
        self._written: dict[tuple[int, int], tuple[Any, int]] = {}

    def dump(self, value: object, file: IO[bytes]) -> None:
        _CopyPickler(file, self).dump(value)

    def reduce_storage(self, storage: Any) -> tuple[Any, ...]:
        address = storage.data_ptr()
        size = storage.nbytes()
        if (address, size) not in self._written:
            with open(self._path, "ab") as file:
                self._written[address, size] = storage, file.tell()
                file.write((ctypes.c_char * size).from_address(address))
                file.write(bytes(-size % _ALIGNMENT))
        _, offset = self._written[address, size]
        return _load_storage, (self._path, offset, size)


class _CopyPickler(ByValuePickler):
    def __init__(self, file: IO[bytes], sender: _Sender) -> None:
        super().__init__(file, for_worker=True)
        self._sender = sender

    def reducer_override(self, value: Any) -> Any:
        if type(value) is sys.modules["torch"].UntypedStorage and value.device.type == "cpu":
            return self._sender.reduce_storage(value) if value.nbytes() else NotImplemented
        # The child imports a guarded script. It must then look up by name what a loader's worker
        # would, or the check could not show that a name is missing there.
        script = self._sender.script
        is_of_main = is_definition(value) and value.__module__ == "__main__"
        if is_of_main and script.is_guarded and not script.must_send(value):
            return NotImplemented
        return super().reducer_override(value)


def _load_storage(path: Path, offset: int, size: int) -> Any:
    import torch

    data = torch.frombuffer(_private_map(path), dtype=torch.uint8, count=size, offset=offset)
    return data.untyped_storage()


@functools.cache
def _private_map(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
