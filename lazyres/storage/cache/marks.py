"""A source's `.jobs` file: the jobs that have used it, in the order in which they first did.

The order stands in for a clock, which may be set back and differs between machines. Each job adds a
mark with a random *stamp*. Whoever then asks the source about an entry writes the newest stamp that
it had read beforehand into the entry. So an entry that bears a job's stamp, or that of a later
mark, was confirmed after that job had started.
"""

import contextlib
import json
import os
import re
import time
from typing import NamedTuple

from lazyres.storage.cache.job import is_running, job_process, machine
from lazyres.storage.cache_folder import atomic_write
from lazyres.system.files import append, open_descriptor

_PROCESS = re.compile(r"\w+-\d+-\d+")
_NEEDLESS_BYTES = 2048  # that the file may hold before it is rewritten
_OLDEST_SECONDS = 30 * 86400  # of a mark from another machine


class Mark(NamedTuple):
    token: str
    stamp: int
    process: str
    time: int


class Marks(NamedTuple):
    #: The source's URL, free of secrets. Empty if the file has lost it.
    name: str
    marks: list[Mark]
    size: int
    #: When a job last used the source.
    used: float

    @classmethod
    def read(cls, path: str) -> "Marks":
        """A missing file has no marks, and a damaged line is skipped."""
        try:
            with open(path, "rb", buffering=0, opener=open_descriptor) as file:
                text, used = file.read(), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            text, used = b"", 0.0
        name, marks = "", []
        for line in text.splitlines():
            with contextlib.suppress(ValueError):
                match json.loads(line):
                    case str(url):
                        name = url
                    case [str(token), int(stamp), str(process), int(at)]:
                        if _PROCESS.fullmatch(process):
                            marks.append(Mark(token, stamp, process, at))
        return cls(name, marks, len(text), used)

    def is_in_use(self) -> bool:
        processes = {mark.process for mark in self.marks}
        return job_process() in processes or any(is_running(p, self.used) for p in processes)

    def stamps_since(self, token: str, from_any_machine: bool) -> list[int]:
        """The stamps of the token's first mark and of all later ones. Empty if it has no mark."""
        tokens = [mark.token for mark in self.marks]
        later = self.marks[tokens.index(token) :] if token in tokens else []
        here = "" if from_any_machine else machine()
        return [mark.stamp for mark in later if mark.process.startswith(here)]


def add_mark(path: str, name: str, token: str) -> Marks:
    """Append this job's mark. Gives the file as it then is."""
    known = Marks.read(path)
    mark = Mark(token, int.from_bytes(os.urandom(8), "little"), job_process(), int(time.time()))
    kept = _lines(name, *_needed(known.marks))
    if known.size > len(kept) + _NEEDLESS_BYTES:
        # A mark that is appended meanwhile gets lost. Its job notices, and adds another.
        with atomic_write(path) as temporary:
            temporary.write_bytes(kept)
    with open(path, "ab", buffering=0, opener=open_descriptor) as file:
        append(file.fileno(), _lines(mark) if known.name == name else _lines(name, mark))
    return Marks.read(path)


def _needed(marks: list[Mark]) -> list[Mark]:
    """Those of running jobs. A job adds one after each `lazyres.close`, so only its last few."""
    tokens: dict[str, dict[str, Mark]] = {}
    for mark in marks:
        tokens.setdefault(mark.process, {}).setdefault(mark.token, mark)
    needed = {
        mark
        for own in tokens.values()
        for mark in list(own.values())[-4:]
        if is_running(mark.process, mark.time + _OLDEST_SECONDS)
    }
    return [mark for mark in marks if mark in needed]


def _lines(*values: object) -> bytes:
    # The line break comes first, to end what a full disk may have left of the line before.
    lines = (json.dumps(value, separators=(",", ":")) for value in values)
    return "".join(f"\n{line}" for line in lines).encode()
