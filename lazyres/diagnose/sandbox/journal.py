"""What a child has to say, kept in a file so that it outlives a crash and can never block."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import os
import pickle
import signal
import traceback
from pathlib import Path
from typing import Any

from lazyres.core.errors import ResourceError
from lazyres.diagnose.sandbox import stacks

#: Makes a child write its stack. By default it is ignored, so any process may be sent it.
SHOW_STACK = signal.SIGURG


@dataclasses.dataclass(frozen=True)
class Failure:
    """An exception as text: the caller must not unpickle a class of the dataset's."""

    kind: str
    text: str
    frames: list[stacks.Frame]

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        try:
            text = str(error)
        except Exception:
            text = "(its __str__ failed)"
        # A factory's swallowed error comes wrapped, and the place of interest is in the cause.
        origin = (isinstance(error, ResourceError) and error.__cause__) or error
        frames = [
            stacks.Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(origin.__traceback__)
        ]
        return cls(type(error).__name__, text[:600], frames[-100:])

    def __str__(self) -> str:
        return "\n".join(f"  {line}" for line in f"{self.kind}: {self.text}".splitlines()[:8])


class Journal:
    """Named values, written by one process and read by the caller."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, name: str, value: Any) -> None:
        with open(self.path, "ab") as file:
            file.write(pickle.dumps((name, value)))

    def read(self) -> dict[str, Any]:
        """The latest value of each name."""
        values = {}
        # The writer may have been killed before its first entry, or in the middle of its last.
        ended = (FileNotFoundError, EOFError, pickle.UnpicklingError)
        with contextlib.suppress(*ended), open(self.path, "rb") as file:
            while True:
                name, value = pickle.load(file)
                values[name] = value
        return values

    def watch(self) -> None:
        """Record this process's stack at a crash or on `SHOW_STACK`, and keep its stderr."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        errors = os.open(self.path.with_suffix(".stderr"), flags)
        os.dup2(errors, 2)
        os.close(errors)
        stack = os.open(self.path.with_suffix(".stack"), flags)
        # faulthandler works inside C code too. It installs its handlers only when it is off.
        faulthandler.disable()
        faulthandler.unregister(SHOW_STACK)
        faulthandler.enable(stack)
        faulthandler.register(SHOW_STACK, stack)

    def stack(self) -> list[stacks.Frame]:
        return stacks.parse(self._tail(".stack"))

    def stderr(self) -> str:
        return self._tail(".stderr")

    def _tail(self, suffix: str) -> str:
        with contextlib.suppress(OSError), open(self.path.with_suffix(suffix), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**20))
            return file.read().decode(errors="replace")
        return ""
