"""Start a stock DataLoader's workers under one start method, and have each of them read.

The reading is done by `worker_init_fn` and recorded in a journal. Through the loader's own queue
an error or a sample that cannot be pickled would be lost, and the loader would hang.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import pickle
import sys
from collections.abc import Iterable
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.reading.reader import Plan, read_in_worker
from lazyres.diagnose.sandbox.journal import Failure, Journal

LAUNCHING = "being started"
UNPICKLING = "unpickling the dataset"
DONE = "done"


def worker_journal(trial: Journal, worker_id: int) -> Journal:
    return Journal(trial.path.with_name(f"{trial.path.name}-{worker_id}"))


def run_trial(
    dataset: Any, method: str, plan: Plan, script: Script, from_main: set[str], journal: Journal
) -> None:
    from torch.utils.data import DataLoader, IterableDataset

    multiprocessing.set_start_method(method, force=True)  # for what the dataset itself starts
    definitions = b""
    if method != "fork" and not (script.is_imported and script.is_guarded):
        try:
            definitions = _instead_of_main(from_main)
        except Exception as error:
            journal.add("skipped", Failure.of(error))
            return
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(["torch", __name__])  # one import for all workers
    context = _Context(method, journal, definitions)
    loader = DataLoader(
        dataset,
        num_workers=plan.num_workers,
        multiprocessing_context=context,
        worker_init_fn=functools.partial(_probe, plan, journal),
        # Nothing is asked of the workers, so the dataset's own code runs in them alone.
        sampler=None if isinstance(dataset, IterableDataset) else [],
    )
    journal.add("step", LAUNCHING)
    try:
        context.keep = iter(loader)
    except Exception as error:
        journal.add("failure", Failure.of(error))
    journal.add("step", DONE)
    for worker_id, process in enumerate(context.processes):
        while process.pid and process.exitcode is None:
            with contextlib.suppress(RuntimeError):  # from torch's SIGCHLD handler
                process.join()
        journal.add(f"status-{worker_id}", process.exitcode)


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

    def __init__(self, method: str, journal: Journal, definitions: bytes) -> None:
        self._name, self._journal, self._definitions = method, journal, definitions
        self.processes: list[Any] = []
        self.keep: object = None

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._name

    def Process(self, target: Any, args: tuple[Any, ...]) -> Any:
        journal = worker_journal(self._journal, len(self.processes))
        context: Any = multiprocessing.get_context(self._name)
        arrival = _Arrival(journal, self._definitions)
        self.processes.append(context.Process(target=_start, args=(arrival, target, args)))
        return self.processes[-1]


class _Arrival:
    """Travels ahead of the dataset, so that it is unpickled first."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self.arguments


def _arrive(journal: Journal, definitions: bytes) -> None:
    journal.watch()
    journal.add("step", UNPICKLING)
    sys.excepthook = lambda kind, error, traceback: journal.add("failure", Failure.of(error))
    if definitions:
        vars(sys.modules["__main__"]).update(pickle.loads(definitions))


def _start(arrival: object, target: Any, args: tuple[Any, ...]) -> None:
    target(*args)


def _probe(plan: Plan, trial: Journal, worker_id: int) -> NoReturn:
    from torch.utils.data import get_worker_info

    journal = worker_journal(trial, worker_id)
    try:
        journal.watch()  # torch has just installed crash handlers of its own
        if plan.worker_init_fn is not None:
            journal.add("step", "running worker_init_fn")
            plan.worker_init_fn(worker_id)
        info: Any = get_worker_info()
        read_in_worker(info.dataset, plan, journal)
        if "reading" in journal.read():
            journal.add("step", "closing its fields")
        vars(multiprocessing.util)["_run_finalizers"](0)
    except BaseException as error:
        journal.add("failure", Failure.of(error))
    finally:
        journal.add("finished", True)
        os._exit(0)
