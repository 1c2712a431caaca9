"""What the rules judge. Each rule is a function from the evidence to its findings."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from lazyres.diagnose import loaders
from lazyres.diagnose.advice import Advice
from lazyres.diagnose.inspection.pickling import PickleTester
from lazyres.diagnose.inspection.script import Script
from lazyres.diagnose.processes.events import Outcome
from lazyres.diagnose.report import Finding
from lazyres.diagnose.worker_runs.plan import Plan
from lazyres.diagnose.worker_runs.results import TrialResults
from lazyres.retrofit.objects import Node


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
        return self.starts_no_processes and loaders.uses_threads(self.loader)


Rule = Callable[[Evidence], Iterable[Finding]]
