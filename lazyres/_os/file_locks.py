"""The `flock` locks of this process."""

import contextlib
import os
import re
from pathlib import Path


def flocks() -> tuple[set[int], set[int]]:
    """The inodes that this process has locked, and those that it waits for. Only Linux tells."""
    table = ""
    with contextlib.suppress(OSError):
        table = Path("/proc/locks").read_text()
    # As in "7: -> FLOCK  ADVISORY  WRITE 4321 fe:00:1450156 0 EOF", where the arrow marks a waiter.
    rows = re.findall(rf"(-> )?FLOCK +\w+ +\w+ +{os.getpid()} \w+:\w+:(\d+)", table)
    held = {int(inode) for waits, inode in rows if not waits}
    return held, {int(inode) for waits, inode in rows if waits}
