"""Small tools that many tests use."""

import os
import pickle
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

ROOT = Path(__file__).parents[2]
WINDOWS, LINUX = sys.platform == "win32", sys.platform == "linux"
WINE = WINDOWS and "WINEPREFIX" in os.environ
#: The quickest start method, and the quickest that pickles what a worker gets.
QUICKEST, PICKLING = ("spawn", "spawn") if WINDOWS else ("fork", "forkserver")
#: Options of `loader` for thread workers.
THREADS = {"worker_type": "thread", "multiprocessing_context": None}
needs_fork = pytest.mark.skipif(WINDOWS, reason="needs fork")


def posix_only(what):
    """For a test of something that Windows does not have at all, such as a signal or mode bits."""
    return pytest.mark.skipif(WINDOWS, reason=f"needs {what}")


def not_under_wine(why):
    return pytest.mark.skipif(WINE, reason=f"under Wine, {why}")


def linux_only(what):
    return pytest.mark.skipif(not LINUX, reason=f"needs {what}")


def available(method):
    """On Windows spawn stands in for forkserver, and a test that asks for fork is skipped."""
    if WINDOWS and method == "fork":
        pytest.skip("needs fork")
    return PICKLING if method == "forkserver" else method


def as_list(batch):
    return batch


def loader(dataset, method=QUICKEST, workers=2, batch_size=4, kind=DataLoader, **options):
    """A real loader whose batches are plain lists of samples."""
    if workers:
        options = {"multiprocessing_context": available(method), "timeout": 90, **options}
    options.setdefault("collate_fn", as_list)
    return kind(dataset, batch_size=batch_size, num_workers=workers, **options)


def epoch(batches):
    iterator = iter(batches)
    try:
        return [sample for batch in iterator for sample in batch]
    except Exception:
        stop(iterator)
        raise


def stop(iterator):
    """End a failed epoch's workers. Left to the garbage collector, torch waits 5 s for each."""
    if not getattr(iterator, "_persistent_workers", True):
        getattr(iterator, "_shutdown_workers", int)()


def shown(error):
    """An error as the user sees it: with its traceback, notes and cause."""
    notes = getattr(error, "__notes__", [])  # Python 3.10 does not print them
    return "".join([*traceback.format_exception(error), *notes])


def in_forked_child(function, fork=None):
    """The result of `function()` in a plain forked child."""
    available("fork")
    read, write = os.pipe()
    if (pid := (fork or os.fork)()) == 0:
        try:
            os.write(write, pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(write)
    with open(read, "rb") as pipe:
        data = pipe.read()
    os.waitpid(pid, 0)
    return pickle.loads(data)


def run_script(folder, source, *args, timeout=100, env=None):
    """Run Python source as a file in `folder`. Returns what it printed; it must exit with 0."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script, *map(str, args)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
