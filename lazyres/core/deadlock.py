"""Telling a thread that waits for another from one that is merely slow."""

from __future__ import annotations

import dis
import linecache
import math
import re
import sys
import threading
import traceback

# Seconds without progress after which a wait is taken for a deadlock. A thread's lock is seldom
# held for long. A file lock, an event or a future may well be waiting for another process.
LOCK_SECONDS = 10.0
OTHER_SECONDS = 60.0

_ENTERS_A_BLOCK = ("SETUP_WITH", "BEFORE_WITH")  # Python 3.14 has neither, hence the pattern too
_TAKES_A_LOCK = re.compile(r"\.acquire\(|^\s*with [\w.]*lock\w*:", re.IGNORECASE)
_WAITS = re.compile(r"\b(flock|lockf)\(")


def patience(thread: int) -> float:
    """How long this thread may stay where it is. No limit unless it waits for something shared."""
    top = frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    if frame is None:
        return math.inf
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    if instruction in _ENTERS_A_BLOCK or _TAKES_A_LOCK.search(line):
        return LOCK_SECONDS
    polls = any(caller.f_code.co_name == "acquire" for caller, _ in traceback.walk_stack(frame))
    return OTHER_SECONDS if frame is not top or polls or _WAITS.search(line) else math.inf


def describe(thread: int) -> str:
    stack = traceback.format_stack(sys._current_frames().get(thread), limit=8)
    return (
        "Concurrent samples are deadlocked: one waits for something that another holds while it "
        "queues for its turn. Take and release a lock inside one wait, as in "
        "`with lazyres.waiting(), lock:`. Replace a cached_property with a lazy field. If this "
        f"call is only slow, put it inside `waiting()`. The stuck sample:\n{''.join(stack)}"
    )
