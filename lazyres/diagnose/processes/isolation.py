"""Cut a child loose from what it still shares with the caller."""

import os
import sys
import warnings

from lazyres.diagnose.processes.events import EventLog
from lazyres.system import gevent
from lazyres.system.private.multiprocessing import start_afresh

#: Set in every process that a check starts.
INSIDE_CHECK = "LAZYRES_INSIDE_CHECK"

#: The caller's `sys.stdout` and the like. If freed, they would write its buffers a second time.
callers_stdio: list[object] = []


def is_under_gevent() -> bool:
    return gevent.is_patched("socket", "threading", "time")


def isolate(log: EventLog, deadline: float | None = None) -> None:
    os.environ[INSIDE_CHECK] = "1"
    _silence()
    log.watch(deadline)
    start_afresh(log.path.with_suffix(".tracked"))
    warnings.simplefilter("ignore")  # a test runner may have made them errors


def _silence() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    callers_stdio.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", errors="replace", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="replace", closefd=False)
