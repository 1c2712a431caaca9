"""Seeding the generators that a dataset holds, so that workers and epochs do not repeat them."""

import pickle
import random
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from lazyres.loading.generators import Path, find_generators
from lazyres.loading.parts import has_parts, part_of
from lazyres.loading.rng import GlobalRngState, Seed

# A search of so few objects costs little beside a batch of the usual size.
_FEW_OBJECTS = 100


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
        self.has_new = False

    def refresh(self, is_frequent: bool = False) -> bool:
        """Search again if that is due, as code may replace generators. Returns whether it was.

        A search is repeated ever less often, unless it is short and the calls are not frequent.
        """
        self._calls += 1
        is_due = self._calls >= self._next_search or (self._is_small and not is_frequent)
        if is_due or self.has_new:
            self._search()
            return True
        return False

    def notice(self, built: Any) -> None:
        """Note a field's new value. It can be found only once the field has stored it."""
        if find_generators(built)[0]:
            self.has_new = True

    def _search(self) -> None:
        found, objects = find_generators(self._root, self._skipped)
        is_first = self._next_search == 0
        self.all = [Held(each, path, self._key(each, path, is_first)) for each, path in found]
        self._is_small = objects < _FEW_OBJECTS
        self._next_search = 4 * self._calls - 2
        self.has_new = False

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


class _Saved(NamedTuple):
    of_globals: Any
    #: None if no sample held the turn.
    seed: int | None
    part: Any
    states: dict[Any, Any]


class HeldRngState(GlobalRngState):
    """Gives each sample its own state of the held generators too."""

    def __init__(self, dataset: Any, by_part: bool = False) -> None:
        """With `by_part`, each `start` must be followed by `enter`."""
        super().__init__()
        self._dataset = dataset
        self._generators = HeldGenerators(dataset)
        self._by_part = by_part and has_parts(dataset)
        self._of_parts: dict[int, list[Held]] = {}
        #: Of the sample that holds the turn, and None while the caller does.
        self._seed: int | None = None
        self._part: Any = None
        #: The states that the caller left, of those generators that samples have used since.
        self._callers: dict[Any, Any] = {}

    def refresh(self, is_frequent: bool = False) -> None:
        if self._generators.refresh(is_frequent):
            self._of_parts.clear()

    def notice(self, built: Any) -> None:
        self._generators.notice(built)

    def after_build(self) -> None:
        if self._generators.has_new:
            self.refresh()

    # Most datasets hold none, and these run at every turn.

    def start(self, seed: Seed) -> None:
        GlobalRngState.start(self, seed)
        self._seed = seed[2]
        self._part = None
        if self._generators.all:
            self._set({})

    def enter(self, index: Any) -> None:
        if self._by_part:
            self._part = part_of(self._dataset, index)
            self._set({})

    def save(self) -> _Saved:
        states = {}
        if self._generators.all and self._seed is not None:
            states = {held.generator: _get_state(held.generator) for held in self._in_use()}
        return _Saved(GlobalRngState.save(self), self._seed, self._part, states)

    def restore(self, state: _Saved) -> None:
        GlobalRngState.restore(self, state.of_globals)
        self._seed = state.seed
        self._part = state.part
        if state.seed is None:
            while self._callers:
                _set_state(*self._callers.popitem())
        elif self._generators.all:
            self._set(state.states)

    def _set(self, states: dict[Any, Any]) -> None:
        assert self._seed is not None
        for held in self._in_use():
            if held.generator not in self._callers:
                self._callers[held.generator] = _get_state(held.generator)
            if held.generator in states:
                _set_state(held.generator, states[held.generator])
            else:
                held.seed(self._seed)

    def _in_use(self) -> list[Held]:
        everything = self._generators.all
        if not self._by_part or not everything:
            return everything
        if self._part is None:
            return []
        if id(self._part) not in self._of_parts:
            own = {generator for generator, _ in find_generators(self._part)[0]}
            self._of_parts[id(self._part)] = [held for held in everything if held.generator in own]
        return self._of_parts[id(self._part)]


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
