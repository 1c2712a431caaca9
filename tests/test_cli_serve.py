"""`lazyres serve`, and the loading of targets that it shares with `lazyres check`."""

import signal
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import psutil
import pytest

import lazyres
from tests.support import LINUX, WINDOWS, posix_only
from tests.support.remote import KEY, Rows, environment, server_process

pytestmark = pytest.mark.programs

SOURCE = """
    import argparse

    argparse.ArgumentParser().parse_args()  # as a training script does

    class Table:
        def __call__(self):
            raise AssertionError("a ready object is not a factory")

        def module(self):
            return __name__

    def make():
        return Table()

    ready = Table()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "scripts").mkdir()
    for name in ("tables.py", "scripts/my-tables.py", "notes.txt", "scripts/signal.py"):
        (tmp_path / name).write_text(textwrap.dedent(SOURCE))
    (tmp_path / "package" / "__init__.py").write_text(textwrap.dedent(SOURCE))
    (tmp_path / "package" / "inner.py").write_text("from . import Table\n")
    (tmp_path / "broken.py").write_text("import a_module_that_is_missing\n")
    (tmp_path / "quits.py").write_text("raise SystemExit(0)\n")
    return tmp_path


@pytest.mark.parametrize(
    ("target", "module"),
    [
        ("tables:Table", "tables"),
        ("tables:ready", "tables"),
        ("scripts/my-tables.py:make", "my-tables"),
        ("package/inner.py:Table", "package"),
    ],
)
def test_a_target_is_imported_by_a_name_that_workers_can_import(folder, target, module):
    with server_process(target, cwd=folder) as (_, address):
        assert address.startswith("127.0.0.1:")
        assert Rows(address).ref.module() == module


@posix_only("a signal for one process")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_while_a_client_is_connected(folder, number):
    with server_process("tables:make", cwd=folder) as (process, address):
        client = Rows(address)
        client.ref.module()
        process.send_signal(number)
        assert (*process.communicate(timeout=30), process.returncode) == ("", "", 0)


@pytest.mark.parametrize("max_calls", [None, 3])
def test_an_object_gets_one_call_at_a_time_unless_max_calls_says_more(max_calls):
    options = ["--max-calls", str(max_calls)] if max_calls else []
    with server_process("tests.support.remote:Store", *options) as (_, address):
        lazyres.Concurrent(Rows(address, "meet", max_calls or 1), 6).__getitems__(range(6))
        lazyres.Concurrent(Rows(address, "read", 0.02), 6).__getitems__(range(6))
        assert Rows(address).ref.most_at_once() <= (max_calls or 1)


def test_an_hdf5_file_is_served_without_torch(tmp_path):
    name = str(tmp_path / "data.h5") if WINDOWS else "at 12:00.h5"  # with a colon either way
    features = np.random.default_rng(0).random((10, 6, 512), np.float32)
    with h5py.File(tmp_path / name, "w") as file:
        file["train/features"] = features
        file["captions"] = ["a cat", "a dog"]
        file["boxes"] = np.array([(7, "cat")], [("size", "i4"), ("name", h5py.string_dtype())])
        file.create_dataset("vast", (2**40, 1024), "f4", chunks=(1, 1024))
    with server_process(name, "--max-calls", "2", cwd=tmp_path) as (process, address):
        ref = Rows(address).ref
        assert ref.shape("train/features") == (10, 6, 512)
        for index in (3, np.int64(-1), slice(2, 9, 3), (1, ..., 5), [1, 4], np.array([0, 2]), ()):
            assert np.array_equal(ref.read("train/features", index), features[index])
        assert ref.read("captions", 1) == b"a dog"
        assert ref.read("captions") == [b"a cat", b"a dog"]
        assert ref.read("boxes", 0) == (7, b"cat")
        assert ref.read("vast", 2**39).shape == (1024,)
        with pytest.raises(ValueError, match="in pieces"):  # and not a MemoryError, from trying
            ref.read("vast")
        with pytest.raises(IndexError):
            ref.read("train/features", 10)
        with pytest.raises(KeyError, match="missing"):
            ref.shape("missing")
        with pytest.raises(lazyres.RemoteError, match="AttributeError"):
            ref.close()
        server = psutil.Process(process.pid)
        if LINUX:
            libraries = " ".join(region.path for region in server.memory_maps())
            assert "h5py" in libraries
            assert "libtorch" not in libraries
        assert KEY not in " ".join(server.cmdline())


@pytest.mark.parametrize(
    ("arguments", "key", "named"),
    [
        (["tables:make"], "", "set LAZYRES_AUTHKEY"),
        (["tables:make", "--listen", "7000"], KEY, '"host:port"'),
        (["tables:nothing"], KEY, "no attribute 'nothing'"),
        (["nothing:make"], KEY, "no module 'nothing'"),
        (["nothing.py:make"], KEY, "no file nothing.py"),
        (["broken:make"], KEY, "a_module_that_is_missing"),
        (["quits:make"], KEY, "could not run quits:make"),
        (["scripts/signal.py:make"], KEY, "name of another module"),
        (["tables.py"], KEY, "module:factory"),
        (["notes.txt"], KEY, "not an HDF5 file"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_cannot_be_served_is_explained_and_exits_with_2(folder, arguments, key, named):
    done = subprocess.run(
        [sys.executable, "-m", "lazyres", "serve", *arguments],
        cwd=folder,
        env=environment(LAZYRES_AUTHKEY=key),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr
