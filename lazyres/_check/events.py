"""What a child process reports: its events, its exit code and its stack.

Events go to a file, which outlives a crash and, unlike a pipe, can never block.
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
import threading
import time
import traceback
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple, TypeVar

from lazyres._objects.code import is_library_file
from lazyres._os.children import write_stack_when_asked
from lazyres._os.private.python import thread_frames
from lazyres._runtime.errors import ResourceError

T = TypeVar("T")

_THIS_PACKAGE = os.path.dirname(__file__) + os.sep
_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# faulthandler escapes what is not ASCII, but leaves the backslashes of Windows as they are.
_FAULTHANDLER_ESCAPE = re.compile(r"\\x([89a-f][0-9a-f])|\\u([0-9a-f]{4})")
_SHOWN_FRAMES = 6
_TAIL_BYTES = 2**20  # of a child's stderr, which has no limit


class Step(NamedTuple):
    """What a process is about to do: in words that follow "while", and as a line of code."""

    text: str
    #: The report offers it to the user, to repeat a failure in this step. It is never run.
    code: str = "list(torch.utils.data.DataLoader(dataset, batch_size=8, collate_fn=len))"


LAUNCHING = Step("being started")
STARTING = Step("starting")
UNPICKLING = Step("unpickling the dataset")
SAMPLING = Step("drawing indices from the loader's sampler")


class Flag(enum.Enum):
    """An event that carries no data."""

    #: The process did all of its work.
    FINISHED = enum.auto()
    #: No workers were started, because the main script's classes could not be sent to them.
    SKIPPED = enum.auto()
    #: The dataset has no `__len__`, so its keys may not be the indices that were tried.
    GUESSED_INDICES = enum.auto()
    #: No sampler has said what an index is, so whole numbers were tried.
    WHOLE_NUMBERS = enum.auto()


class Frame(NamedTuple):
    """A line of a stack. In a list of frames, the innermost comes last."""

    file: str
    line: int
    function: str


@dataclasses.dataclass(frozen=True)
class CaughtError:
    """An exception as text, since the caller must not unpickle a class of the dataset's."""

    kind: str
    text: str
    frames: list[Frame]

    @classmethod
    def of(cls, error: BaseException) -> CaughtError:
        try:
            text = str(error)
        except Exception:
            text = "(its __str__ failed)"
        origin = error
        # A field wraps some errors of its factory. The user's line is then in the cause.
        if isinstance(error, ResourceError) and error.__cause__:
            origin = error.__cause__
        frames = _as_frames(traceback.walk_tb(origin.__traceback__))
        return cls(type(error).__name__, text[:600], frames[-100:])

    def __str__(self) -> str:
        lines = f"{self.kind}: {self.text}".splitlines()
        return "\n".join(f"  {line}" for line in lines[:8])


@dataclasses.dataclass(frozen=True)
class Outcome:
    """All that is known of one process, once it is gone."""

    events: list[object]
    #: The exit code, negative for a signal. None if the process had to be killed.
    status: int | None
    #: Where the process crashed or was stuck.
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
    def failure(self) -> CaughtError | None:
        return next(iter(self.all(CaughtError)), None)

    @property
    def is_stuck(self) -> bool:
        return self.status is None and Flag.FINISHED not in self.events and not self.failure

    @property
    def has_died(self) -> bool:
        return self.status is not None and Flag.FINISHED not in self.events and not self.failure


class EventLog(NamedTuple):
    """The file of one process's events. Its exit code, stack and stderr are in files beside it."""

    path: Path

    @classmethod
    def new_in(cls, folder: Path) -> EventLog:
        return cls(folder / uuid.uuid4().hex)

    @property
    def stderr_path(self) -> Path:
        return self.path.with_suffix(".stderr")

    @property
    def tracker_path(self) -> Path:
        """The file that gets the resource tracker's messages, which name leftover semaphores."""
        return self.path.with_suffix(".tracked")

    def of_worker(self, worker_id: int) -> EventLog:
        """The log of a DataLoader worker that this log's process starts."""
        return EventLog(self.path.with_name(f"{self.path.name}-{worker_id}"))

    def add(self, event: object) -> None:
        with open(self.path, "ab") as file:
            file.write(pickle.dumps(event))

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Log whatever the block raises, and go on."""
        try:
            # If the block runs out of descriptors, closing this leaves one to write that down.
            with open(os.devnull, "rb"):
                yield
        except BaseException as error:
            self.add(CaughtError.of(error))

    def record_stderr_and_stack(self, deadline: float | None = None) -> None:
        """Record this process's stderr, and its stack at a crash.

        The stack is also recorded at the deadline or, without one, when a supervisor asks.
        """
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        errors = os.open(self.stderr_path, flags)
        os.dup2(errors, 2)
        os.close(errors)
        stack = os.open(self.path.with_suffix(".stack"), flags)
        # faulthandler works inside C code too. It installs its handlers only when it is off.
        faulthandler.disable()
        faulthandler.enable(stack)
        if deadline is None:
            write_stack_when_asked(stack)
        else:
            faulthandler.dump_traceback_later(max(deadline - time.monotonic(), 1e-3), file=stack)

    def record_exit(self, status: int | None) -> None:
        """The parent calls this. It adds no event, since the process's last one may be cut off."""
        self.path.with_suffix(".exit").write_text("" if status is None else str(status))

    def read(self) -> Outcome:
        events = []
        # The writer may have been killed before its first event, or in the middle of its last.
        ended = (FileNotFoundError, EOFError, pickle.UnpicklingError)
        with contextlib.suppress(*ended), open(self.path, "rb") as file:
            while True:
                events.append(pickle.load(file))
        status = _read_tail(self.path.with_suffix(".exit"))
        stack = _parse_faulthandler(_read_tail(self.path.with_suffix(".stack")))
        return Outcome(events, int(status) if status else None, stack, _read_tail(self.stderr_path))


def stack_of(thread: threading.Thread) -> list[Frame]:
    innermost = thread_frames().get(thread.ident or 0)
    if innermost is None:
        return []
    return _as_frames(traceback.walk_stack(innermost))[::-1]


def user_frames(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_library_file(frame.file)]


def culprit(frames: list[Frame]) -> Frame | None:
    """The innermost line of the user's or, if there is none, of a library's."""
    frames = _below_this_package(frames)
    return next(reversed(user_frames(frames) or frames), None)


def format_stack(frames: list[Frame]) -> str:
    """A short traceback: the user's frames and the innermost one, with a recursion shown once."""
    frames = [frame for frame, _ in itertools.groupby(_below_this_package(frames))]
    if user_frames(frames):
        frames = user_frames(frames[:-1]) + frames[-1:]
    lines = []
    for frame in frames[-_SHOWN_FRAMES:]:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        source = linecache.getline(frame.file, frame.line).strip()
        if source:
            lines.append(f"    {source}")
    return "\n".join(lines)


def _as_frames(steps: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps]


def _below_this_package(frames: list[Frame]) -> list[Frame]:
    """Drop what led to the dataset's code: the caller, multiprocessing and this package."""
    ours = [number for number, frame in enumerate(frames) if frame.file.startswith(_THIS_PACKAGE)]
    return frames[ours[-1] + 1 :] if ours else frames


def _parse_faulthandler(dump: str) -> list[Frame]:
    """The stack of a thread that is in the user's code, and preferably of the main thread."""
    stacks = []
    for thread in reversed(dump.split("\n\n")):  # the main thread is written last
        lines = reversed(_FAULTHANDLER_FRAME.findall(thread))
        frames = [Frame(_unescape(file), int(line), function) for file, line, function in lines]
        stacks.append(_below_this_package(frames))
    return max(stacks, key=lambda frames: (bool(user_frames(frames)), bool(frames)))


def _unescape(file: str) -> str:
    return _FAULTHANDLER_ESCAPE.sub(lambda match: chr(int(match[1] or match[2], 16)), file)


def _read_tail(path: Path) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL_BYTES))
        return file.read().decode(errors="replace").replace("\r\n", "\n")
    return ""
