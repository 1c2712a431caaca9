"""A pytest plugin: an error that Python only prints fails the test during which it is printed.

Errors in finalizers, in threads and at exit do not change a process's exit status. So this looks at
the stderr of every child, be it a pipe or pytest's own, which DataLoader workers inherit.
"""

import os
import re
import subprocess
import sys
import threading

import pytest

STRAY = re.compile(
    r"Exception ignored|Error in atexit"  # in a finalizer, or at exit
    r"|Exception in thread|Unhandled exception in thread"
    r"|resource_tracker|leaked \w+ objects"
    r"|Fatal Python error|terminate called|FATAL: exception not rethrown|Aborted|double free"
)
# A forked worker has collected a stock iterator that an earlier test left behind as garbage.
TORCHS_OWN = re.compile(
    r"Exception ignored .* <function _MultiProcessingDataLoaderIter.__del__.*\n(?:[T ].*\n)+"
    r"AssertionError: can only test a child process"
)


def fail_if_stray(printed):
    text = printed.decode(errors="replace") if isinstance(printed, bytes) else printed or ""
    text = TORCHS_OWN.sub("", text)
    if found := STRAY.search(text):
        pytest.fail(f"Stray output, {found[0]!r}, in:\n{text}", pytrace=False)


def pytest_configure(config):
    for kind in ("UnraisableException", "UnhandledThreadException"):
        config.addinivalue_line("filterwarnings", f"error::pytest.Pytest{kind}Warning")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=print_errors_again)
    communicate = subprocess.Popen.communicate

    def checked(*args, **kwargs):  # `subprocess.run` and `check_output` come through here too
        stdout, stderr = communicate(*args, **kwargs)
        fail_if_stray(stderr)
        return stdout, stderr

    subprocess.Popen.communicate = checked


def print_errors_again():
    """pytest's hooks collect errors in a list, and nobody reads a forked child's copy of that."""
    sys.unraisablehook, threading.excepthook = sys.__unraisablehook__, threading.__excepthook__


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outside pytest's capture, which fills the sections
def pytest_runtest_teardown(item):
    result = yield
    for _, stream, text in item._report_sections:
        if stream == "stderr":
            fail_if_stray(text)
    return result
