"""torch's settings that belong to a thread, and that a new thread would start without."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lazyres.core.worker import in_thread_worker
from lazyres.scheduling.settings import Settings, Values, get_output, put_output
from lazyres.system import gevent

T = TypeVar("T")

_DEVICES = ("cpu", "cuda")
_DEFAULT: Any = (False, True, {})


def in_these_modes(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, to be called on another thread as if on this one.

    That covers `no_grad`, `inference_mode`, `autocast` and the limit of `set_num_threads`.
    """
    modes = is_inference, has_grad, autocasts = _modes()

    def call(*args: Any) -> T:
        # This hands the limit to OpenMP and MKL on this thread. A matrix product does not, and
        # would start a thread for each core.
        torch.get_num_threads()
        if modes == _DEFAULT or modes == _modes():  # a greenlet shares them, and must not restore
            return function(*args)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for device, dtype in autocasts.items():
                stack.enter_context(torch.autocast(device, dtype))
            return function(*args)

    return call


def _modes() -> tuple[bool, bool, dict[str, torch.dtype]]:
    autocasts = {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), autocasts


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
