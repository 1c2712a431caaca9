"""Under gevent, and across a real network interface."""

import contextlib
import shutil
import subprocess
import sys

import pytest

from tests.support import WINDOWS, run_script
from tests.support.remote import environment, server_process


@pytest.mark.programs
def test_both_sides_work_under_gevent(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import os
        import lazyres
        from lazyres import rpc_ref, serve  # before the patch, as with gunicorn's --preload
        from gevent import monkey
        monkey.patch_all()
        import gevent
        from tests.support.remote import KEY, Rows, Store, is_rows

        store = Store()
        with serve(store, authkey=KEY, max_calls=8) as server:
            dataset = Rows(server.address, "meet", 8)
            print(is_rows([job.get() for job in [gevent.spawn(dataset.__getitem__, i)
                                                 for i in range(8)]], 8))
            print(dataset.ref.echo(bytes(9_000_000)) == ((bytes(9_000_000),), {}))
            with gevent.Timeout(0.1, False):
                dataset.ref.held("late")
            try:
                dataset.ref.rpc_sync(timeout=0.1).held("later")
            except TimeoutError:
                store.gate.set()
            print(dataset.ref.held("next") == "next")

            # The server's greenlets live on in a forked child, and must not answer there.
            store.pid = os.getpid
            if hasattr(os, "fork"):
                if not (child := os.fork()):
                    os._exit({dataset.ref.pid() for _ in range(5)} != {os.getppid()})
                print(os.waitpid(child, 0)[1] == 0 and dataset.ref.pid() == os.getpid())
        with serve(store, server.address, authkey=KEY):
            print(len(dataset.ref) == 40)
        """,
    )
    assert printed.split() == ["True"] * (4 if WINDOWS else 5)


def inside(pid):
    return ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]


@pytest.fixture
def two_hosts():
    """Command prefixes for two new network namespaces, joined only to each other."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs unshare, nsenter and ip")
    with contextlib.ExitStack() as stack:

        def hold(*command):
            # The namespace lasts until its `cat` sees the end of its input.
            pipe = subprocess.PIPE
            holder = stack.enter_context(
                subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe)
            )
            if not holder.stdout.readline():
                pytest.skip("network namespaces cannot be made here")
            return holder.pid

        home = hold("unshare", "--user", "--map-root-user", "--net")
        away = hold(*inside(home), "unshare", "--net")
        link = f"ip link add wire type veth peer name wire netns {away}"
        if subprocess.run([*inside(home), *link.split()]).returncode:
            pytest.skip("a veth pair cannot be made here")
        for pid, address in ((home, "192.0.2.1"), (away, "192.0.2.2")):
            setup = f"ip address add {address}/30 dev wire && ip link set wire up"
            subprocess.run([*inside(pid), "sh", "-c", setup], check=True)
        yield inside(home), inside(away)


@pytest.mark.programs
def test_rows_cross_between_two_network_namespaces(two_hosts):
    home, away = two_hosts
    script = """if True:
        import sys, lazyres
        from tests.support.remote import Rows, is_rows
        from tests.support import epoch, loader
        print(is_rows(epoch(loader(lazyres.Concurrent(Rows(sys.argv[1], length=64)))), 64))
    """
    target = "tests.support.remote:Store"
    with server_process(target, "--listen", "192.0.2.1:0", prefix=home) as (_, address):
        command = [*away, sys.executable, "-c", script, address]
        assert subprocess.check_output(command, env=environment(), timeout=90) == b"True\n"
