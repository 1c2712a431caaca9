"""Stacks, cut down to the frames that tell the user something."""

import itertools
import linecache
import os
import re
import threading
import traceback
from typing import NamedTuple

from lazyres.loading.code import is_library_file
from lazyres.system.private.python import thread_frames

_DIAGNOSE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
