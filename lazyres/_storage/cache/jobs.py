"""A source's `.jobs` file: a log of the jobs that have used it, in the order in which they did.

A *job* is a program with its workers. A dataset may use a cached entry without a request only if
somebody revalidated that entry after the dataset was built. Clocks cannot tell, since they may be
set back and differ between machines. So the log's order stands in for a clock:

1. A dataset that opens the source appends a *mark* with a random *stamp*, unless its job has
   appended one for the same credentials since the dataset was built.
2. Whoever revalidates an entry writes a stamp into it: the newest one, for their credentials, that
   they had read before they sent the request.
3. So a dataset trusts the entries that bear the stamp of its own mark, or of a later one.
"""

import collections
import contextlib
import itertools
import json
import os
import re
import socket
import tempfile
import time
import zlib
from typing import NamedTuple, TypedDict

from xxhash import xxh3_64_hexdigest

from lazyres._os.files import append, open_descriptor
from lazyres._os.private.multiprocessing import PassedToChildren
from lazyres._os.processes import start_time
from lazyres._storage.cache_folder import atomic_write

#: The pattern of what `this_process` returns.
PROCESS_NAME = r"\w+-\d+-\d+"
# Another machine's processes cannot be seen. They count as running for this long after their last
# sign of life, which must outlast the pause between two epochs.
_UNSEEN_SECONDS = 3600
# A job on another machine may run for weeks after its mark, so the log keeps that mark this long.
_KEEP_MARK_SECONDS = 30 * 86400
# A job may add a mark for each dataset that it builds. The log keeps this many of its first marks,
# which are likely its training set's, and of its last.
_KEPT_MARKS = 4
# The log is rewritten once it holds this many bytes of marks that nobody needs.
_MAX_STALE_BYTES = 2048


def this_process() -> str:
    """MACHINE-PID-START. The start time tells it from a later process with the same id."""
    return f"{_this_machine()}-{os.getpid()}-{start_time(os.getpid())}"


def _this_machine() -> str:
    """A name for the set of processes that this one can see. A container has its own."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def is_running(process: str, last_seen: float) -> bool:
    """Whether a process still runs. On another machine, only its last sign of life can tell."""
    machine, pid, started = process.split("-")
    if machine != _this_machine():
        return time.time() - last_seen < _UNSEEN_SECONDS
    return start_time(int(pid)) == started


def job_process() -> str:
    """The process that started this job's workers. It lives between epochs too."""
    return _job()["process"]


def is_first_in_job(topic: str) -> bool:
    """Whether no process of this job has asked about `topic` yet. An empty file remembers it."""
    digest = xxh3_64_hexdigest((_job()["token"] + topic).encode(errors="surrogatepass"))
    path = os.path.join(tempfile.gettempdir(), f"lazyres-warned-{digest}")
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


class _Job(TypedDict):
    #: The job's main process.
    process: str
    #: A random text.
    token: str


_passed_job = PassedToChildren[_Job](__name__)


def _job() -> _Job:
    """This process's job. All its processes get the same."""
    job = _passed_job.get()
    if job is None:
        new_job = _Job(process=this_process(), token=os.urandom(8).hex())
        job = _passed_job.setdefault(new_job)
    return job


# Workers must inherit the job from a parent that may never open a field. That parent does import
# this module to declare one, so the job starts here.
_job()


class JobMark(NamedTuple):
    """One line of the log."""

    #: JOB/ACCOUNT/NANOSECONDS/SIZE: who added the mark, when by `time.perf_counter_ns`, and with
    #: what `cache`. An older release's marks have no size.
    token: str
    stamp: int
    #: The job's main process.
    process: str
    #: When it was added, by `time.time`.
    time: int

    @property
    def cache_size(self) -> int:
        """0 if the mark has none."""
        parts = self.token.split("/")
        if len(parts) == 4 and parts[3].isdecimal():
            return int(parts[3])
        return 0


class CacheUser(NamedTuple):
    """A dataset's field, as far as it decides which stamps that field may trust."""

    #: A digest of its credentials.
    account: str
    #: When the dataset was built, by `time.perf_counter_ns`, which a machine's processes share.
    built_at: int

    @property
    def token_prefix(self) -> str:
        return f"{_job()['token']}/{self.account}/"

    def owns(self, mark: JobMark) -> bool:
        """Whether this user's job and account added the mark, after the dataset was built."""
        prefix = self.token_prefix
        if not mark.token.startswith(prefix):
            return False
        added_at, _, _ = mark.token.removeprefix(prefix).partition("/")
        return added_at.isdecimal() and int(added_at) >= self.built_at


class JobLog(NamedTuple):
    """The content of a `.jobs` file."""

    #: The source's URL, free of secrets. Empty if the file has lost it.
    url: str
    marks: list[JobMark]
    #: The file's length.
    size: int
    #: When a job last used the source, by `time.time`.
    last_used: float

    @classmethod
    def read(cls, path: str) -> "JobLog":
        """A missing file has no marks, and a damaged line is skipped."""
        try:
            with open(path, "rb", buffering=0, opener=open_descriptor) as file:
                text = file.read()
                last_used = os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return cls("", [], 0, 0.0)

        url = ""
        marks = []
        for line in text.splitlines():
            with contextlib.suppress(ValueError):
                match json.loads(line):
                    case str(found_url):
                        url = found_url
                    case [str(token), int(stamp), str(process), int(added)]:
                        if re.fullmatch(PROCESS_NAME, process):
                            marks.append(JobMark(token, stamp, process, added))
        return cls(url, marks, len(text), last_used)

    def is_in_use(self) -> bool:
        processes = {mark.process for mark in self.marks}
        if job_process() in processes:
            return True
        return any(is_running(process, self.last_used) for process in processes)

    def size_in_this_job(self) -> int:
        """The largest `cache` with which this job has opened the source, or 0."""
        job = job_process()
        return max((mark.cache_size for mark in self.marks if mark.process == job), default=0)

    def counted_size(self) -> int:
        """The size that the source counts towards, or 0 if no mark tells one.

        A job keeps to its own size. To all others the source has the largest that it has ever had,
        or one look with a smaller `cache` would let still smaller ones evict it.
        """
        return self.size_in_this_job() or self.largest_size()

    def largest_size(self) -> int:
        return max((mark.cache_size for mark in self.marks), default=0)

    def trusted_stamps(self, user: CacheUser, from_any_machine: bool) -> list[int]:
        """The stamps of the user's own mark and its account's later ones. Empty without a mark."""
        since_own = itertools.dropwhile(lambda mark: not user.owns(mark), self.marks)
        marks = [mark for mark in since_own if f"/{user.account}/" in mark.token]
        if not from_any_machine:
            machine = _this_machine()
            marks = [mark for mark in marks if mark.process.startswith(machine)]
        return [mark.stamp for mark in marks]


def add_mark(path: str, url: str, user: CacheUser, cache_size: int) -> JobLog:
    """Append a mark for `user`, and return the log as it then is."""
    log = JobLog.read(path)
    stamp = int.from_bytes(os.urandom(8), "little")
    token = f"{user.token_prefix}{time.perf_counter_ns()}/{cache_size}"
    mark = JobMark(token, stamp, job_process(), int(time.time()))

    compacted = _json_lines(url, *_marks_to_keep(log.marks))
    if log.size > len(compacted) + _MAX_STALE_BYTES:
        # A mark that is appended meanwhile gets lost. Its job notices, and adds another.
        with atomic_write(path) as temporary:
            temporary.write_bytes(compacted)

    lines = _json_lines(mark) if log.url == url else _json_lines(url, mark)
    with open(path, "ab", buffering=0, opener=open_descriptor) as file:
        append(file.fileno(), lines)
    return JobLog.read(path)


def _marks_to_keep(marks: list[JobMark]) -> list[JobMark]:
    """The first and last marks of each running job, and those that tell the source's size.

    A dropped mark costs one more revalidation.
    """
    by_job = collections.defaultdict(list)
    for mark in marks:
        by_job[mark.process].append(mark)
    kept = set(_with_largest_size(marks))
    for own in by_job.values():
        for mark in own[:_KEPT_MARKS] + own[-_KEPT_MARKS:] + _with_largest_size(own):
            if is_running(mark.process, last_seen=mark.time + _KEEP_MARK_SECONDS):
                kept.add(mark)
    return [mark for mark in marks if mark in kept]


def _with_largest_size(marks: list[JobMark]) -> list[JobMark]:
    """One such mark, or none of an empty list."""
    return sorted(marks, key=lambda mark: mark.cache_size)[-1:]


def _json_lines(*values: object) -> bytes:
    # A full disk may have cut off the line before, so each line starts with its line break.
    lines = (json.dumps(value, separators=(",", ":")) for value in values)
    return "".join(f"\n{line}" for line in lines).encode()
