"""`torch_rref`. The scenarios themselves are in `group`, and run in a process of their own."""

import json
import os
import pickle
import types

import pytest

import lazyres
from lazyres._remote import rref_relay
from tests.support import linux_only, posix_only, run_script

SCRIPT = """
    import sys
    from tests.remote.group import main

    if __name__ == "__main__":
        main(sys.argv[1])
"""


def failures(folder, run, env=None):
    from tests.remote import group

    report = json.loads(run_script(folder, SCRIPT, run, env=env).splitlines()[-1])
    exit_code = report.pop("peer's exit code")
    assert list(report) == [scenario.__name__ for scenario in group.RUNS[run]]
    return "\n".join(f"{name}:\n{text}" for name, text in report.items() if text), exit_code


@pytest.mark.programs
@linux_only("torch RPC")
def test_workers_reach_an_rref_through_the_relay(tmp_path):
    failed, peer_exit_code = failures(tmp_path, "healthy")
    assert not failed, failed
    assert peer_exit_code == 0


@pytest.mark.programs
@linux_only("torch RPC")
def test_a_dead_peer_or_owner_is_an_error_and_no_socket_is_left(tmp_path):
    too_long_for_a_socket = tmp_path / ("t" * 110)
    too_long_for_a_socket.mkdir()
    failed, _ = failures(tmp_path, "dying", env={"TMPDIR": str(too_long_for_a_socket)})
    assert not failed, failed

    orphan = pickle.loads((tmp_path / "dataset.pickle").read_bytes())
    assert not os.path.exists(os.path.dirname(vars(orphan)["ref"].path))
    with pytest.raises(ConnectionError, match=r"relay at .* is gone"):
        orphan[0]


@posix_only("torch RPC")
def test_a_field_without_an_rref_says_what_to_assign():
    class Forgetful:
        store = lazyres.torch_rref()

    with pytest.raises(lazyres.ResourceError, match=r"Forgetful\.store has no RRef.*self\.store ="):
        Forgetful().store  # noqa: B018


def test_on_windows_it_says_why_not_and_still_takes_a_fake(monkeypatch):
    class Holder:
        store = lazyres.torch_rref()

    class RRef:
        rpc_sync = None

    holder = Holder()
    monkeypatch.setattr(rref_relay, "sys", types.SimpleNamespace(platform="win32"))
    for use in (lambda: holder.store, lambda: setattr(holder, "store", RRef())):
        with pytest.raises(lazyres.ResourceError, match=r"cannot work on Windows.*rpc_ref"):
            use()
    holder.store = ["fake"]
    assert holder.store == ["fake"]


def test_a_proxy_that_the_first_release_pickled_still_loads():
    stored = (
        b"clazyres.fields.rpc.proxy\nProxy\n(clazyres.fields.rpc.relay\nRelayedObject\n"
        b"(clazyres.fields.rpc.relay\nTicket\n(V/gone\nC\x03keyI7\nVhome\ntRtRF60.0\ntR."
    )
    assert repr(pickle.loads(stored)) == "<remote object at home>"
