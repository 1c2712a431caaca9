"""torch's grad mode belongs to a thread, and a new thread starts with gradients on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def in_this_grad_mode(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, to be called on another thread under the caller's `torch.no_grad()`, if any."""
    if torch.is_grad_enabled():
        return function

    def call(*args: Any) -> T:
        if not torch.is_grad_enabled():  # a greenlet shares the mode, and must not restore it
            return function(*args)
        with torch.no_grad():
            return function(*args)

    return call
