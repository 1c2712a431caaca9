"""torch's settings that belong to a thread, and that a new thread would start without."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from lazyres.core.worker import in_thread_worker
from lazyres.loading import gpu
from lazyres.scheduling.settings import Settings, Values, get_output, put_output
from lazyres.system import gevent
from lazyres.system.private.torch import default_device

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
    stream = torch.cuda.current_stream() if gpu.is_in_use() else None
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


def settings_for_worker() -> Settings | None:
    """What a scheduler swaps with each turn."""
    if gevent.is_patched("threading"):  # greenlets share a thread, and so torch's modes
        return Settings(_get_with_modes, _put_with_modes)
    # Thread workers run beside the training loop, whose output is not theirs to swap.
    return None if in_thread_worker() else Settings(get_output, put_output)


def _get_with_modes() -> Values:
    return *get_output(), torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _DEVICES)


def _put_with_modes(values: Values) -> None:
    put_output(values)
    has_grad, *autocasts = values[-1 - len(_DEVICES) :]
    torch.set_grad_enabled(has_grad)
    for device, is_on in zip(_DEVICES, autocasts, strict=True):
        torch.set_autocast_enabled(device, is_on)
