"""A random stream for each sample, in the three global generators."""

from __future__ import annotations

import ctypes
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lazyres.core.parallel import NoStreams
from lazyres.core.worker import in_thread_worker

Seed = tuple[int, int, int]

_MT19937_BYTES = 625 * 4  # 624 words and a position

# Both are public, but missing from NumPy's stubs.
_global_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class SeedSource:
    """Draws samples' seeds, each generator's from its own kind: seeding one is enough for it."""

    def __init__(self, python: Any = random, numpy: Any = np.random, torch_: Any = None) -> None:
        self.python, self.numpy, self.torch = python, numpy, torch_

    @classmethod
    def copy_of_global(cls) -> SeedSource:
        """A source that draws what the global generators would, and leaves them as they are."""
        python, generator = random.Random(0), torch.Generator()
        python.setstate(random.getstate())
        numpy = np.random.RandomState(type(_global_bit_generator())(0))
        numpy.set_state(np.random.get_state(legacy=False))
        generator.set_state(torch.default_generator.get_state())
        return cls(python, numpy, generator)

    def draw(self, count: int) -> list[Seed]:
        python = [self.python.getrandbits(64) for _ in range(count)]
        numpy = self.numpy.randint(2**32, size=count, dtype=np.uint32).tolist()
        torch_ = torch.randint(2**62, (count,), generator=self.torch, device="cpu").tolist()
        return list(zip(python, numpy, torch_, strict=True))


class GlobalStreams:
    """Seeds, saves and restores `random`, `numpy.random` and torch's CPU generator.

    NumPy's `get_state` costs more than the rest of a turn together. Most samples wait before they
    draw, so a state that is still as seeded is saved as its seed.
    """

    def __init__(self) -> None:
        self._bit_generator: Any = None
        self._memory: ctypes.Array[ctypes.c_char] | None = None
        self._seeded: tuple[int, bytes | None] = (0, None)

    def draw(self, count: int) -> list[Seed]:
        return SeedSource().draw(count)

    def drawing_ahead(self) -> Callable[[int], list[Seed]]:
        return SeedSource.copy_of_global().draw

    def still(self, state: Any) -> bool:
        """Whether the generators are as they were when `state` was saved."""
        python, numpy, torch_ = self.save()
        same_numpy = pickle.dumps(numpy) == pickle.dumps(state[1])
        return python == state[0] and same_numpy and torch.equal(torch_, state[2])

    def start(self, seed: Seed) -> None:
        random.seed(seed[0])
        self._seed_numpy(seed[1])
        torch.default_generator.manual_seed(seed[2])

    def save(self) -> Any:
        seed, fresh = self._seeded
        untouched = fresh is not None and fresh == self._numpy_memory()
        numpy = seed if untouched else np.random.get_state(legacy=False)
        return random.getstate(), numpy, torch.default_generator.get_state()

    def restore(self, state: Any) -> None:
        python, numpy, torch_ = state
        random.setstate(python)
        torch.default_generator.set_state(torch_)
        if isinstance(numpy, int):
            self._seed_numpy(numpy)
            return
        if numpy["bit_generator"] == "MT19937":  # set_state reads a list ten times as fast
            numpy["state"]["key"] = np.asarray(numpy["state"]["key"]).tolist()
        np.random.set_state(numpy)

    def _seed_numpy(self, seed: int) -> None:
        np.random.seed(seed)
        self._seeded = seed, self._numpy_memory()
        if self._memory is None:  # only for MT19937 does `seed` drop the spare Gaussian
            _set_bit_generator(self._bit_generator)

    def _numpy_memory(self) -> bytes | None:
        generator = _global_bit_generator()
        if generator is not self._bit_generator:
            self._bit_generator, self._memory = generator, None
            if type(generator) is np.random.MT19937:
                address = generator.ctypes.state_address
                self._memory = (ctypes.c_char * _MT19937_BYTES).from_address(address)
        return None if self._memory is None else self._memory.raw


class SharedStreams(NoStreams, GlobalStreams):
    """For thread workers. They share the generators with the training loop, whose numbers would
    repeat if a worker seeded or restored them."""

    def draw(self, count: int) -> list[Seed]:
        return [(0, 0, 0)] * count

    def drawing_ahead(self) -> Callable[[int], list[Seed]]:
        return self.draw


def streams_for_worker() -> GlobalStreams:
    return SharedStreams() if in_thread_worker() else GlobalStreams()
