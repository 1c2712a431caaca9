"""Run a function in a spawned child that ends on time and leaves nothing behind.

The child runs multiprocessing's own code, but `Process.start` is not used. It would run a script
without a guard again, refuse a daemonic caller, fix the start method, leave a resource tracker
running, and block on its pipe for as long as the child is stuck in an import.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, NoReturn

from lazyres.diagnose.processes import isolation
from lazyres.diagnose.processes.events import STACK_SECONDS, STARTING, UNPICKLING, EventLog, Mark
from lazyres.system.private import multiprocessing as private
from lazyres.system.process_group import ProcessGroup, end_with_parent

_PROGRAM = (
    "import sys; sys.path[:] = {path!a}; from {module} import main; main({log!a}, {deadline})"
)


class Spawned:
    """A child whose log is a new file in `folder`. Call `prepare`, and then `start`."""

    def __init__(self, folder: Path, deadline: float) -> None:
        self.log, self._deadline = EventLog(folder / uuid.uuid4().hex), deadline
        # It has no name, as a dataset may hold secrets.
        self._input = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._group: ProcessGroup | None = None

    def prepare(
        self,
        job: Callable[[EventLog], object],
        dump: Callable[[object, IO[bytes]], object],
        imports_main: bool,
    ) -> None:
        """Pickle `job(log)` with `dump`, which runs the dataset's code."""
        process = multiprocessing.get_context("spawn").Process(
            target=_work, args=(_Arrival(self.log), job), daemon=True
        )
        with private.as_if_spawning() as self._passed:
            dump(private.spawn_preparation(imports_main), self._input)
            dump(process, self._input)
        self._input.seek(0)

    def start(self) -> None:
        self.log.add(STARTING)
        path, log = [entry for entry in sys.path if type(entry) is str], str(self.log.path)
        program = _PROGRAM.format(path=path, module=__name__, log=log, deadline=self._deadline)
        with open(self.log.path.with_suffix(".stderr"), "ab") as errors:
            self._group = ProcessGroup(
                [*private.spawned_interpreter(), "-c", program],
                self._passed,
                stdin=self._input,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )

    def wait(self, until: float) -> None:
        if until >= self._deadline:
            until += STACK_SECONDS
        while self._group and self._group.leader.poll() is None and time.monotonic() < until:
            time.sleep(0.01)

    def stop(self) -> None:
        with self._input:
            if self._group:
                status = self._group.leader.poll()
                self._group.close()
                self.log.record_exit(status)
                private.unlink_semaphores(self.log.path.with_suffix(".tracked"))


class _Arrival:
    """Unpickles as the log. That is after the import of the script, and before the dataset."""

    def __init__(self, log: EventLog) -> None:
        self.log = log

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self.log,)


def _arrive(log: EventLog) -> EventLog:
    log.add(UNPICKLING)
    return log


def main(path: str, deadline: float) -> NoReturn:
    end_with_parent()
    pickles, log = os.dup(0), EventLog(Path(path))
    with log.catching():
        isolation.isolate(log, deadline)
        private.run_as_spawned(pickles)
    os._exit(1)


def _work(log: EventLog, job: Callable[[EventLog], object]) -> NoReturn:
    with log.catching():
        job(log)
        log.add(Mark.FINISHED)
    os._exit(0)  # the `__del__` of a copy might remove a folder that the original still uses
