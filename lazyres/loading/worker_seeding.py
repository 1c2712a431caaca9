"""What `lazyres.DataLoader` does in each worker process as it starts.

torch gives each worker another seed for the global generators. The generators that the dataset or
`collate_fn` holds get one here, unless each sample seeds them anyway.
"""

import collections
import re
from collections.abc import Callable
from typing import Any

from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from lazyres.loading import code
from lazyres.loading.generators import Path, find_generators
from lazyres.loading.isolation.search import search
from lazyres.loading.isolation.usage import code_of
from lazyres.loading.reseed import HeldGenerators
from lazyres.loading.rng import SharedRngState
from lazyres.scheduling.waits import unscheduled_rng
from lazyres.system.private import torch as private

_ORDERING = re.compile("shuffl|perm|sort|order|choice|^sample$|sampler", re.IGNORECASE)
_DIVIDING = {"get_worker_info", "shard", "rank", "get_rank", "world_size", "get_world_size"}


class WorkerSetup:
    """Travels to each worker in one pickle with the dataset, and so refers to its copy."""

    def __init__(self, dataset: Any, init: Callable[[int], None] | None, roots: list[Any]) -> None:
        """The generators that `roots` hold are seeded."""
        self._dataset = dataset
        self._init = init
        self._roots = roots

    def init_worker(self, number: int) -> None:
        info = get_worker_info()
        assert info is not None
        private.replace_worker_dataset(info, self._dataset)
        if self._roots:
            kept = _generators_of_order(self._dataset, has_init=self._init is not None)
            generators = _WorkersGenerators(HeldGenerators(self._roots, kept), info.seed)
            unscheduled_rng.set(generators)
        if self._init is not None:  # afterwards, so that seeds which it sets hold
            self._init(number)


class _WorkersGenerators(SharedRngState):
    """Seeds each held generator once: now, or when a field builds it.

    One that other code makes later is left as it is, since that code has chosen its seed.
    """

    def __init__(self, held: HeldGenerators, seed: int) -> None:
        super().__init__()
        self._held = held
        self._seed = seed
        self._seeded: set[Any] = set()
        #: How many generators have been seeded at each path: a field may be built again.
        self._counts: collections.Counter[Path] = collections.Counter()
        held.refresh()
        self._seed_new()

    def notice(self, built: Any) -> None:
        self._held.notice(built)

    def after_build(self) -> None:
        if self._held.add_built():
            self._seed_new()

    def _seed_new(self) -> None:
        for held in self._held.all:
            if held.generator not in self._seeded:
                held.seed((self._seed + (self._counts[held.path] << 32)) % 2**64)
                self._counts[held.path] += 1
        self._seeded = {held.generator for held in self._held.all}


def _generators_of_order(dataset: Any, has_init: bool) -> list[Any]:
    """Those that must stay equal in all workers.

    A stream may shuffle its keys with a generator of its own, and then take every nth. With other
    seeds, its workers would lose some samples and repeat others. Its transforms are not affected.
    """
    if not isinstance(dataset, IterableDataset):
        return []
    found = search(dataset)
    holders = [holder.value for holder in found.holders]
    streams = [type(holder) for holder in holders if isinstance(holder, IterableDataset)]
    libraries = {_package(kind) for kind in streams if _is_library_stream(kind)}
    names = code_of(frozenset(found.functions)).names_from(["__iter__", "__next__"])
    draws_order = any(map(_ORDERING.search, names))
    divides_own_order = draws_order and (has_init or bool(names & _DIVIDING))
    if not libraries and not divides_own_order:
        return []
    transforms = [
        holder
        for holder in holders
        if callable(holder) and type(holder) not in streams
        if _package(type(holder)) not in libraries
    ]
    return [generator for generator, _ in find_generators(dataset, transforms)[0]]


def _is_library_stream(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if "__iter__" in vars(base)]
    is_plain = bases[0] in (IterableDataset, ChainDataset)
    return not is_plain and code.is_library(bases[0].__module__)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
