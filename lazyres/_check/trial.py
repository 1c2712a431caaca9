"""The copy of the dataset that a spawned child gets from the caller, and what it does with it.

In a forked child, start the workers of one start method, and have each of them read.
"""

import ctypes
import dataclasses
import functools
import mmap
import multiprocessing
import pickle
import sys
import types
from collections.abc import Iterable
from multiprocessing.context import BaseContext, SpawnContext
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from lazyres._check import descriptors, probe
from lazyres._check import plan as generators
from lazyres._check.events import LAUNCHING, SAMPLING, UNPICKLING, EventLog, Failure, Mark, Step
from lazyres._check.pickling import is_definition
from lazyres._check.plan import Plan, draw
from lazyres._check.probe import read_in_worker
from lazyres._objects.pickling import Reduced, Script, WorkerPickler

assert sys.platform != "win32"

JOINING = Step("being waited for")


def worker_log(trial: EventLog, worker_id: int) -> EventLog:
    return EventLog(trial.path.with_name(f"{trial.path.name}-{worker_id}"))


def run_trial(
    method: str, script: Script, from_main: set[str], dataset: Any, plan: Plan, log: EventLog
) -> None:
    import torch
    from torch.utils import data

    from lazyres._loader.loader import DataLoader
    from lazyres._os.private.torch import ignore_dead_workers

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


_ALIGNMENT = 64


class Copy(NamedTuple):
    #: Gives names to the child's `__main__`, which is empty if it has not imported the script.
    definitions: Reduced
    dataset: Any
    plan: Plan
    #: A loader's sampler and batch sampler. To draw from the caller's own would advance them.
    samplers: tuple[Any, Any] | None = None

    @classmethod
    def of(cls, dataset: Any, plan: Plan, from_main: set[str]) -> "Copy":
        main = vars(sys.modules["__main__"])
        named = {name: main[name] for name in from_main if name in main}
        return cls(Reduced(_define, lambda: (named,)), dataset, plan)

    def plan_with_indices(self, log: EventLog) -> Plan:
        if self.samplers is None:
            return self.plan
        log.add(SAMPLING)
        generators.seed_globals(self.plan.seed)  # so that every child draws the same
        return dataclasses.replace(self.plan, drawn=draw(self.dataset, *self.samplers))


def _define(named: dict[str, Any]) -> None:
    vars(sys.modules["__main__"]).update(named)


class Sender:
    """Pickles as a loader does, except for tensors, whose data it copies to the file `path`.

    A loader moves the caller's tensors to shared memory. A sample that changes one in place, as
    `self.images[index].div_(255)` does, would then change the caller's data at every read.
    """

    def __init__(self, script: Script, path: Path) -> None:
        self.script, self._path = script, path
        # By its address. Each is kept, so that no other can get that address.
        self._written: dict[tuple[int, int], tuple[Any, int]] = {}

    def dump(self, value: object, file: IO[bytes]) -> None:
        _Pickler(file, self).dump(value)

    def reduce_storage(self, storage: Any) -> tuple[Any, ...]:
        address, size = key = storage.data_ptr(), storage.nbytes()
        if key not in self._written:
            with open(self._path, "ab") as file:
                self._written[key] = storage, file.tell()
                file.write((ctypes.c_char * size).from_address(address))
                file.write(bytes(-size % _ALIGNMENT))
        return _load_storage, (self._path, self._written[key][1], size)


class _Pickler(WorkerPickler):
    def __init__(self, file: Any, sender: Sender) -> None:
        super().__init__(file, prefer_main=False)
        self._sender = sender

    def reducer_override(self, value: Any) -> Any:
        script = self._sender.script
        if type(value) is sys.modules["torch"].UntypedStorage and value.device.type == "cpu":
            return self._sender.reduce_storage(value) if value.nbytes() else NotImplemented
        is_named = is_definition(value) and "<" not in value.__qualname__
        if is_named and value.__module__ == "__main__" and script.is_guarded:
            return super().reducer_override(value) if script.obstacle(value) else NotImplemented
        return super().reducer_override(value)


def _load_storage(path: Path, offset: int, size: int) -> Any:
    import torch

    data = torch.frombuffer(_private_map(path), dtype=torch.uint8, count=size, offset=offset)
    return data.untyped_storage()


@functools.cache
def _private_map(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def read_as_reference(copy: Copy, log: EventLog) -> None:
    probe.read_without_workers(copy.dataset, copy.plan_with_indices(log), log, overlaps=True)


def read_as_worker(copy: Copy, number: int, log: EventLog) -> None:
    """Make this process a DataLoader's worker, with the id and the seeds that torch gives it."""
    import torch
    from torch.utils import data

    plan = copy.plan_with_indices(log)
    loader = data.DataLoader(
        copy.dataset,
        num_workers=plan.num_workers,
        multiprocessing_context=_InPlace(number),
        worker_init_fn=lambda _: probe.read_in_worker(plan, log),
        generator=torch.Generator().manual_seed(plan.seed),
        sampler=None if isinstance(copy.dataset, data.IterableDataset) else [],
    )
    iter(loader)


class _InPlace(SpawnContext):
    """A context that runs one of its processes in this one, and starts none of the others."""

    def __init__(self, number: int) -> None:
        self._before = iter(range(number, -1, -1))

    def Process(self, target: Any, args: tuple[Any, ...]) -> Any:  # type: ignore[override]
        if next(self._before) == 0:
            target(*args)
        return types.SimpleNamespace(start=lambda: None)
