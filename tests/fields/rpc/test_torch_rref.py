"""`torch_rref`. The scenarios themselves are in `group`, and run in a process of their own."""

import json
import os
import pickle

import pytest

import lazyres
from tests.fields.rpc import group
from tests.helpers import run_script

SCRIPT = """
    import sys
    from tests.fields.rpc.group import main

    if __name__ == "__main__":
        main(sys.argv[1])
"""


def failures(folder, run, env=None):
    report = json.loads(run_script(folder, SCRIPT, run, env=env).splitlines()[-1])
    exit_code = report.pop("peer's exit code")
    assert list(report) == [scenario.__name__ for scenario in group.RUNS[run]]
    return "\n".join(f"{name}:\n{text}" for name, text in report.items() if text), exit_code


def test_workers_reach_an_rref_through_the_relay(tmp_path):
    failed, peer_exit_code = failures(tmp_path, "healthy")
    assert not failed, failed
    assert peer_exit_code == 0


def test_a_dead_peer_or_owner_is_an_error_and_no_socket_is_left(tmp_path):
    too_long_for_a_socket = tmp_path / ("t" * 110)
    too_long_for_a_socket.mkdir()
    failed, _ = failures(tmp_path, "dying", env={"TMPDIR": str(too_long_for_a_socket)})
    assert not failed, failed

    orphan = pickle.loads((tmp_path / "dataset.pickle").read_bytes())
    assert not os.path.exists(os.path.dirname(vars(orphan)["ref"].path))
    with pytest.raises(ConnectionError, match=r"relay at .* is gone"):
        orphan[0]


def test_a_field_without_an_rref_says_what_to_assign():
    class Forgetful:
        store = lazyres.torch_rref()

    with pytest.raises(lazyres.ResourceError, match=r"Forgetful\.store has no RRef.*self\.store ="):
        Forgetful().store  # noqa: B018
