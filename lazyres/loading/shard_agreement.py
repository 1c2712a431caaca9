"""Noticing that a loader's workers give `shard` different items, whose shares would overlap.

The stock loader has no channel between its workers, so they append to one small temporary file.
"""

import contextlib
import dis
import hashlib
import hmac
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

from lazyres.core.worker import worker_info
from lazyres.system.private.multiprocessing import call_at_exit

_DIFFERENT = (
    "The workers give shard() different items, or a stream in different orders, so samples would "
    "be lost and repeated. Pass a list of the same keys in every worker, which each may shuffle: "
    "shard(keys), and not a generator over them. Read, draw and augment after shard()."
)

_compared_in_pid = 0


class Agreement:
    """What the workers of one loader have seen at each position."""

    def __init__(self, path: Path) -> None:
        self._path = path
        call_at_exit(self._remove)

    def require(self, position: int, seen: object) -> None:
        """Raise if another worker has seen something else here. Of two, the later one does."""
        start = f"{position:08} "
        line = start + hashlib.sha256(ascii(seen).encode()).hexdigest()
        try:
            with self._path.open("a") as file:
                print(line, file=file)
            lines = self._path.read_text().splitlines()
        except OSError:  # the disk is full, or a worker that has ended has removed the file
            return
        for other in lines:
            # A shorter line is still being written.
            if other.startswith(start) and len(other) == len(line) and other != line:
                raise ValueError(_DIFFERENT)

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def first_agreement() -> Agreement | None:
    """Only for a worker's first `shard`. After an epoch that is cut short, calls do not pair up."""
    global _compared_in_pid
    worker = worker_info()
    parent = multiprocessing.parent_process()
    if worker is None or worker.num_workers == 1 or parent is None:
        return None
    if _compared_in_pid == os.getpid():
        return None
    _compared_in_pid = os.getpid()
    # Workers may rightly start with different streams, as when each picks its next source or file.
    if _is_called_in_loop():
        return None
    # A loader's workers have consecutive seeds, and consecutive numbers in their default names.
    process = multiprocessing.current_process()
    number = process.name.replace(":", "-").rpartition("-")[2]
    if not number.isdigit():
        return None
    loader = f"{parent.pid} {int(number) - worker.id} {worker.seed - worker.id}"
    # Only this program's processes have the key, so no other can know the file's name.
    name = hmac.new(process.authkey, loader.encode(), "sha256").hexdigest()[:32]
    try:
        return Agreement(Path(tempfile.gettempdir(), f"lazyres-shard-{name}"))
    except OSError:  # no folder can be written to
        return None


def _is_called_in_loop() -> bool:
    """Whether a function of the worker's dataset has got here from within a loop's body."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "multiprocessing":  # beyond it, a forked worker has the training loop
            break
        if package in ("lazyres", "torch"):
            continue
        for step in dis.get_instructions(frame.f_code):
            is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
            if is_jump and step.argval < frame.f_lasti < step.offset:
                return True
    return False
