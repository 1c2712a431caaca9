"""`reseed=True`: each sample also has its own state of the generators that the dataset holds."""

import random
from typing import Any

import numpy as np
import torch
import xxhash

from lazyres.loading.generators import find_generators
from lazyres.loading.rng import GlobalRngState, Seed

_FEW_OBJECTS = 100


class HeldRngState(GlobalRngState):
    """Seeds each generator in place, so one that several transforms share stays shared.

    Its seed comes from the sample's and from its path. So two generators are independent, and
    finding a further one changes nothing for the others.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset
        self._held: list[tuple[Any, bytes]] = []
        #: Of the sample that holds the turn. None while the caller does.
        self._seed: int | None = None
        self._calls = self._next_search = 0

    def refresh(self) -> None:
        """Search again, as code may replace generators. A long search is repeated ever less."""
        self._calls += 1
        if self._calls >= self._next_search:
            found, objects = find_generators(self._dataset)
            self._held = [(generator, repr(path).encode()) for generator, path in found]
            self._next_search = 0 if objects < _FEW_OBJECTS else 4 * self._calls - 2

    def notice(self, built: Any) -> None:
        if find_generators(built)[0]:
            self._next_search = 0

    # Most datasets hold none, and these run at every turn.

    def start(self, seed: Seed) -> None:
        GlobalRngState.start(self, seed)
        self._seed = seed[2]
        if self._held:
            self._set_held({})

    def save(self) -> Any:
        states = self._held and {generator: _get_state(generator) for generator, _ in self._held}
        return GlobalRngState.save(self), self._seed, states

    def restore(self, state: Any) -> None:
        GlobalRngState.restore(self, state[0])
        self._seed = state[1]
        if self._held:
            self._set_held(state[2])

    def _set_held(self, states: dict[Any, Any]) -> None:
        for generator, path in self._held:
            if generator in states:
                _set_state(generator, states[generator])
            elif self._seed is not None:
                _seed(generator, xxhash.xxh3_64_intdigest(path, self._seed))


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
