"""A source's `.jobs` file: the jobs that have used it, in the order in which they did.

The order stands in for a clock, which may be set back and differs between machines. When a dataset
opens the source, it adds a mark with a random *stamp*, unless its job has added one for the same
account since the dataset was built. Whoever then asks the source about an entry writes the newest
of their account's stamps that they had read beforehand into the entry. So an entry that bears the
stamp of a dataset's mark, or of a later one, was confirmed after that dataset was built.

Which job this process belongs to, and whether another is still running.
"""

import contextlib
import itertools
import json
import os
import re
import socket
import time
import zlib
from typing import NamedTuple

from lazyres._os.files import append, open_descriptor
from lazyres._os.private.multiprocessing import passed_to_children
from lazyres._os.processes import start_time
from lazyres._storage.cache_folder import atomic_write

# Another machine's processes cannot be seen. They count as running for this long after their last
# sign of life, which must outlast the pause between two epochs.
_UNSEEN_SECONDS = 3600


def this_process() -> str:
    """MACHINE-PID-START. The start time tells it from a later process with the same id."""
    return f"{machine()}-{os.getpid()}-{start_time(os.getpid())}"


def machine() -> str:
    """Stands for the set of processes that this one can see. A container has its own."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def is_running(process: str, last_seen: float) -> bool:
    place, pid, started = process.split("-")
    if place != machine():
        return time.time() - last_seen < _UNSEEN_SECONDS
    return start_time(int(pid)) == started


def _job() -> dict[str, str]:
    job: dict[str, str] | None = passed_to_children().get(__name__)
    if job is None:
        job = {"process": this_process(), "token": os.urandom(8).hex()}
        job = passed_to_children().setdefault(__name__, job)
    return job


def job_process() -> str:
    """The process that started this job's workers. It lives between epochs too."""
    return _job()["process"]


def job_token() -> str:
    """The same in all processes of this job."""
    return _job()["token"]


# A parent may never open a field. But it imports this module to declare one, before it has workers.
_job()


_PROCESS = re.compile(r"\w+-\d+-\d+")
_NEEDLESS_BYTES = 2048  # that the file may hold before it is rewritten
_KEPT_MARKS = 4  # at either end of a job's
_OLDEST_SECONDS = 30 * 86400  # of a mark from another machine


class Mark(NamedTuple):
    token: str
    stamp: int
    process: str
    time: int


class Asker(NamedTuple):
    """A dataset's field, as far as it matters for which confirmations it may trust."""

    #: A digest of its credentials.
    account: str
    #: When the dataset was built, by `time.perf_counter_ns`, which a machine's processes share.
    since: int

    def new_token(self) -> str:
        return f"{job_token()}/{self.account}/{time.perf_counter_ns()}"

    def has_account_of(self, mark: Mark) -> bool:
        return f"/{self.account}/" in mark.token

    def may_start_at(self, mark: Mark) -> bool:
        """Whether its own job and account have added the mark, after the dataset was built."""
        added = mark.token.removeprefix(f"{job_token()}/{self.account}/")
        return added != mark.token and added.isdecimal() and int(added) >= self.since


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

    def stamps_for(self, asker: Asker, from_any_machine: bool) -> list[int]:
        """The stamps of the asker's first mark and its account's later ones. Empty without one."""
        later = itertools.dropwhile(lambda mark: not asker.may_start_at(mark), self.marks)
        here = "" if from_any_machine else machine()
        return [m.stamp for m in later if asker.has_account_of(m) and m.process.startswith(here)]


def add_mark(path: str, name: str, asker: Asker) -> Marks:
    """Append this job's mark. Gives the file as it then is."""
    known = Marks.read(path)
    stamp = int.from_bytes(os.urandom(8), "little")
    mark = Mark(asker.new_token(), stamp, job_process(), int(time.time()))
    kept = _lines(name, *_needed(known.marks))
    if known.size > len(kept) + _NEEDLESS_BYTES:
        # A mark that is appended meanwhile gets lost. Its job notices, and adds another.
        with atomic_write(path) as temporary:
            temporary.write_bytes(kept)
    with open(path, "ab", buffering=0, opener=open_descriptor) as file:
        append(file.fileno(), _lines(mark) if known.name == name else _lines(name, mark))
    return Marks.read(path)


def _needed(marks: list[Mark]) -> list[Mark]:
    """Those of running jobs, each of which may add one for every dataset that it builds.

    A job's first marks are likely its training set's. An entry whose mark is dropped must be
    confirmed once more.
    """
    jobs: dict[str, list[Mark]] = {}
    for mark in marks:
        jobs.setdefault(mark.process, []).append(mark)
    needed = {
        mark
        for own in jobs.values()
        for mark in own[:_KEPT_MARKS] + own[-_KEPT_MARKS:]
        if is_running(mark.process, mark.time + _OLDEST_SECONDS)
    }
    return [mark for mark in marks if mark in needed]


def _lines(*values: object) -> bytes:
    # The line break comes first, to end what a full disk may have left of the line before.
    lines = (json.dumps(value, separators=(",", ":")) for value in values)
    return "".join(f"\n{line}" for line in lines).encode()
