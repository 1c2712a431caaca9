"""Telling a thread that waits for a lock from one that is merely slow."""

from __future__ import annotations

import dis
import linecache
import re
import sys
import threading
import traceback

_ENTERS_A_BLOCK = ("SETUP_WITH", "BEFORE_WITH")  # Python 3.14 has neither, hence the pattern too
_TAKES_A_LOCK = re.compile(r"\.acquire\(|^\s*with [\w.]*lock\w*:", re.IGNORECASE)


def lock_wait_of(thread: int) -> str | None:
    """The thread's stack if it is taking a lock or a semaphore at this moment, else None."""
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    if frame is None:
        return None
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if instruction in _ENTERS_A_BLOCK or _TAKES_A_LOCK.search(line):
        return "".join(traceback.format_stack(frame, limit=6))
    return None
