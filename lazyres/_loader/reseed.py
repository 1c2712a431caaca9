"""Seeding the generators that a dataset holds, so that workers and epochs do not repeat them.

torch gives each worker another seed for the global generators only. With `Concurrent` or a seed,
`HeldRngState` seeds the held ones for each sample. Otherwise `WorkerSetup` seeds them once, as a
worker starts.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from lazyres._loader.generators import (
    HeldGenerator,
    HeldGenerators,
    ObjectPath,
    RandomGenerator,
    find_generators,
    get_state,
    set_state,
)
from lazyres._loader.isolation.search import find_state
from lazyres._loader.rng import GlobalRngState, Seed, SharedRngState
from lazyres._objects.bytecode import ATTRIBUTE_LOADS, inner_functions, instructions
from lazyres._objects.code import is_library, package_of_class
from lazyres._objects.usage import usage_of
from lazyres._os.private.torch import replace_worker_dataset
from lazyres._runtime.waits import unscheduled_rng

# Up to this many generators are all seeded for every sample. With more, only those of the parts of
# a `ConcatDataset` that the sample reads are.
_FEW_GENERATORS = 8

# The functions of `random`, NumPy and torch that draw an order.
_SHUFFLING_FUNCTIONS = ("shuffle", "permutation", "randperm", "sample")
# Any name that hints at an order, also of a helper whose code is not read.
_ORDERING_NAMES = re.compile("shuffl|perm|sort|order|choice|^sample$|sampler", re.IGNORECASE)
_DIVIDING_NAMES = {"get_worker_info", "shard", "rank", "get_rank", "world_size", "get_world_size"}


class HeldRngState(GlobalRngState):
    """Gives each sample its own state of the held generators, as well as of the global ones."""

    def __init__(self, dataset: object) -> None:
        super().__init__()
        self._dataset = dataset
        self._generators = HeldGenerators(dataset)
        #: The generators that any sample may use.
        self._common: list[HeldGenerator] = []
        #: The generators of each part of a long `ConcatDataset`, by the part's id.
        self._of_parts: dict[int, list[HeldGenerator]] = {}
        #: The seed of the sample that holds the turn. It is None while no sample does.
        self._seed: int | None = None
        #: The parts that this sample has read from.
        self._parts: tuple[object, ...] = ()
        #: The states that the caller left, of those generators that samples have used since.
        self._callers_states: dict[RandomGenerator, Any] = {}

    def refresh(self, batches_are_small: bool = False) -> None:
        if self._generators.refresh(batches_are_small):
            self._find_common()

    def notice(self, built: object) -> None:
        self._generators.notice(built)

    def after_build(self) -> None:
        if self._generators.add_built():
            self._find_common()

    # `start`, `save` and `restore` run at every turn, and most datasets hold no generator. So they
    # test for that before any call, and spare the cost of `super()`.

    def start(self, seed: Seed) -> None:
        GlobalRngState.start(self, seed)
        self._seed = seed[2]  # torch's seed, which held generators use too
        self._parts = ()
        if self._common:
            self._give_to_sample(self._common, {})

    def enter(self, part: object) -> None:
        if self._seed is None:
            return
        in_use_before = len(self._in_use())
        self._parts += (part,)
        if len(self._common) < len(self._generators.all):
            self._give_to_sample(self._in_use()[in_use_before:], {})

    def save(self) -> Any:
        states = {}
        if self._generators.all and self._seed is not None:
            states = {held.generator: get_state(held.generator) for held in self._in_use()}
        return GlobalRngState.save(self), self._seed, self._parts, states

    def restore(self, state: Any) -> None:
        global_states, self._seed, self._parts, states = state
        GlobalRngState.restore(self, global_states)
        if self._seed is None:
            while self._callers_states:
                set_state(*self._callers_states.popitem())
        elif self._generators.all:
            self._give_to_sample(self._in_use(), states)

    def _give_to_sample(
        self, generators: list[HeldGenerator], states: dict[RandomGenerator, Any]
    ) -> None:
        """Put each generator into the sample's saved state of it, or else seed it."""
        assert self._seed is not None
        for held in generators:
            if held.generator not in self._callers_states:
                self._callers_states[held.generator] = get_state(held.generator)
            if held.generator in states:
                set_state(held.generator, states[held.generator])
            else:
                held.seed(self._seed)

    def _in_use(self) -> list[HeldGenerator]:
        """Return the common generators, and then those of the parts that the sample has read."""
        in_use = list(self._common)
        if len(in_use) == len(self._generators.all):
            return in_use
        for part in self._parts:
            if id(part) not in self._of_parts:
                self._of_parts[id(part)] = self._held_by(part)
            in_use += self._of_parts[id(part)]
        return list(dict.fromkeys(in_use))

    def _find_common(self) -> None:
        self._common = self._generators.all
        self._of_parts.clear()
        if len(self._common) > _FEW_GENERATORS:
            lists_of_parts = find_state(self._dataset).follow_parts()
            self._common = self._held_by(self._dataset, skipped=lists_of_parts)

    def _held_by(self, root: object, skipped: Iterable[object] = ()) -> list[HeldGenerator]:
        own = set(find_generators(root, skipped))
        return [held for held in self._generators.all if held.generator in own]


class WorkerSetup:
    """What `lazyres.DataLoader` does in each worker process as it starts.

    It travels to the worker in one pickle with the dataset, and so refers to the worker's copy.
    """

    def __init__(self, dataset: Any, init: Callable[[int], None] | None, roots: list[Any]) -> None:
        """`init` is the user's `worker_init_fn`. The generators that `roots` hold are seeded."""
        self._dataset = dataset
        self._init = init
        self._roots = roots

    def init_worker(self, number: int) -> None:
        info = get_worker_info()
        assert info is not None
        replace_worker_dataset(info, self._dataset)
        if self._roots:
            unseeded = []
            if isinstance(self._dataset, IterableDataset):
                stream = StreamShuffling(self._dataset)
                unseeded = stream.generators_of_order(has_worker_init_fn=self._init is not None)
            unscheduled_rng.set(_SeededOnce(HeldGenerators(self._roots, unseeded), info.seed))
        if self._init is not None:  # afterwards, so that the seeds which it sets hold
            self._init(number)


class _SeededOnce(SharedRngState):
    """Seeds each held generator once: now, or when a field builds it.

    A generator that other code makes later is left as it is, since that code has chosen its seed.
    """

    def __init__(self, generators: HeldGenerators, seed: int) -> None:
        super().__init__()
        self._generators = generators
        self._seed = seed
        self._seeded: set[RandomGenerator] = set()
        #: A field may be built again, and its next generator at a path needs another seed.
        self._seeded_at_path: collections.Counter[ObjectPath] = collections.Counter()
        generators.refresh()
        self._seed_new()

    def notice(self, built: object) -> None:
        self._generators.notice(built)

    def after_build(self) -> None:
        if self._generators.add_built():
            self._seed_new()

    def _seed_new(self) -> None:
        for held in self._generators.all:
            if held.generator not in self._seeded:
                earlier = self._seeded_at_path[held.path]
                held.seed((self._seed + (earlier << 32)) % 2**64)
                self._seeded_at_path[held.path] += 1
        self._seeded = {held.generator for held in self._generators.all}


class StreamShuffling:
    """Guesses from a stream's code which generators decide its order.

    A stream may shuffle its keys and then take every nth. If its workers or ranks had different
    seeds for that shuffle, they would lose some samples and repeat others.
    """

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        state = find_state(dataset)
        self._holders = [holder.value for holder in state.holders]
        #: The dataset and the streams inside it.
        self.streams = [holder for holder in self._holders if isinstance(holder, IterableDataset)]
        #: The code of those, and of their transforms.
        self.functions = frozenset(state.functions)

    def uses_global_generator(self) -> bool:
        return any(map(_shuffles_globally, self.functions))

    def generators_of_order(self, has_worker_init_fn: bool) -> list[RandomGenerator]:
        """Return the held generators that must stay equal in all workers.

        Those of the transforms are not among them.
        """
        stream_classes: set[type] = {type(stream) for stream in self.streams}
        # The code of a library's stream is not read, so it may do anything.
        libraries = {package_of_class(kind) for kind in stream_classes if _is_librarys_stream(kind)}
        if not libraries and not self._shuffles_then_shards(has_worker_init_fn):
            return []
        transforms = []
        for holder in filter(callable, self._holders):
            kind = type(holder)
            if kind not in stream_classes and package_of_class(kind) not in libraries:
                transforms.append(holder)
        return find_generators(self._dataset, skipped=transforms)

    def _shuffles_then_shards(self, has_worker_init_fn: bool) -> bool:
        names = usage_of(self.functions).names_from(["__iter__", "__next__"])
        if not any(map(_ORDERING_NAMES.search, names)):
            return False
        # A `worker_init_fn` may tell each worker its share under any name.
        return has_worker_init_fn or not names.isdisjoint(_DIVIDING_NAMES)


def _is_librarys_stream(kind: type) -> bool:
    iterating_class = next(base for base in kind.__mro__ if "__iter__" in vars(base))
    if iterating_class in (IterableDataset, ChainDataset):  # these decide no order
        return False
    return is_library(iterating_class.__module__)


def _shuffles_globally(function: CodeType) -> bool:
    """`np.random.shuffle(keys)` does. `rng.shuffle(keys)` and `randperm(n, generator=g)` do not."""
    passes_generator = ("generator",) in function.co_consts
    for before, lookup in itertools.pairwise(instructions(function)):
        is_lookup = lookup.opname in ("LOAD_GLOBAL", *ATTRIBUTE_LOADS)
        if not is_lookup or lookup.argval not in _SHUFFLING_FUNCTIONS:
            continue
        if lookup.argval == "randperm" and passes_generator:
            continue
        if "LOAD_GLOBAL" in (before.opname, lookup.opname) or before.argval in ("random", "torch"):
            return True
    return any(map(_shuffles_globally, inner_functions(function)))
