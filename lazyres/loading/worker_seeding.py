"""What `lazyres.DataLoader` does in each worker process as it starts.

torch gives each worker another seed for the global generators. The generators that the dataset or
`collate_fn` holds get one here, unless each sample seeds them anyway.
"""

import collections
from collections.abc import Callable
from typing import Any

from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from lazyres.loading import code
from lazyres.loading.generators import Path, find_generators
from lazyres.loading.isolation.search import methods_of, search
from lazyres.loading.isolation.usage import Code
from lazyres.loading.reseed import HeldGenerators
from lazyres.loading.rng import SharedRngState
from lazyres.scheduling.waits import unscheduled_rng
from lazyres.system.private import torch as private

_ORDERING = {"shuffle", "permutation", "permuted", "randperm", "sample", "choice", "choices"}
_DIVIDING = {"get_worker_info", "shard", "rank", "get_rank", "world_size", "get_world_size"}


class WorkerSetup:
    """Travels to each worker in one pickle with the dataset, and so refers to its copy."""

    def __init__(self, dataset: Any, init: Callable[[int], None] | None) -> None:
        self._dataset = dataset
        self._init = init
        self._collate: Callable[[Any], Any] | None = None
        self._reseeds_dataset = False
        self._generators: _WorkersGenerators | None = None

    def reseed(self, collate: Callable[[Any], Any], of_dataset: bool) -> Callable[[Any], Any]:
        """Seed the generators of `collate`, and perhaps the dataset's. Returns what replaces it."""
        self._collate = collate
        self._reseeds_dataset = of_dataset
        return self._refresh_and_collate

    def init_worker(self, number: int) -> None:
        info = get_worker_info()
        assert info is not None
        private.replace_worker_dataset(info, self._dataset)
        if self._collate is not None:
            self._generators = _WorkersGenerators(self._held(), info.seed)
            self._generators.refresh()
            unscheduled_rng.set(self._generators)
        if self._init is not None:  # afterwards, so that seeds which it sets hold
            self._init(number)
            if self._generators is not None:
                self._generators.refresh(is_frequent=False)

    def _held(self) -> HeldGenerators:
        if not self._reseeds_dataset:
            return HeldGenerators(self._collate, skipped=[self._dataset])
        kept = _generators_of_order(self._dataset, has_init=self._init is not None)
        return HeldGenerators((self._dataset, self._collate), skipped=kept)

    def _refresh_and_collate(self, samples: Any) -> Any:
        assert self._generators is not None
        assert self._collate is not None
        self._generators.refresh()  # a sample may have made a generator
        return self._collate(samples)


class _WorkersGenerators(SharedRngState):
    """Seeds each held generator once, when it is found, and leaves the global ones alone."""

    def __init__(self, held: HeldGenerators, seed: int) -> None:
        super().__init__()
        self._held = held
        self._seed = seed
        self._found: set[Any] = set()
        #: How many generators have been seeded at each path: a field may be built again.
        self._counts: collections.Counter[Path] = collections.Counter()

    def refresh(self, is_frequent: bool = True) -> None:
        is_after_build = self._held.has_new
        if not self._held.refresh(is_frequent):
            return
        for held in self._held.all:
            # If the user's code has put another in the place of one, it has also seeded that.
            is_users = self._counts[held.path] > 0 and not is_after_build
            if held.generator not in self._found and not is_users:
                held.seed((self._seed + (self._counts[held.path] << 32)) % 2**64)
                self._counts[held.path] += 1
        self._found = {held.generator for held in self._held.all}

    def notice(self, built: Any) -> None:
        self._held.notice(built)

    def after_build(self) -> None:
        if self._held.has_new:
            self.refresh()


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
    functions = found.functions + [method for kind in streams for method in methods_of(kind)]
    names = Code(functions).names_from(["__iter__", "__next__"])
    divides_own_order = bool(names & _ORDERING) and (has_init or bool(names & _DIVIDING))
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
