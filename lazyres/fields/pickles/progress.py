"""A conversion's progress: counted in the process that converts, drawn by the one that asked."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import struct
import sys
import time
from typing import Any

_STATE = struct.Struct("=16sQQ")
_REDRAW_SECONDS = 0.1


class Progress:
    """One line on standard error, if that is a terminal."""

    def __init__(self, name: str) -> None:
        # Kept short, since a wrapped line cannot be redrawn.
        self._title = f"Converting {os.path.basename(name)[-40:]}"
        self._shared = mmap.mmap(-1, _STATE.size)
        self._stage, self._total = b"", 0
        self._pid, self._drawn_at, self._width = os.getpid(), 0.0, 0

    def start(self, stage: str, total: int) -> None:
        self._stage, self._total = stage.encode(), total
        self.reach(0)

    def reach(self, done: int) -> None:
        self._shared[:] = _STATE.pack(self._stage, done, self._total)
        self.draw()

    def draw(self) -> None:
        if os.getpid() == self._pid and time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            stage, done, total = _STATE.unpack(self._shared[:])
            self._show(f"{stage.strip(bytes(1)).decode()} {min(done / (total or 1), 1):.0%}")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._stage:
            self._show("stopped" if failure else "done", end="\n")

    def _show(self, state: str, end: str = "") -> None:
        line = f"{self._title}: {state}".ljust(self._width)
        self._width = len(line)
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be gone or closed
            if sys.stderr.isatty():
                sys.stderr.write(f"\r{line}{end}")
                sys.stderr.flush()


class Counted(io.RawIOBase):
    """A binary file whose reads move the progress along."""

    def __init__(self, file: Any, progress: Progress) -> None:
        self._file, self._progress = file, progress

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._progress.reach(self._file.tell())
        return count
