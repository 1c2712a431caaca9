"""What `lazyres.DataLoader` does in each worker process as it starts.

torch gives each worker another seed for the global generators. The generators that the dataset or
`collate_fn` holds get one here, unless each sample seeds them anyway.

Seeding the generators that a dataset holds, so that workers and epochs do not repeat them.
"""

import collections
import pickle
import random
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from lazyres._loader.generators import Path, find_generators, follow_parts
from lazyres._loader.isolation.search import search
from lazyres._loader.isolation.slots import code_of
from lazyres._loader.rng import GlobalRngState, Seed, SharedRngState
from lazyres._objects import code
from lazyres._os.private import torch as private
from lazyres._runtime.waits import unscheduled_rng

# A search of so few objects costs little beside a batch of the usual size.
_FEW_OBJECTS = 100
# So many cost less to seed for every sample than to sort by the parts of a `ConcatDataset`.
_FEW_GENERATORS = 8


class Held(NamedTuple):
    generator: Any
    path: Path
    #: What its seed is derived from. Stored runs rely on this never changing.
    key: bytes

    def seed(self, seed: int) -> None:
        """In place, so a generator that several transforms share stays shared."""
        _seed(self.generator, xxhash.xxh3_64_intdigest(self.key, seed))


class HeldGenerators:
    """The generators that an object holds or names.

    Each one's key is its path, so two are independent, and finding a further one changes nothing
    for the others. But the user may have put two in one state, to augment an image and its mask
    alike. The second then takes the key of the first.
    """

    def __init__(self, root: Any, skipped: Iterable[Any] = ()) -> None:
        self._root = root
        self._skipped = list(skipped)
        self.all: list[Held] = []
        self._key_by_path: dict[Path, bytes] = {}
        self._key_by_state: dict[tuple[Path, int], bytes] = {}
        self._calls = 0
        self._next_search = 0
        self._is_small = False
        self._built: set[Any] = set()

    def refresh(self, is_frequent: bool = False) -> bool:
        """Search again if that is due, as code may replace generators. Returns whether it was.

        A search is repeated ever less often, unless it is short and the calls are not frequent.
        """
        self._calls += 1
        is_due = self._calls >= self._next_search or (self._is_small and not is_frequent)
        if is_due or self._built:
            self._search()
            return True
        return False

    def notice(self, built: Any) -> None:
        """Note a field's new value. It can be found only once the field has stored it."""
        self._built.update(generator for generator, _ in find_generators(built)[0])

    def add_built(self) -> bool:
        """Add those that were noticed, if any. Other new ones may be the running sample's own."""
        if not self._built:
            return False
        wanted = self._built | {held.generator for held in self.all}
        self._search()
        self.all = [held for held in self.all if held.generator in wanted]
        return True

    def _search(self) -> None:
        found, objects = find_generators(self._root, self._skipped)
        is_first = self._next_search == 0
        self.all = [Held(each, path, self._key(each, path, is_first)) for each, path in found]
        self._is_small = objects < _FEW_OBJECTS
        self._next_search = 4 * self._calls - 2
        self._built = set()

    def _key(self, generator: Any, path: Path, is_first: bool) -> bytes:
        if path not in self._key_by_path:
            state = _fingerprint(generator)
            # Fields are built in the order of their use, which differs between workers. So one
            # in a part of a ConcatDataset must not take its key from one in another part.
            scope = () if is_first else _path_of_part(path)
            key = self._key_by_state.get(((), state))
            if key is None:
                key = self._key_by_state.setdefault((scope, state), repr(path).encode())
            self._key_by_path[path] = key
        return self._key_by_path[path]


class HeldRngState(GlobalRngState):
    """Gives each sample its own state of the held generators too."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset
        self._generators = HeldGenerators(dataset)
        #: Those that any sample may use, and those of each part of a long `ConcatDataset`.
        self._common: list[Held] = []
        self._of_parts: dict[int, list[Held]] = {}
        #: Of the sample that holds the turn, and None while the caller does.
        self._seed: int | None = None
        self._entered: tuple[Any, ...] = ()
        #: The states that the caller left, of those generators that samples have used since.
        self._callers: dict[Any, Any] = {}

    def refresh(self, is_frequent: bool = False) -> None:
        if self._generators.refresh(is_frequent):
            self._sort()

    def notice(self, built: Any) -> None:
        self._generators.notice(built)

    def after_build(self) -> None:
        if self._generators.add_built():
            self._sort()

    def _sort(self) -> None:
        self._common = self._generators.all
        self._of_parts.clear()
        if len(self._common) > _FEW_GENERATORS:
            concatenations = search(self._dataset).concatenations
            for concatenation in concatenations:
                follow_parts(concatenation)
            self._common = self._held_by(self._dataset, [each.datasets for each in concatenations])

    def _held_by(self, root: Any, skip: Iterable[Any] = ()) -> list[Held]:
        own = {generator for generator, _ in find_generators(root, skip)[0]}
        return [held for held in self._generators.all if held.generator in own]

    # Most datasets hold none, and these run at every turn.

    def start(self, seed: Seed) -> None:
        GlobalRngState.start(self, seed)
        self._seed = seed[2]
        self._entered = ()
        if self._common:
            self._set(self._common, {})

    def enter(self, part: Any) -> None:
        if self._seed is None:
            return
        before = self._in_use()
        self._entered += (part,)
        if len(self._common) < len(self._generators.all):
            self._set(self._in_use()[len(before) :], {})

    def save(self) -> Any:
        states = {}
        if self._generators.all and self._seed is not None:
            states = {held.generator: _get_state(held.generator) for held in self._in_use()}
        return GlobalRngState.save(self), self._seed, self._entered, states

    def restore(self, state: Any) -> None:
        of_globals, self._seed, self._entered, states = state
        GlobalRngState.restore(self, of_globals)
        if self._seed is None:
            while self._callers:
                _set_state(*self._callers.popitem())
        elif self._generators.all:
            self._set(self._in_use(), states)

    def _set(self, generators: list[Held], states: dict[Any, Any]) -> None:
        assert self._seed is not None
        for held in generators:
            if held.generator not in self._callers:
                self._callers[held.generator] = _get_state(held.generator)
            if held.generator in states:
                _set_state(held.generator, states[held.generator])
            else:
                held.seed(self._seed)

    def _in_use(self) -> list[Held]:
        in_use = list(self._common)
        if len(in_use) == len(self._generators.all):
            return in_use
        for part in self._entered:
            if id(part) not in self._of_parts:
                self._of_parts[id(part)] = self._held_by(part)
            in_use += self._of_parts[id(part)]
        return list(dict.fromkeys(in_use))


def _path_of_part(path: Path) -> Path:
    """Its start, up to the last `datasets[i]`."""
    while path and not (path[0] and path[0][1] == "datasets"):
        path = path[0]
    return path


def _fingerprint(generator: Any) -> int:
    state = _get_state(generator)
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    return xxhash.xxh3_128_intdigest(pickle.dumps((type(generator).__name__, state)))


def _get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        try:
            generator.seed([seed >> 32, seed & 0xFFFFFFFF])
        except TypeError:  # a RandomState can reseed only its default bit generator
            kind = getattr(np.random, _get_state(generator)["bit_generator"])
            generator.set_state(_get_state(np.random.RandomState(kind(seed))))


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
