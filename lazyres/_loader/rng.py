"""Each sample's own state of the three global generators: `random`, NumPy's and torch's.

torch's settings that belong to a thread, and that a new thread would start without.

What a sample keeps of CUDA's state. Nothing here starts CUDA.
"""

import contextlib
import functools
import pickle
import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lazyres._os import gevent
from lazyres._os.private.data_libraries import bit_generator_memory
from lazyres._os.private.python import random_memory
from lazyres._os.private.torch import default_device
from lazyres._runtime.sample import (
    SettingValues,
    TurnSettings,
    current_sample,
    get_output,
    put_output,
)
from lazyres._runtime.scopes import in_thread_worker

GeneratorStates = list[tuple[torch.Generator, torch.Tensor]]


def is_in_use() -> bool:
    """False in a forked worker, too."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]


def reseeded_generators() -> GeneratorStates:
    """The GPUs' default generators, if the running sample has called `torch.manual_seed`.

    Otherwise they belong to the training loop. Even putting the same state back would make cuDNN
    draw new dropout masks for an RNN.
    """
    if not is_in_use() or current_sample() is None:
        return []
    # lazyres seeds only the CPU's generator, and `torch.manual_seed` gives all the same seed.
    seed = torch.initial_seed()
    reseeded = [each for each in torch.cuda.default_generators if each.initial_seed() == seed]
    return [(generator, generator.get_state()) for generator in reseeded]


T = TypeVar("T")

_DEVICES = ("cpu", "cuda")


class _Modes(NamedTuple):
    """The defaults are those of a new thread."""

    is_inference: bool = False
    has_grad: bool = True
    autocasts: tuple[tuple[str, torch.dtype], ...] = ()
    default_device: torch.device | None = None


_DEFAULT = _Modes()


def in_these_modes(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, to be called on another thread as if on this one.

    That covers `no_grad`, `inference_mode`, `autocast`, the default device, the current GPU and
    its stream, and the limit of `set_num_threads`.
    """
    modes = _modes()
    stream = torch.cuda.current_stream() if is_in_use() else None
    caller = threading.get_ident()

    def call(*args: Any) -> T:
        # This hands the limit to OpenMP and MKL on this thread. A matrix product does not, and
        # would start a thread for each core.
        torch.get_num_threads()
        if stream is not None and threading.get_ident() != caller:
            # This selects its GPU too. Going back afterwards would take memory on GPU 0.
            torch.cuda.set_stream(stream)
        if modes == _DEFAULT or modes == _modes():  # a greenlet shares them, and must not restore
            return function(*args)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(modes.is_inference))
            stack.enter_context(torch.set_grad_enabled(modes.has_grad))
            for device, dtype in modes.autocasts:
                stack.enter_context(torch.autocast(device, dtype))
            if modes.default_device is not None:
                stack.enter_context(modes.default_device)
            return function(*args)

    return call


def _modes() -> _Modes:
    autocast_devices = filter(torch.is_autocast_enabled, _DEVICES)
    return _Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        tuple((device, torch.get_autocast_dtype(device)) for device in autocast_devices),
        default_device(),
    )


def settings_for_worker() -> TurnSettings | None:
    """What a scheduler swaps with each turn."""
    if gevent.is_patched("threading"):  # greenlets share a thread, and so torch's modes
        return TurnSettings(_get_with_modes, _put_with_modes)
    # Thread workers run beside the training loop, whose output is not theirs to swap.
    return None if in_thread_worker() else TurnSettings(get_output, put_output)


def _get_with_modes() -> SettingValues:
    return *get_output(), torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _DEVICES)


def _put_with_modes(values: SettingValues) -> None:
    put_output(values)
    has_grad, *autocasts = values[-1 - len(_DEVICES) :]
    torch.set_grad_enabled(has_grad)
    for device, is_on in zip(_DEVICES, autocasts, strict=True):
        torch.set_autocast_enabled(device, is_on)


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
        return python, numpy, torch.default_generator.get_state(), reseeded_generators()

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
