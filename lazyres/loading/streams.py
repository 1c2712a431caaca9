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


def _view(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Memory that is only ever compared, never written."""
    return (ctypes.c_char * size).from_address(address)


# What `random`'s generator holds in C, past the object's header: its words and its position.
_python_view = _view(
    id(vars(random)["_inst"]) + object.__basicsize__,
    random.Random.__mro__[1].__basicsize__ - object.__basicsize__,
)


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

    `getstate` and `get_state` cost more than the rest of a turn together. Most samples wait before
    they draw, so a generator whose memory is still as it was seeded is saved as its seed.
    """

    def __init__(self) -> None:
        self._python_seeded: tuple[int, bytes | None] = (0, None)
        self._numpy_seeded: tuple[int, bytes | None] = (0, None)
        self._bit_generator: Any = None
        self._numpy_view: Any = None

    def draw(self, count: int) -> list[Seed]:
        return SeedSource().draw(count)

    def drawing_ahead(self) -> Callable[[int], list[Seed]]:
        return SeedSource.copy_of_global().draw

    def start(self, seed: Seed) -> None:
        self._seed_python(seed[0])
        self._seed_numpy(seed[1])
        torch.default_generator.manual_seed(seed[2])

    def save(self) -> Any:
        python: Any
        numpy: Any
        (python, python_memory), (numpy, numpy_memory) = self._python_seeded, self._numpy_seeded
        if python_memory != _python_view.raw:
            python = random.getstate()
        if numpy_memory is None or numpy_memory != self._numpy_memory():
            numpy = np.random.get_state(legacy=False)
        return python, numpy, torch.default_generator.get_state()

    def restore(self, state: Any) -> None:
        python, numpy, torch_ = state
        torch.default_generator.set_state(torch_)
        if isinstance(python, int):
            self._seed_python(python)
        else:
            random.setstate(python)
        if isinstance(numpy, int):
            self._seed_numpy(numpy)
        else:
            if numpy["bit_generator"] == "MT19937":  # set_state reads a list ten times as fast
                numpy["state"]["key"] = np.asarray(numpy["state"]["key"]).tolist()
            np.random.set_state(numpy)

    def still(self, state: Any) -> bool:
        """Whether the generators are as they were when `state` was saved."""
        python, numpy, torch_ = self.save()
        same_numpy = pickle.dumps(numpy) == pickle.dumps(state[1])
        return python == state[0] and same_numpy and torch.equal(torch_, state[2])

    def _seed_python(self, seed: int) -> None:
        random.seed(seed)
        self._python_seeded = seed, _python_view.raw

    def _seed_numpy(self, seed: int) -> None:
        np.random.seed(seed)
        self._numpy_seeded = seed, self._numpy_memory()
        if self._numpy_view is None:  # only for MT19937 does `seed` drop the spare Gaussian
            _set_bit_generator(self._bit_generator)

    def _numpy_memory(self) -> bytes | None:
        generator = _global_bit_generator()
        if generator is not self._bit_generator:
            self._bit_generator, self._numpy_view = generator, None
            if type(generator) is np.random.MT19937:
                self._numpy_view = _view(generator.ctypes.state_address, _MT19937_BYTES)
        return None if self._numpy_view is None else bytes(self._numpy_view.raw)


class SharedStreams(NoStreams, GlobalStreams):
    """For thread workers. They share the generators with the training loop, whose numbers would
    repeat if a worker seeded or restored them."""

    def draw(self, count: int) -> list[Seed]:
        return [(0, 0, 0)] * count

    def drawing_ahead(self) -> Callable[[int], list[Seed]]:
        return self.draw


def streams_for_worker() -> GlobalStreams:
    return SharedStreams() if in_thread_worker() else GlobalStreams()
