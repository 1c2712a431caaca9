"""Each sample's own state of the three global generators: `random`, NumPy's and torch's."""

import functools
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lazyres.loading import gpu
from lazyres.system.private.numpy import bit_generator_memory
from lazyres.system.private.python import random_memory

Seed = tuple[int, int, int]

# Both are public, but missing from NumPy's stubs.
_global_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


def _draw_seeds(python: Any, numpy: Any, torch_: torch.Generator, count: int) -> list[Seed]:
    # Each seed comes from a generator of its own kind, so a user who seeds only NumPy still gets
    # repeatable NumPy draws.
    pythons = [python.getrandbits(64) for _ in range(count)]
    numpys = numpy.randint(2**32, size=count, dtype=np.uint32).tolist()
    torches = torch.randint(2**62, (count,), generator=torch_, device="cpu").tolist()
    return list(zip(pythons, numpys, torches, strict=True))


class GlobalRngState:
    """Seeds, saves and restores `random`, `numpy.random` and torch's CPU generator.

    `getstate` and `get_state` cost more than the rest of a turn together. Most samples wait before
    they draw, so a generator whose memory is still as it was seeded is saved as its seed. Where
    that memory cannot be read, as after a change of its layout, the whole state is saved.
    """

    def __init__(self) -> None:
        self._python_seeded: tuple[int, bytes | None] = (0, None)
        self._numpy_seeded: tuple[int, bytes | None] = (0, None)
        self._python_view: Any = random_memory()
        self._bit_generator: Any = None
        self._numpy_view: Any = None

    def draw(self, count: int) -> list[Seed]:
        return _draw_seeds(random, np.random, torch.default_generator, count)

    def drawing_ahead(self, branch: bool) -> Callable[[int], list[Seed]]:
        """A `draw` that works on copies of the generators, and leaves the real ones as they are.

        With `branch` it gives other seeds than the real ones will.
        """
        python, torch_ = random.Random(0), torch.Generator()
        python.setstate(random.getstate())
        numpy = np.random.RandomState(type(_global_bit_generator())(0))
        numpy.set_state(np.random.get_state(legacy=False))
        torch_.set_state(torch.default_generator.get_state())
        if branch:
            (seed,) = _draw_seeds(python, numpy, torch_, 1)
            python, numpy = random.Random(seed[0]), np.random.RandomState(seed[1])
            torch_.manual_seed(seed[2])
        return functools.partial(_draw_seeds, python, numpy, torch_)

    def refresh(self, is_frequent: bool = False) -> None:
        """Look for generators that are new. The global ones never are."""

    def notice(self, built: Any) -> None:
        """Note a field's new value, for `after_build`."""

    def after_build(self) -> None:
        """Look for the generators in the values that were noticed."""

    def enter(self, part: Any) -> None:
        """The sample is about to read from this part of a `ConcatDataset`."""

    def start(self, seed: Seed) -> None:
        self._seed_python(seed[0])
        self._seed_numpy(seed[1])
        torch.default_generator.manual_seed(seed[2])

    def save(self) -> Any:
        python: Any
        numpy: Any
        (python, python_memory), (numpy, numpy_memory) = self._python_seeded, self._numpy_seeded
        if python_memory is None or python_memory != self._python_view.raw:
            python = random.getstate()
        if numpy_memory is None or numpy_memory != self._numpy_memory():
            numpy = np.random.get_state(legacy=False)
        return python, numpy, torch.default_generator.get_state(), gpu.reseeded_generators()

    def restore(self, state: Any) -> None:
        python, numpy, torch_, on_gpus = state
        torch.default_generator.set_state(torch_)
        for generator, its_state in on_gpus:
            generator.set_state(its_state)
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

    def unchanged_since(self, state: Any) -> bool:
        """Whether the generators are as they were when `state` was saved."""
        python, numpy, torch_, _ = self.save()
        same_numpy = pickle.dumps(numpy) == pickle.dumps(state[1])
        return python == state[0] and same_numpy and torch.equal(torch_, state[2])

    def _seed_python(self, seed: int) -> None:
        random.seed(seed)
        if self._python_view is not None:
            self._python_seeded = seed, self._python_view.raw

    def _seed_numpy(self, seed: int) -> None:
        np.random.seed(seed)
        self._numpy_seeded = seed, self._numpy_memory()
        if self._numpy_view is None:  # only for MT19937 does `seed` drop the spare Gaussian
            _set_bit_generator(self._bit_generator)

    def _numpy_memory(self) -> bytes | None:
        generator = _global_bit_generator()
        if generator is not self._bit_generator:
            self._bit_generator, self._numpy_view = generator, bit_generator_memory(generator)
        return None if self._numpy_view is None else bytes(self._numpy_view.raw)


class SharedRngState(GlobalRngState):
    """For thread workers. They share the generators with the training loop, whose numbers would
    repeat if a worker seeded or restored them."""

    def draw(self, count: int) -> list[Seed]:
        return [(0, 0, 0)] * count

    def drawing_ahead(self, branch: bool) -> Callable[[int], list[Seed]]:
        return self.draw

    def start(self, seed: Seed) -> None:
        pass

    def save(self) -> Any:
        pass

    def restore(self, state: Any) -> None:
        pass
