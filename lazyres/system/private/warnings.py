"""The globals that `warnings.catch_warnings` replaces."""

import warnings
from typing import Any

_module: Any = warnings


def warning_state() -> tuple[Any, ...]:
    return _module.filters, _module.showwarning, _module._showwarnmsg_impl


def set_warning_state(*state: Any) -> None:
    _module.filters, _module.showwarning, _module._showwarnmsg_impl = state
    _module._filters_mutated()
