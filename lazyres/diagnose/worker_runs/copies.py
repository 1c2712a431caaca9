"""The copy of the dataset that a spawned child gets from the caller, and what it does with it."""

import ctypes
import dataclasses
import functools
import mmap
import sys
import types
from multiprocessing.context import SpawnContext
from pathlib import Path
from typing import IO, Any, NamedTuple

from lazyres.diagnose.inspection.pickling import is_definition
from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.processes.events import SAMPLING, EventLog
from lazyres.diagnose.worker_runs import generators, probe
from lazyres.diagnose.worker_runs.plan import Plan, draw
from lazyres.loading.dataset_pickling import Reduced, WorkerPickler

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
