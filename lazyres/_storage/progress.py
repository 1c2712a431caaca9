"""The progress of a long listing, indexing or conversion, on a terminal."""

from __future__ import annotations

import multiprocessing
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

# Work that ends sooner than this shows no progress.
_QUIET_SECONDS = 0.5
# The progress line is cut at the terminal's edge, so a long URL would hide the count.
_MAX_NAME_LENGTH = 50


class Progress:
    """A count on standard error, if that is a terminal and the work takes a while. Thread-safe."""

    def __init__(self, verb: str, name: str, unit: str) -> None:
        if len(name) > _MAX_NAME_LENGTH:
            name = "..." + name[-(_MAX_NAME_LENGTH - 3) :]
        self._title = f"{verb} {name}"
        self._format = f"{{desc}}: {{n:,}} {unit}"
        self._count = 0
        self._shown_from = time.monotonic() + _QUIET_SECONDS
        self._bar: tqdm[NoReturn] | None = None
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        is_worker = multiprocessing.current_process().daemon  # workers would draw over each other
        with self._lock:
            self._count += count
            if self._bar is not None:
                self._bar.update(count)
            elif time.monotonic() >= self._shown_from and not is_worker and stderr_is_terminal():
                self._bar = progress_bar(
                    desc=self._title, initial=self._count, bar_format=self._format
                )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def stderr_is_terminal() -> bool:
    """Ask this before `progress_bar`, so that tqdm is imported only where it will draw."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # it may be None, a user's object, or closed
        return False


def progress_bar(**options: Any) -> tqdm[NoReturn]:
    """Start a tqdm bar that shows only on a terminal, and leaves nothing for a fork to inherit.

    A plain bar starts a monitor thread. It also makes a multiprocessing lock, which forked workers
    would share, and which fixes the process's start method.
    """
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]  # only the stubs make it generic
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar(disable=None, miniters=1, **options)
