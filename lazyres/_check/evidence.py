"""What the rules judge: the plan of a check, what its processes found, and the user's loader.

A loader is typed `Any` here. It is an object of any class named DataLoader, and None if only a
dataset is checked.
"""

import dataclasses
import math
import multiprocessing
import random
from collections.abc import Callable, Iterable
from typing import Any

from lazyres._check.events import CaughtError, Outcome
from lazyres._check.measures import Fingerprint
from lazyres._check.pickling import PickleTester
from lazyres._check.report import Advice, Finding
from lazyres._objects.pickling import Script
from lazyres._objects.walk import Node
from lazyres._os import gevent

#: By the `repr` of an index, its sample in each pass.
Reads = dict[str, list[Fingerprint]]


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """What the processes of a check are to read, and how."""

    num_workers: int
    samples: int
    worker_init_fn: Callable[[int], object] | None = None
    #: None unless a loader is checked.
    collate_fn: Callable[[Any], object] | None = None
    #: The length of a stream's batches. None if `collate_fn` takes single samples.
    batch_size: int | None = None
    #: From `draw_indices`. The caller must not unpickle it, since an index may be of any class.
    drawn: bytes = b""
    #: Whether workers are started by `lazyres.DataLoader`, which sends local classes by value.
    has_lazyres_loader: bool = False
    #: The arguments of the `Concurrent` that such a loader puts around the dataset, if it does.
    concurrent_options: dict[str, Any] | None = None
    #: Whether a forked worker watches the descriptors that it has inherited.
    watches_descriptors: bool = True
    #: The `repr` of the one index to read, in a retrial.
    only_index: str | None = None
    #: Seconds to spend on reads beyond the necessary ones.
    extra_seconds: float = 1.0
    deadline: float = math.inf
    #: The same in all processes that read without workers, so that they can be compared.
    seed: int = dataclasses.field(default_factory=lambda: random.SystemRandom().getrandbits(48))


@dataclasses.dataclass
class Inventory:
    """The last event of the inspection: what the trials and their rules need to know from it."""

    #: The paths of the dataset's own random generators.
    generators: list[str] = dataclasses.field(default_factory=list)
    #: The paths of those that are torch's, and that would be pickled.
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
    #: Becomes `ReadPlan.drawn`.
    drawn: bytes = b""
    #: How many batches the loader gives in an epoch, if that is known.
    batch_count: int | None = None
    #: Whether the dataset holds a handle that forked workers would share.
    has_handles: bool = False
    #: Whether a spawned child can be sent the loader's sampler, to draw indices itself.
    can_copy_sampler: bool = False


@dataclasses.dataclass
class ShardInput:
    """The first items of what a stream gave to `shard`, those for other workers included."""

    items: list[Fingerprint] = dataclasses.field(default_factory=list)
    #: Whether random numbers were drawn for its items after the first.
    is_augmented: bool = False
    #: The paths of the dataset's own generators that it drew from.
    generators: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class SampleReading:
    """The event that says what one process read, in several passes over the same samples."""

    #: The samples of a map-style dataset.
    samples: Reads = dataclasses.field(default_factory=dict)
    #: The same samples under `Concurrent`.
    overlapped: Reads = dataclasses.field(default_factory=dict)
    #: Whether the global generators were drawn from, in each pass.
    drew: list[bool] = dataclasses.field(default_factory=list)
    #: The states in which the first pass found the global generators that it drew from.
    first_states: set[str] = dataclasses.field(default_factory=set)
    #: The parts of a sample that follow `get_worker_info().seed`.
    seeded: set[str] = dataclasses.field(default_factory=set)
    #: The first items of a stream, in each pass.
    streams: list[list[Fingerprint]] = dataclasses.field(default_factory=list)
    stream_ended: bool = False
    #: One for each call of `shard`.
    sources: list[ShardInput] = dataclasses.field(default_factory=list)
    #: By its path, the states that each of the dataset's own generators went through.
    states: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    #: The bytes of arrays and tensors in the largest sample.
    sample_bytes: int = 0
    #: The bytes of tensors in the loader's first batch, as its `collate_fn` made it.
    batch_bytes: int = 0
    #: By its path, the size of each large value that a field has built.
    large_fields: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The name of a sample that cannot leave its worker, and why.
    unpicklable_sample: tuple[str, CaughtError] | None = None


@dataclasses.dataclass
class TrialResults:
    """What became of each process of a round of trials."""

    #: The process that read the workers' samples without workers.
    reference: Outcome | None = None
    #: How the reference was started. It has any failure that this start method causes.
    reference_method: str = "fork"
    #: A second reference, with the caller's own values in the fields that replaced attributes.
    as_caller: Outcome | None = None
    #: By the text of a fix, a reference that read after applying it.
    fixed: dict[str, Outcome] = dataclasses.field(default_factory=dict)
    #: By start method. If the workers never started, the one outcome is their parent's.
    workers: dict[str, list[Outcome]] = dataclasses.field(default_factory=dict)
    #: The start methods whose workers could not be sent the main script's classes.
    skipped: list[str] = dataclasses.field(default_factory=list)

    @property
    def expected(self) -> SampleReading | None:
        return self.reference.last(SampleReading) if self.reference else None

    def outcomes(self) -> list[tuple[str, Outcome]]:
        """Each worker's start method and outcome."""
        return [(method, outcome) for method, each in self.workers.items() for outcome in each]

    def readings(self) -> dict[str, list[SampleReading]]:
        """The workers' readings, for each start method under which all workers have one."""
        complete = {}
        for method, outcomes in self.workers.items():
            by_worker = [outcome.all(SampleReading) for outcome in outcomes]
            if by_worker and all(by_worker):
                complete[method] = [reading for readings in by_worker for reading in readings]
        return complete


@dataclasses.dataclass
class Evidence:
    """All that a check knows. Each rule is a function from this to its findings."""

    dataset: Any
    loader: Any
    plan: ReadPlan
    #: The start methods to try.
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
        """Whether the user's workers may get the dataset by pickle."""
        return self.methods != ["fork"] and not self.starts_no_processes

    @property
    def can_spawn(self) -> bool:
        """Whether nothing that was seen speaks against spawned workers."""
        failed = self.trials.workers.keys() - self.trials.readings().keys() - {"fork"}
        return self.inventory.can_be_sent and not failed

    @property
    def uses_threads(self) -> bool:
        return self.starts_no_processes and _worker_type(self.loader) == "thread"


Rule = Callable[[Evidence], Iterable[Finding]]


def is_loader(value: object) -> bool:
    return any(base.__name__ == "DataLoader" for base in type(value).__mro__)


def is_lazyres_loader(loader: Any) -> bool:
    return _worker_type(loader) is not None


def start_method_of(loader: Any) -> str:
    if loader.multiprocessing_context is not None:
        return str(loader.multiprocessing_context.get_start_method())
    # Without `allow_none`, asking would fix the default, and `set_start_method` would then raise.
    default = multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_start_method(allow_none=True) or default


def starts_no_processes(loader: Any) -> bool:
    """Whether the loader has thread workers, or has none because processes cannot start here."""
    if _worker_type(loader) == "auto":
        return gevent.is_patched("socket") or multiprocessing.current_process().daemon
    return _worker_type(loader) == "thread"


def concurrent_options(loader: Any) -> dict[str, Any] | None:
    """The arguments of the `Concurrent` that the loader puts around its dataset, if it does."""
    from lazyres._loader.concurrent import Concurrent

    if not is_lazyres_loader(loader) or isinstance(loader.dataset, Concurrent):
        return None
    if loader.concurrency is None and not loader.max_failures:
        return None
    return {"concurrency": loader.concurrency or 1, "max_failures": loader.max_failures}


def _worker_type(loader: Any) -> str | None:
    """The option that only `lazyres.DataLoader` has, also where a framework has wrapped it."""
    return getattr(loader, "worker_type", None)
