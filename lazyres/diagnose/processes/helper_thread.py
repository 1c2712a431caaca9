"""Run the dataset's code in the caller's own process, and stop waiting for it on time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from lazyres.diagnose.processes import stacks

T = TypeVar("T")


class TimeIsUp(BaseException):
    """It passes the handlers that catch the dataset's own errors."""

    def __init__(self, stack: list[stacks.Frame]) -> None:
        self.stack = stack


def call_by(deadline: float, function: Callable[[], T]) -> T:
    """A thread cannot be killed, so one that is late is left to itself."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    (thread := threading.Thread(target=work, name="lazyres.check", daemon=True)).start()
    while thread.is_alive():
        if time.monotonic() > deadline:
            raise TimeIsUp(stacks.of_thread(thread))
        thread.join(0.1)  # on Windows, Ctrl-C does not end this wait
    return result.result()
