"""In a forked child, start the workers of one start method, and have each of them read."""

import functools
import multiprocessing
import pickle
import sys
from collections.abc import Iterable
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.processes import descriptors
from lazyres.diagnose.processes.events import LAUNCHING, UNPICKLING, EventLog, Failure, Mark, Step
from lazyres.diagnose.worker_runs.plan import Plan
from lazyres.diagnose.worker_runs.probe import read_in_worker

assert sys.platform != "win32"

JOINING = Step("being waited for")


def worker_log(trial: EventLog, worker_id: int) -> EventLog:
    return EventLog(trial.path.with_name(f"{trial.path.name}-{worker_id}"))


def run_trial(
    method: str, script: Script, from_main: set[str], dataset: Any, plan: Plan, log: EventLog
) -> None:
    import torch
    from torch.utils import data

    from lazyres.loading.loader import DataLoader
    from lazyres.system.private.torch import ignore_dead_workers

    multiprocessing.set_start_method(method, force=True)  # for what the dataset itself starts
    definitions = b""
    if method != "fork" and not (script.is_imported and script.is_guarded):
        try:
            definitions = _instead_of_main(from_main)
        except Exception:
            log.add(Mark.SKIPPED)
            return
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(["torch", __name__])  # one import for all workers
    context = _Context(method, log, definitions)
    probe = functools.partial(_probe, plan, method == "fork" and plan.watches, log)
    loader = (DataLoader if plan.by_value else data.DataLoader)(
        dataset,
        num_workers=plan.num_workers,
        multiprocessing_context=context,
        worker_init_fn=probe,
        # Ranks may all have one global seed. Their random streams must not look repeated for that.
        generator=torch.Generator().manual_seed(plan.seed),
        # Nothing is asked of the workers, so the dataset's own code runs in them alone.
        sampler=None if isinstance(dataset, data.IterableDataset) else [],
    )
    ignore_dead_workers()
    log.add(LAUNCHING)
    with log.catching():
        context.keep = iter(loader)
        log.add(JOINING)
    for worker_id, process in enumerate(context.processes):
        if process.pid:
            process.join()
        worker_log(log, worker_id).record_exit(process.exitcode)


def _instead_of_main(names: Iterable[str]) -> bytes:
    """Keep workers from running the caller's script again, and pack what they need from it."""
    import cloudpickle

    main = vars(sys.modules["__main__"])
    packed: bytes = cloudpickle.dumps({name: main[name] for name in names if name in main})
    main["__spec__"] = None
    main.pop("__file__", None)
    return packed


class _Context(BaseContext):
    """A start method's context that keeps its processes, and has them report from the start."""

    def __init__(self, method: str, log: EventLog, definitions: bytes) -> None:
        self._name, self._log, self._definitions = method, log, definitions
        self.processes: list[Any] = []
        #: The loader's iterator, which would shut the workers down if it were dropped.
        self.keep: object = None

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._name

    def Process(self, target: Any, args: tuple[Any, ...]) -> Any:
        log = worker_log(self._log, len(self.processes))
        context: Any = multiprocessing.get_context(self._name)
        bootstrap = _Bootstrap(log, self._definitions)
        self.processes.append(context.Process(target=_start, args=(bootstrap, target, args)))
        return self.processes[-1]


class _Bootstrap:
    """Is unpickled before the dataset, so that a worker reports a failure to load that too."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _bootstrap, self.arguments


def _bootstrap(log: EventLog, definitions: bytes) -> None:
    log.watch()
    log.add(UNPICKLING)
    sys.excepthook = lambda kind, error, traceback: log.add(Failure.of(error))
    if definitions:
        vars(sys.modules["__main__"]).update(pickle.loads(definitions))


def _start(bootstrap: object, target: Any, args: tuple[Any, ...]) -> None:
    target(*args)


def _probe(plan: Plan, watches: bool, trial: EventLog, worker_id: int) -> NoReturn:
    read_in_worker(plan, worker_log(trial, worker_id), descriptors.Watch if watches else None)
