"""What the rules judge. Each rule is a function from the evidence to its findings.

What `check` takes from a DataLoader, and fixes that make the same loader with one change.
"""

import dataclasses
import inspect
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any

from lazyres._check.advice import Advice, Fix, no_fix
from lazyres._check.events import Outcome
from lazyres._check.pickling import PickleTester
from lazyres._check.plan import Plan, TrialResults
from lazyres._check.report import Finding
from lazyres._objects.pickling import Script
from lazyres._objects.walk import ATOMS, Node
from lazyres._os import gevent

# They are passed on in another form, or follow from the others.
_DERIVED = ("dataset", "batch_size", "sampler", "batch_sampler", "multiprocessing_context")


def is_loader(value: object) -> bool:
    return any(base.__name__ == "DataLoader" for base in type(value).__mro__)


def is_ours(loader: Any) -> bool:
    return hasattr(loader, "worker_type")


def seed_of(loader: Any) -> int | None:
    return getattr(loader, "_lazyres_seed", None)


def start_method(loader: Any) -> str:
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    # Without `allow_none`, asking would fix the default, and `set_start_method` would then raise.
    default = multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_start_method(allow_none=True) or default


def uses_threads(loader: Any) -> bool:
    return getattr(loader, "worker_type", None) == "thread"


def starts_no_processes(loader: Any) -> bool:
    """Whether it has threads, or reads without workers because processes cannot start here."""
    processes_fail = gevent.is_patched("socket") or multiprocessing.current_process().daemon
    is_auto = getattr(loader, "worker_type", None) == "auto"
    return uses_threads(loader) or (is_auto and processes_fail)


def concurrent_options(loader: Any) -> dict[str, Any] | None:
    """The arguments of the `Concurrent` that the loader puts around its dataset, if it does."""
    from lazyres._loader.concurrent import Concurrent

    if not is_ours(loader) or isinstance(loader.dataset, Concurrent):
        return None
    if loader.concurrency is None and not loader.max_failures:
        return None
    return {"concurrency": loader.concurrency or 1, "max_failures": loader.max_failures}


def arguments(loader: Any, **changes: object) -> str:
    """The source of the arguments that make `loader` again. A change to None leaves one out."""
    given = {} if loader is None else _settings(loader)
    given.setdefault("num_workers", "2")
    given.update({name: repr(value) for name, value in changes.items()})
    kept = [f"{name}={text}" for name, text in given.items() if changes.get(name, text) is not None]
    return ", ".join(["dataset", *kept])


def _settings(loader: Any) -> dict[str, str]:
    import torch.utils.data as data

    from lazyres._loader.loader import DataLoader

    if loader.batch_size is None and loader.batch_sampler is not None:
        given = {"batch_sampler": "loader.batch_sampler"}
    else:
        given = {"batch_size": repr(loader.batch_size)}
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        if not is_stream and type(loader.sampler) is not data.SequentialSampler:
            given["sampler"] = "loader.sampler"
    if loader.multiprocessing_context is not None:
        given["multiprocessing_context"] = repr(start_method(loader))
    if seed_of(loader) is not None:
        given["seed"] = repr(seed_of(loader))
    implied = {
        "collate_fn": (data.default_collate, data.default_convert),
        "prefetch_factor": (2,),
        "max_bytes": (DataLoader.max_bytes,),
    }
    for kind in (data.DataLoader, DataLoader):
        for name, parameter in inspect.signature(kind.__init__).parameters.items():
            value = vars(loader).get(name, parameter.default)
            if name not in _DERIVED and value not in (parameter.default, *implied.get(name, ())):
                given[name] = repr(value) if type(value) in ATOMS else f"loader.{name}"
    return given


def is_plain(loader: Any) -> bool:
    """Whether `lazyres.DataLoader` can take its place without losing what a subclass adds."""
    return loader is None or type(loader).__module__.partition(".")[0] in ("torch", "lazyres")


def changed(fix: Fix, loader: Any, **changes: object) -> Advice:
    advice = fix(arguments=arguments(loader, **changes))
    if is_plain(loader):
        return advice
    return no_fix(f"This would do, but it drops what {type(loader).__name__} adds:", advice)


def without_processes(loader: Any) -> Advice:
    """For where processes start, but fail. `check` cannot tell whether threads are safe."""
    threads = arguments(loader, worker_type="thread", multiprocessing_context=None)
    return no_fix(
        'Load with num_workers=0, where concurrency="auto" still overlaps remote reads. Parallel '
        "threads give right samples only if the dataset is thread-safe: no sample may change "
        "the dataset or its transforms, seek in a shared file, or seed a generator. If it is:",
        f"loader = lazyres.DataLoader({threads})",
    )


def with_spawn(loader: Any) -> Advice:
    return changed(Fix.SPAWN, loader, multiprocessing_context="spawn")


@dataclasses.dataclass
class Inventory:
    """The last event of the inspection: what the trials and their rules need to know from it."""

    #: The paths of the dataset's own random generators, and of torch's that would be pickled.
    generators: list[str] = dataclasses.field(default_factory=list)
    torch_generators: list[str] = dataclasses.field(default_factory=list)
    #: The names that a spawned worker will look up in `__main__`.
    from_main: set[str] = dataclasses.field(default_factory=set)
    #: Pickling the dataset moves this much to shared memory.
    tensor_bytes: int = 0
    #: The path of the container with the most tensors, and the fix for their being too many.
    most_tensors: tuple[str, Advice] | None = None
    #: Whether `lazyres.DataLoader` could send the dataset to spawned workers.
    can_be_sent: bool = False
    #: The paths of the fields that have replaced an attribute, whose value the caller still uses.
    assigned: list[str] = dataclasses.field(default_factory=list)
    #: The paths of the objects whose `set_epoch` changes only the process that calls it.
    epoch_setters: list[str] = dataclasses.field(default_factory=list)
    #: Whether any code of the dataset's asks which worker it is in.
    knows_workers: bool = False
    #: The attributes with paths in a mount that a sample's code names, each with that mount's root.
    mounted: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    #: For the plan.
    drawn: bytes = b""
    has_handles: bool = False
    #: Whether a spawned child can be sent the loader's sampler, to draw indices itself.
    can_copy_sampler: bool = False


@dataclasses.dataclass
class Evidence:
    dataset: Any
    #: None if only a dataset is checked.
    loader: Any
    plan: Plan
    methods: list[str]
    timeout: float
    script: Script
    #: Whether the check's own children are forked.
    forks: bool
    #: Whether the loader reads in the caller's process. A child is not daemonic, and cannot tell.
    starts_no_processes: bool
    # These two hold live objects, and so are filled only in the process that inspects the dataset.
    tester: PickleTester
    nodes: list[Node] = dataclasses.field(default_factory=list)
    # The caller fills the rest, from its children's events.
    inspection: Outcome | None = None
    inventory: Inventory = dataclasses.field(default_factory=Inventory)
    trials: TrialResults = dataclasses.field(default_factory=TrialResults)
    #: Further reads of one sample, which was too slow for `trials` to tell whether it differs.
    retrial: TrialResults = dataclasses.field(default_factory=TrialResults)

    @property
    def worker_init_fn(self) -> Node:
        path = "worker_init_fn" if self.loader is None else "loader.worker_init_fn"
        return Node(self.plan.worker_init_fn, path)

    @property
    def with_pickling(self) -> bool:
        return self.methods != ["fork"] and not self.starts_no_processes

    @property
    def can_spawn(self) -> bool:
        """Whether nothing that was seen speaks against spawned workers."""
        failed = self.trials.workers.keys() - self.trials.readings().keys() - {"fork"}
        return self.inventory.can_be_sent and not failed

    @property
    def uses_threads(self) -> bool:
        return self.starts_no_processes and uses_threads(self.loader)


Rule = Callable[[Evidence], Iterable[Finding]]
