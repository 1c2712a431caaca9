"""The global state that a sample runs in: the random generators, and torch's modes.

Each sample has its own state of `random`, NumPy's generator and torch's. It runs on a thread of its
own, which would start without the caller's `no_grad` or `autocast`. Nothing here starts CUDA.
"""

import contextlib
import functools
import pickle
import random
import threading
from collections.abc import Callable, Iterator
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

T = TypeVar("T")
#: For `random`, NumPy and torch, in that order. A plain tuple, since each sample has one.
Seed = tuple[int, int, int]

_AUTOCAST_DEVICES = ("cpu", "cuda")

# Both are public, but missing from NumPy's stubs.
_get_bit_generator = vars(np.random)["get_bit_generator"]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class GlobalRngState:
    """Seeds, saves and restores `random`, `numpy.random` and torch's CPU generator.

    `getstate` and `get_state` cost more than the rest of a turn together. Most samples wait before
    they draw, so a generator whose memory is still as it was seeded is saved as its seed. Where
    that memory cannot be read, as after a change of its layout, the whole state is saved.
    """

    def __init__(self) -> None:
        # For each generator: its latest seed, its memory just after that, and a view of its memory.
        self._python_seed = 0
        self._python_seeded_memory: bytes | None = None
        self._python_view = random_memory()
        self._numpy_seed = 0
        self._numpy_seeded_memory: bytes | None = None
        self._numpy_view: Any = None
        #: The one that `_numpy_view` shows. The user may install another.
        self._bit_generator: object = None

    def draw(self, count: int) -> list[Seed]:
        """Draw seeds for so many samples from the global generators."""
        return _draw_seeds(random, np.random, torch.default_generator, count)

    def drawing_ahead(self, branch: bool) -> Callable[[int], list[Seed]]:
        """Return a `draw` that works on copies of the generators, and leaves the real ones alone.

        It gives the seeds that the real ones would, or with `branch` other ones.
        """
        python_copy = random.Random(0)
        python_copy.setstate(random.getstate())
        numpy_copy = np.random.RandomState(type(_get_bit_generator())(0))
        numpy_copy.set_state(np.random.get_state(legacy=False))
        torch_copy = torch.Generator()
        torch_copy.set_state(torch.default_generator.get_state())
        if branch:
            (seed,) = _draw_seeds(python_copy, numpy_copy, torch_copy, 1)
            python_copy = random.Random(seed[0])
            numpy_copy = np.random.RandomState(seed[1])
            torch_copy.manual_seed(seed[2])
        return functools.partial(_draw_seeds, python_copy, numpy_copy, torch_copy)

    def start(self, seed: Seed) -> None:
        """Seed the generators for a sample."""
        self._seed_python(seed[0])
        self._seed_numpy(seed[1])
        torch.default_generator.manual_seed(seed[2])

    def save(self) -> Any:
        """Return the state for `restore`. It is a plain tuple, since this runs at every turn."""
        python_state: object = self._python_seed
        if self._python_view is None or self._python_seeded_memory != self._python_view.raw:
            python_state = random.getstate()
        numpy_state: object = self._numpy_seed
        if self._numpy_seeded_memory is None or self._numpy_seeded_memory != self._numpy_memory():
            numpy_state = np.random.get_state(legacy=False)
        torch_state = torch.default_generator.get_state()
        return python_state, numpy_state, torch_state, _reseeded_gpu_states()

    def restore(self, state: Any) -> None:
        python_state, numpy_state, torch_state, gpu_states = state
        torch.default_generator.set_state(torch_state)
        for generator, gpu_state in gpu_states:
            generator.set_state(gpu_state)

        if isinstance(python_state, int):
            self._seed_python(python_state)
        else:
            random.setstate(python_state)

        if isinstance(numpy_state, int):
            self._seed_numpy(numpy_state)
            return
        if numpy_state["bit_generator"] == "MT19937":  # `set_state` reads a list ten times as fast
            words = numpy_state["state"]["key"]
            numpy_state["state"]["key"] = np.asarray(words).tolist()
        np.random.set_state(numpy_state)

    def unchanged_since(self, state: Any) -> bool:
        """Whether the generators are as they were when `state` was saved."""
        old_python, old_numpy, old_torch, _ = state
        new_python, new_numpy, new_torch, _ = self.save()
        is_same_numpy = pickle.dumps(new_numpy) == pickle.dumps(old_numpy)  # it holds arrays
        return new_python == old_python and is_same_numpy and torch.equal(new_torch, old_torch)

    # These four are for a subclass that also covers the generators that a dataset holds.

    def refresh(self, batches_are_small: bool = False) -> None:
        """Look for generators that are new."""

    def notice(self, built: Any) -> None:
        """Note a field's new value, for `after_build`."""

    def after_build(self) -> None:
        """Look for the generators in the values that were noticed."""

    def enter(self, part: Any) -> None:
        """The sample is about to read from this part of a `ConcatDataset`."""

    def _seed_python(self, seed: int) -> None:
        random.seed(seed)
        self._python_seed = seed
        if self._python_view is not None:
            self._python_seeded_memory = self._python_view.raw

    def _seed_numpy(self, seed: int) -> None:
        np.random.seed(seed)
        self._numpy_seed = seed
        self._numpy_seeded_memory = self._numpy_memory()
        if self._numpy_view is None:
            # Only with MT19937 does `seed` drop the spare Gaussian. Setting the generator does too.
            _set_bit_generator(self._bit_generator)

    def _numpy_memory(self) -> bytes | None:
        generator = _get_bit_generator()
        if generator is not self._bit_generator:
            self._bit_generator = generator
            self._numpy_view = bit_generator_memory(generator)
        return None if self._numpy_view is None else bytes(self._numpy_view.raw)


class SharedRngState(GlobalRngState):
    """Leaves the generators alone, for thread workers.

    They share the generators with the training loop, whose numbers would repeat if a worker seeded
    or restored them.
    """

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


def with_own_draws(
    make_iterator: Callable[[], Iterator[T]], rng: GlobalRngState, seed: Seed
) -> Iterator[T]:
    """Yield the iterator's items. It draws from `seed`, and the caller's draws are not affected."""
    iterator = None
    own_state = None
    while True:
        callers_state = rng.save()
        try:
            if iterator is None:
                rng.start(seed)
                iterator = make_iterator()
            else:
                rng.restore(own_state)
            item = next(iterator)
            own_state = rng.save()
        except StopIteration:
            return
        finally:
            rng.restore(callers_state)
        yield item


def _draw_seeds(
    python_rng: Any, numpy_rng: Any, torch_rng: torch.Generator, count: int
) -> list[Seed]:
    # Each part of a seed comes from a generator of its own kind, so a user who seeds only NumPy
    # still gets repeatable NumPy draws.
    python_seeds = [python_rng.getrandbits(64) for _ in range(count)]
    numpy_seeds = numpy_rng.randint(2**32, size=count, dtype=np.uint32).tolist()
    torch_seeds = torch.randint(2**62, (count,), generator=torch_rng, device="cpu").tolist()
    return list(zip(python_seeds, numpy_seeds, torch_seeds, strict=True))


def _reseeded_gpu_states() -> list[tuple[torch.Generator, torch.Tensor]]:
    """Return the GPUs' default generators with their states, if this sample has seeded them.

    Otherwise they belong to the training loop. Even putting the same state back would make cuDNN
    draw new dropout masks for an RNN.
    """
    if not _is_cuda_in_use() or current_sample() is None:
        return []
    # lazyres seeds only the CPU's generator, while `torch.manual_seed` gives all the same seed.
    seed = torch.initial_seed()
    reseeded = [each for each in torch.cuda.default_generators if each.initial_seed() == seed]
    return [(generator, generator.get_state()) for generator in reseeded]


def _is_cuda_in_use() -> bool:
    """False in a forked worker, even if its parent uses CUDA."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]


class _Modes(NamedTuple):
    """torch's modes of one thread. The defaults are those of a new thread."""

    is_inference: bool = False
    has_grad: bool = True
    autocasts: tuple[tuple[str, torch.dtype], ...] = ()
    default_device: torch.device | None = None


_NEW_THREADS_MODES = _Modes()


def in_these_modes(function: Callable[..., T]) -> Callable[..., T]:
    """Return `function`, to be called on another thread as if on this one.

    That covers `no_grad`, `inference_mode`, `autocast`, the default device, the current GPU and
    its stream, and the limit of `set_num_threads`.
    """
    modes = _current_modes()
    stream = torch.cuda.current_stream() if _is_cuda_in_use() else None
    callers_thread = threading.get_ident()

    def call(*args: Any) -> T:
        # This hands the limit to OpenMP and MKL on this thread. A matrix product does not, and
        # would start a thread for each core.
        torch.get_num_threads()
        if stream is not None and threading.get_ident() != callers_thread:
            # This selects the stream's GPU too. Going back afterwards would take memory on GPU 0.
            torch.cuda.set_stream(stream)
        # A greenlet has the caller's modes already. Leaving a block would change them for others.
        if modes == _NEW_THREADS_MODES or modes == _current_modes():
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


def _current_modes() -> _Modes:
    devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return _Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        tuple((device, torch.get_autocast_dtype(device)) for device in devices),
        default_device(),
    )


def settings_for_worker() -> TurnSettings | None:
    """Return the global settings that a scheduler in this worker swaps with each turn."""
    if gevent.is_patched("threading"):  # greenlets share a thread, and so torch's modes
        return TurnSettings(_get_output_and_modes, _put_output_and_modes)
    if in_thread_worker():  # the training loop runs meanwhile, and its output must stay as it is
        return None
    return TurnSettings(get_output, put_output)


def _get_output_and_modes() -> SettingValues:
    autocasts = map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return *get_output(), torch.is_grad_enabled(), *autocasts


def _put_output_and_modes(values: SettingValues) -> None:
    put_output(values)
    has_grad, *autocasts = values[-1 - len(_AUTOCAST_DEVICES) :]
    torch.set_grad_enabled(has_grad)
    for device, is_enabled in zip(_AUTOCAST_DEVICES, autocasts, strict=True):
        torch.set_autocast_enabled(device, is_enabled)
