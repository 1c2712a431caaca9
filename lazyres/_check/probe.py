"""The jobs that the children of a trial run. Their last arguments are the dataset, plan and log.

Some read as a DataLoader's workers. The others read without workers, as references to compare
workers, fields and fixes with.

A worker does all its reading inside `worker_init_fn`, and reports through its log. On the loader's
own queue, an error or a sample that cannot be pickled would be lost, and the loader would hang.
"""

import functools
import gc
import multiprocessing
import os
import pickle
import sys
import threading
import time
import types
from collections.abc import Callable
from multiprocessing.context import BaseContext, SpawnContext
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import lazyres
from lazyres._check import advice, descriptors, graph
from lazyres._check.events import LAUNCHING, UNPICKLING, CaughtError, EventLog, Flag, Step
from lazyres._check.evidence import ReadPlan
from lazyres._check.report import MOST_ALIKE
from lazyres._check.samples import IndexReader, SampleReader, StreamReader
from lazyres._fields.inherited import release_handles
from lazyres._objects.pickling import Reduced, Script
from lazyres._objects.walk import Node
from lazyres._os.children import ForkedChild
from lazyres._os.private.multiprocessing import run_exit_calls
from lazyres._runtime.scopes import current_process

#: The last step of `run_workers`, once all workers have been started.
JOINING = Step("being waited for")


def run_workers(
    method: str, script: Script, from_main: set[str], dataset: Any, plan: ReadPlan, log: EventLog
) -> None:
    """In a forked child, have a real loader start its workers by `method`, and wait for them.

    `from_main` are the names that a worker looks up in `__main__`. They go by value if a worker
    cannot safely import the script.
    """
    from torch.utils import data

    from lazyres._loader.loader import DataLoader
    from lazyres._os.private.torch import ignore_dead_workers

    multiprocessing.set_start_method(method, force=True)  # for what the dataset itself starts
    definitions = b""
    if method != "fork" and not (script.is_imported and script.is_guarded):
        import cloudpickle

        try:
            definitions = cloudpickle.dumps(definitions_in_main(from_main))
        except Exception:
            log.add(Flag.SKIPPED)
            return
        _hide_main_script()
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(["torch", __name__])  # one import for all workers
    context = _LoggingContext(method, log, definitions)
    watches = method == "fork" and plan.watches_descriptors
    read = functools.partial(_read_in_own_log, plan, log, watches)
    loader_class = DataLoader if plan.has_lazyres_loader else data.DataLoader
    loader = _idle_loader(loader_class, dataset, plan, context, read)
    ignore_dead_workers()
    log.add(LAUNCHING)
    with log.catching():
        context.iterator = iter(loader)
        log.add(JOINING)
    for worker_id, process in enumerate(context.processes):
        if process.pid:
            process.join()
        log.of_worker(worker_id).record_exit(process.exitcode)


def become_worker(worker_id: int, dataset: Any, plan: ReadPlan, log: EventLog) -> None:
    """Make a spawned child itself a loader's worker, with the id and seeds that torch gives it."""
    from torch.utils.data import DataLoader

    context = _InPlaceContext(worker_id)
    iter(_idle_loader(DataLoader, dataset, plan, context, lambda _: _read_and_exit(plan, log)))


def read_without_workers(
    dataset: Any, plan: ReadPlan, log: EventLog, also_overlapped: bool = False
) -> None:
    """Read each sample on its own, also of a `Concurrent`, and then perhaps under `Concurrent`."""
    from lazyres._loader.concurrent import Concurrent

    is_wrapped = isinstance(dataset, Concurrent)
    inner = dataset.dataset if is_wrapped else dataset
    reader = _make_reader(inner, plan, log, in_batches=not is_wrapped)
    started = time.monotonic()
    with log.catching():
        reader.run()
        if also_overlapped and isinstance(reader, IndexReader) and len(reader.reading.samples) > 1:
            if not is_wrapped and plan.concurrent_options is None:
                # Nobody has asked for it to work under Concurrent, so a deadlock is no finding.
                patience = 3 + 2 * (time.monotonic() - started)
                threading.Timer(patience, os._exit, [1]).start()
            options = plan.concurrent_options or {}
            reader.read_overlapped(dataset if is_wrapped else Concurrent(dataset, **options))
    run_exit_calls()  # they close the fields that were built here


def read_with_new_fields(has_handles: bool, dataset: Any, plan: ReadPlan, log: EventLog) -> None:
    """In a forked child, read with the values that fields build anew, as they do in a worker."""
    if has_handles:  # inherited handles must not write to the caller's files or sockets
        descriptors.forbid_writes(log.path.parent)
    else:  # only cut the caller's connections, so that clients open new ones
        descriptors.disconnect_sockets()
    read_without_workers(dataset, plan, log, also_overlapped=True)


def read_as_caller(dataset: Any, plan: ReadPlan, log: EventLog) -> None:
    """In a forked child, read with the values that the user assigned to fields in the parent."""
    descriptors.forbid_writes(log.path.parent)
    process = current_process()
    for node in _all_objects(dataset):
        for field, held in list(graph.field_values(node)):
            if held.user_assigned and held in process.inherited:
                process.inherited.remove(held)  # or building another field would close it
                setattr(node.value, field.key, held.value)
    read_without_workers(dataset, plan, log)


def read_after_fix(fix: str, loader: Any, dataset: Any, plan: ReadPlan, log: EventLog) -> None:
    """In a forked child, run a fix, and read in a process that is forked later, as a worker is."""
    descriptors.forbid_writes(log.path.parent)
    # What the fix replaces must not be freed here: a temporary file would delete itself.
    before = {id(node.value): node.value for node in _all_objects(dataset)}
    module_globals = advice.scope_of_fixes(dataset)
    given = {"dataset": dataset, "lazyres": lazyres, "loader": loader}
    shadowed = {name: module_globals[name] for name in given if name in module_globals}
    module_globals.update(given)
    try:
        exec(fix, module_globals)
    except lazyres.ResourceError:  # `adopt` needs the fix of another handle first
        return
    dataset = module_globals["dataset"]
    module_globals.update(shadowed)
    replaced = before.keys() - {id(node.value) for node in _all_objects(dataset)}
    release_handles(before[key] for key in replaced)
    ForkedChild(lambda: read_without_workers(dataset, plan, log)).wait()


def definitions_in_main(names: set[str]) -> dict[str, object]:
    """The objects of these names in `__main__`, for a child that does not import the script."""
    main = vars(sys.modules["__main__"])
    return {name: main[name] for name in names if name in main}


def define_in_main(definitions: dict[str, object]) -> None:
    vars(sys.modules["__main__"]).update(definitions)


def _hide_main_script() -> None:
    """Keep the processes that multiprocessing starts from running the caller's script again."""
    main = vars(sys.modules["__main__"])
    main["__spec__"] = None
    main.pop("__file__", None)


def _all_objects(dataset: object) -> list[Node]:
    return list(graph.reachable(Node(dataset), graph.MOST_OBJECTS, graph.handle_of))


def _make_reader(
    dataset: object, plan: ReadPlan, log: EventLog, in_batches: bool = True, worker: Any = None
) -> SampleReader:
    from torch.utils.data import IterableDataset

    if isinstance(dataset, IterableDataset):
        return StreamReader(dataset, plan, log, worker)
    return IndexReader(dataset, plan, log, worker, in_batches)


def _idle_loader(
    loader_class: Any,
    dataset: object,
    plan: ReadPlan,
    context: BaseContext,
    worker_init_fn: Callable[[int], object],
) -> Any:
    """A loader that asks nothing of its workers, and itself runs none of the dataset's code."""
    import torch

    return loader_class(
        dataset,
        num_workers=plan.num_workers,
        multiprocessing_context=context,
        worker_init_fn=worker_init_fn,
        # Ranks may all have one global seed. Their random streams must not look repeated for that.
        generator=torch.Generator().manual_seed(plan.seed),
        sampler=None if isinstance(dataset, torch.utils.data.IterableDataset) else [],
    )


def _read_in_own_log(plan: ReadPlan, parent: EventLog, watches: bool, worker_id: int) -> NoReturn:
    _read_and_exit(plan, parent.of_worker(worker_id), watches)


def _read_and_exit(plan: ReadPlan, log: EventLog, watches_descriptors: bool = False) -> NoReturn:
    with log.catching():
        log.record_stderr_and_stack()  # torch has just installed crash handlers of its own
        gc.freeze()  # measuring memory collects garbage, and need not go through all of torch
        _read_in_worker(plan, log, watches_descriptors)
        log.add(Step("closing its fields"))
    with log.catching():
        run_exit_calls()
        log.add(Flag.FINISHED)
    os._exit(0)


def _read_in_worker(plan: ReadPlan, log: EventLog, watches_descriptors: bool) -> None:
    import torch
    from torch.utils.data import get_worker_info

    from lazyres._os.private.torch import replace_shared_allocator

    # No batch leaves this worker. In a /dev/shm that is too small, collating would only kill it.
    replace_shared_allocator(functools.partial(torch.UntypedStorage, device="cpu"))
    watch = descriptors.DescriptorWatch() if watches_descriptors else None
    worker = get_worker_info()
    assert worker is not None
    reader = _make_reader(worker.dataset, plan, log, worker=worker)
    reader.watch = watch
    try:
        if plan.worker_init_fn is not None:
            log.add(Step("running worker_init_fn"))
            plan.worker_init_fn(worker.id)
        reader.run()
    finally:  # an error may be only the effect of a shared descriptor
        if watch:
            watch.note_moved_files()
            for use in watch.uses[:MOST_ALIKE]:
                log.add(descriptors.find_holder(use, reader.nearby_objects()))
    if watch is None or not watch.uses:
        reader.follow_growth()


class _LoggingContext(BaseContext):
    """A start method's context that keeps its processes, and has them log from their start."""

    def __init__(self, method: str, log: EventLog, definitions: bytes) -> None:
        self._name = method
        self._log = log
        self._definitions = definitions
        self.processes: list[BaseProcess] = []
        #: The loader's iterator, which would shut the workers down if it were dropped.
        self.iterator: object = None

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self._name

    def Process(self, target: Callable[..., object], args: tuple[object, ...]) -> BaseProcess:
        log = self._log.of_worker(len(self.processes))
        # Unpickling this calls `_set_up_worker`. That comes before the dataset is unpickled, so the
        # worker also logs a failure to load that. A forked worker unpickles nothing.
        set_up = Reduced(_set_up_worker, lambda: (log, self._definitions))
        context: Any = multiprocessing.get_context(self._name)
        self.processes.append(context.Process(target=_call_target, args=(set_up, target, args)))
        return self.processes[-1]


def _set_up_worker(log: EventLog, definitions: bytes) -> None:
    log.record_stderr_and_stack()
    log.add(UNPICKLING)
    sys.excepthook = lambda kind, error, traceback: log.add(CaughtError.of(error))
    if definitions:
        define_in_main(pickle.loads(definitions))


def _call_target(_set_up: object, target: Callable[..., object], args: tuple[object, ...]) -> None:
    from lazyres._loader.worker import unpickling_error

    # A worker of `lazyres.DataLoader` keeps this error for its first batch, and here it gets none.
    error = unpickling_error(args)
    if error is not None:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    target(*args)


class _InPlaceContext(SpawnContext):
    """A context that runs one of a loader's workers in this process, and starts no other."""

    def __init__(self, worker_id: int) -> None:
        self._workers_to_skip = worker_id

    def Process(self, target: Callable[..., object], args: tuple[object, ...]) -> Any:  # type: ignore[override]
        if self._workers_to_skip == 0:
            target(*args)
        self._workers_to_skip -= 1
        return types.SimpleNamespace(start=lambda: None)
