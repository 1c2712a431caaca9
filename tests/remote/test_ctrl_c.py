"""Ctrl-C ends a process whose call or conversion would otherwise outlast the test."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import WINDOWS, eventually, linux_only
from tests.support.dicts import OnLoad, log_pid, logged, saved
from tests.support.remote import environment

SCRIPT = """
import sys, lazyres
field, where, how = sys.argv[1:]

class Stuck:
    ref, labels = lazyres.rpc_ref(where, timeout=None), lazyres.pickle_dict(where)

    def __getitem__(self, index):
        return len(getattr(self, field))

Stuck()[0] if how == "plain" else lazyres.Concurrent(Stuck()).__getitems__([0, 1, 2])
"""

# Windows has no signal for one process, and runs the handler of Ctrl-C on a thread of its own.
AS_ON_WINDOWS = """
import os, signal, threading, time

def press():
    while not os.path.exists(os.environ["PRESSED"]):
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)

threading.Thread(target=press, daemon=True).start()
"""

both_ways = pytest.mark.parametrize("how", ["plain", "concurrent"])


def interrupt(arguments, is_stuck, script=SCRIPT, **env):
    if WINDOWS:
        script = AS_ON_WINDOWS + script
    command = [sys.executable, "-c", script, *arguments]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, env=environment(PRESSED=f"{folder}/key", **env), **options
        ) as process,
    ):
        try:
            eventually(is_stuck, 60)
            if WINDOWS:
                Path(folder, "key").touch()
            else:
                os.killpg(process.pid, signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's, for zombies
                if WINDOWS:
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)


@both_ways
def test_during_a_call(how, address, store, monkeypatch):
    monkeypatch.setattr(type(store), "__len__", lambda self: self.held(0))
    interrupt(["ref", address, how], lambda: store.calls)


@both_ways
def test_while_reconnecting(how):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        interrupt(["ref", address, how], lambda: listener.accept()[0].close() or True)


@both_ways
def test_during_a_conversion(how, tmp_path):
    path = saved(tmp_path, {"a": OnLoad(log_pid, tmp_path / "log", 600)})
    interrupt(
        ["labels", path, how], lambda: logged(tmp_path / "log"), LAZYRES_CACHE_DIR=str(tmp_path)
    )


RELAYED = """
import os, signal, sys
from torch.distributed import rpc
from tests.support.dicts import log_pid
from tests.remote import group

os.chdir(sys.argv[1])
group.Peer.stall = lambda self: log_pid("log", 600)

def be_peer():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as on another machine
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    group.be_peer()

if not os.fork():
    be_peer()
group.join(0)
group.Relayed(rpc.remote("home", group.Peer)).ref.stall()
"""


@pytest.mark.programs
@linux_only("a fork after torch is loaded, and torch RPC")
def test_during_a_relayed_call(tmp_path):
    interrupt([tmp_path], lambda: logged(tmp_path / "log"), RELAYED)
