"""Makes a fork wait for other threads that are setting up TLS.

OpenSSL takes process-wide locks there, and Python releases the GIL. A child that is forked at that
moment would wait for those locks for ever. The threads do not wait for each other: behind one lock,
the handshakes of a job's many workers would time out.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_entrance = threading.RLock()  # held during a fork
_threads_inside: set[int] = set()


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """For a block that only computes. It must not wait for the network."""
    thread = threading.get_ident()
    try:
        with _entrance:
            _threads_inside.add(thread)
        yield
    finally:
        _threads_inside.discard(thread)


def _before_fork() -> None:
    _entrance.acquire()
    # A signal handler may fork while its own thread is inside.
    while _threads_inside - {threading.get_ident()}:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_entrance.release, after_in_child=_entrance.release
    )
