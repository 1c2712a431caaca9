"""What a child reports: typed events in a file, which outlives a crash and can never block.

Stacks, cut down to the frames that tell the user something.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import faulthandler
import itertools
import linecache
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from lazyres._objects.code import is_library_file
from lazyres._os.private.python import thread_frames
from lazyres._runtime.errors import ResourceError

_DIAGNOSE = os.path.dirname(__file__) + os.sep
_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_SHOWN = 6


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def parse(dump: str) -> list[Frame]:
    """From faulthandler's output, the thread that is in the user's code. Innermost frame last."""
    threads = [
        _below_ours(
            [Frame(_unescaped(f), int(n), name) for f, n, name in _LINE.findall(text)][::-1]
        )
        for text in reversed(dump.split("\n\n"))  # the main thread comes last
    ]
    return max(threads, key=lambda frames: (bool(users(frames)), bool(frames)))


def of_thread(thread: threading.Thread) -> list[Frame]:
    top = thread_frames().get(thread.ident or 0)
    steps = traceback.walk_stack(top) if top else ()
    return [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in steps][::-1]


def users(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_library_file(frame.file)]


def culprit(frames: list[Frame]) -> Frame | None:
    """The innermost line of the user's, or failing that, of anyone's."""
    frames = _below_ours(frames)
    return next(reversed(users(frames) or frames), None)


def show(frames: list[Frame]) -> str:
    """Like a traceback, with the user's frames and the innermost one."""
    frames = [frame for frame, _ in itertools.groupby(_below_ours(frames))]
    chosen = [f for f in frames[:-1] if not is_library_file(f.file)] + frames[-1:]
    lines = []
    for frame in (chosen if users(frames) else frames)[-_SHOWN:]:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        if source := linecache.getline(frame.file, frame.line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)


def _below_ours(frames: list[Frame]) -> list[Frame]:
    """Drop what led to the dataset's code: the caller, multiprocessing and this package."""
    ours = [i for i, frame in enumerate(frames) if frame.file.startswith(_DIAGNOSE)]
    return frames[ours[-1] + 1 :] if ours else frames


def _unescaped(file: str) -> str:
    """faulthandler escapes what is not ASCII, but leaves the backslashes of Windows as they are."""
    escape = r"\\x([89a-f][0-9a-f])|\\u([0-9a-f]{4})"
    return re.sub(escape, lambda match: chr(int(match[1] or match[2], 16)), file)


if sys.platform != "win32":
    #: Makes a child write its stack. By default it is ignored, so any process may be sent it.
    SHOW_STACK = signal.SIGURG
#: For a stuck process to be scheduled and write its stack.
STACK_SECONDS = 0.3

T = TypeVar("T")


class Step(NamedTuple):
    """What a process is about to do: in words that follow "while", and as a line of code."""

    text: str
    code: str = "list(torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=len))"


LAUNCHING = Step("being started")
STARTING = Step("starting")
UNPICKLING = Step("unpickling the dataset")
SAMPLING = Step("drawing indices from the loader's sampler")


class Touched(NamedTuple):
    """An inherited descriptor that was used in a way that processes cannot share."""

    number: int
    #: The file's path, or the address of the socket's peer.
    name: str
    is_socket: bool


class Mark(enum.Enum):
    #: The process did all of its work.
    FINISHED = enum.auto()
    #: No workers were started, because the main script's classes could not be sent to them.
    SKIPPED = enum.auto()
    #: The dataset has no `__len__`, so its keys may not be the indices that were tried.
    GUESSED_INDICES = enum.auto()
    #: No sampler has said what an index is, so whole numbers were tried.
    WHOLE_NUMBERS = enum.auto()
    #: A worker's samples read from a store or a mount.
    READ_OBJECTS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Failure:
    """An exception as text: the caller must not unpickle a class of the dataset's."""

    kind: str
    text: str
    frames: list[Frame]

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        try:
            text = str(error)
        except Exception:
            text = "(its __str__ failed)"
        # A field wraps some errors of its factory. The user's line is then in the cause.
        origin = (isinstance(error, ResourceError) and error.__cause__) or error
        frames = [
            Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(origin.__traceback__)
        ]
        return cls(type(error).__name__, text[:600], frames[-100:])

    def __str__(self) -> str:
        return "\n".join(f"  {line}" for line in f"{self.kind}: {self.text}".splitlines()[:8])


@dataclasses.dataclass(frozen=True)
class Outcome:
    """All that is known of one process, once it is gone."""

    events: list[object]
    #: The exit code, negative for a signal. None if it had to be killed.
    status: int | None
    stack: list[Frame]
    stderr: str

    def all(self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]

    def last(self, kind: type[T]) -> T | None:
        return next(reversed(self.all(kind)), None)

    @property
    def step(self) -> Step:
        return self.last(Step) or STARTING

    @property
    def failure(self) -> Failure | None:
        return next(iter(self.all(Failure)), None)

    @property
    def is_stuck(self) -> bool:
        return self.status is None and Mark.FINISHED not in self.events and not self.failure

    @property
    def has_died(self) -> bool:
        return self.status is not None and Mark.FINISHED not in self.events and not self.failure


class EventLog(NamedTuple):
    """The events of one process. Its exit code, stack and stderr are in files beside them."""

    path: Path

    def add(self, event: object) -> None:
        with open(self.path, "ab") as file:
            file.write(pickle.dumps(event))

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            # If the block runs out of descriptors, closing this leaves one to write that down.
            with open(os.devnull, "rb"):
                yield
        except BaseException as error:
            self.add(Failure.of(error))

    def record_exit(self, status: int | None) -> None:
        """For the parent. It adds no event, as the process may have left its last one cut off."""
        self.path.with_suffix(".exit").write_text("" if status is None else str(status))

    def read(self) -> Outcome:
        events, status = [], self._tail(".exit")
        # The writer may have been killed before its first event, or in the middle of its last.
        ended = (FileNotFoundError, EOFError, pickle.UnpicklingError)
        with contextlib.suppress(*ended), open(self.path, "rb") as file:
            while True:
                events.append(pickle.load(file))
        stack = parse(self._tail(".stack"))
        return Outcome(events, int(status) if status else None, stack, self._tail(".stderr"))

    def watch(self, deadline: float | None = None) -> None:
        """Record this process's stack at a crash, on `SHOW_STACK` or at `deadline`, and stderr."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        errors = os.open(self.path.with_suffix(".stderr"), flags)
        os.dup2(errors, 2)
        os.close(errors)
        stack = os.open(self.path.with_suffix(".stack"), flags)
        # faulthandler works inside C code too. It installs its handlers only when it is off.
        faulthandler.disable()
        faulthandler.enable(stack)
        if deadline is not None:
            faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 1e-3), file=stack)
        elif sys.platform != "win32":
            faulthandler.unregister(SHOW_STACK)
            faulthandler.register(SHOW_STACK, stack)

    def _tail(self, suffix: str) -> str:
        with contextlib.suppress(OSError), open(self.path.with_suffix(suffix), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**20))
            return file.read().decode(errors="replace").replace("\r\n", "\n")
        return ""
