"""What takes whole processes to show: Ctrl-C, exhausted limits, and the parent's version."""

import os
import signal
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest

import lazyres
from tests.support import (
    ROOT,
    epoch,
    eventually,
    files,
    in_forked_child,
    loader,
    posix_only,
    run_script,
)
from tests.support.buckets import fill
from tests.support.hdf5 import FileRows, Rows, write

REPLACES_HDF5S_FILE = posix_only("to replace a file that HDF5 has open")
READS = {
    "chunks side by side": "d.x[0]",
    "h5py": "d.file['x'][0]",
    "many objects": "d.store.read_many(['a.h5'] * 8)",
    "a batch": "lazyres.Concurrent(d).__getitems__([0, 4])",
    "fsspec": "d.chained.read_many(['a.h5'] * 2)",
}


@posix_only("a signal that interrupts a wait")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_ctrl_c_ends_the_process_during_a_read_that_would_never_end(read, tmp_path, serve_s3):
    write(tmp_path / "bucket/a.h5", np.ones((8, 4096)), chunks=(4, 1024))
    server = serve_s3(tmp_path)
    script = f"""
        import lazyres
        from botocore.config import Config
        s3 = dict(endpoint_url="{server.url}", config=Config(read_timeout=1000))
        class Data:
            x = lazyres.h5_array("s3://bucket/a.h5", "x", storage_options=s3)
            file = lazyres.h5_file("s3://bucket/a.h5", storage_options=s3)
            store = lazyres.object_store("s3://bucket", **s3)
            chained = lazyres.object_store("{server.url}/bucket", client_kwargs={{}})
            def __getitem__(self, i): return self.x[i]
        d = Data()
        d.x, d.file["x"], print(flush=True), input()
        {read}
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            process.stdout.readline()
            with server.outage("stall"):
                print(file=process.stdin, flush=True)
                eventually(lambda: server.stats()["fault_stall"], 60)
                process.send_signal(signal.SIGINT)
                # The server stalls for twice as long.
                assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
        finally:
            process.kill()


@posix_only("a limit on descriptors")
def test_running_out_of_descriptors_is_named_as_that(tmp_path, serve_s3):
    fill(tmp_path, 1)
    script = """
        import resource, sys, lazyres
        from lazyres._storage import retry
        retry._FIRST_DELAY = 0.0001

        class Data:
            store = lazyres.object_store("s3://bucket")
            s3 = lazyres.s3_client()
            web = lazyres.object_store(sys.argv[1] + "/bucket")
            folder = lazyres.object_store("bucket")

        d, key = Data(), "data/0000"
        reads = [lambda: d.store.get(key), lambda: key in d.web, lambda: d.folder.get(key)]
        reads += [d.folder.list, lambda: d.s3.get_object(Bucket="bucket", Key=key)]
        for read in reads:
            read()  # for the imports
        lazyres.close(d)
        d.store, d.s3, d.web, d.folder
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for read in reads:
            try:
                read()
            except OSError as error:
                print(error)
    """
    url = serve_s3(tmp_path).url
    printed = run_script(tmp_path, script, url, env={"AWS_ENDPOINT_URL": url})
    advice = "File descriptors have run out: raise `ulimit -n`, or lower `concurrency`."
    assert printed.splitlines() == [f"[Errno 24] Too many open files. {advice}"] * 5


def replace(path, number):
    files.replace(write(path.with_suffix(".new"), np.full(4, number)), path)


@pytest.mark.parametrize(
    ("kind", "where"),
    [
        (Rows, "disk"),
        pytest.param(FileRows, "disk", marks=REPLACES_HDF5S_FILE),
        (Rows, "s3"),
        (FileRows, "s3"),
    ],
)
def test_workers_never_read_a_newer_version_than_their_parent(
    kind, where, tmp_path, serve_s3, quick_start_method
):
    replace(path := tmp_path / "bucket/a.h5", 1)
    remote = "s3://bucket/a.h5", 4, "x", where == "s3" and {"endpoint_url": serve_s3(tmp_path).url}
    dataset = kind(path, 4) if where == "disk" else kind(*remote)
    batches = loader(dataset, quick_start_method, workers=1)
    assert [dataset[0]] * 4 == epoch(batches) == [1] * 4
    replace(path, 2)
    with pytest.raises(lazyres.ChangedError, match=r"a\.h5 changed"):
        epoch(batches)
    lazyres.close(dataset)
    assert epoch(batches) == [2] * 4


@posix_only("symbolic links")
def test_link_that_is_pointed_at_another_file_is_a_change(tmp_path):
    replace(tmp_path / "1.h5", 1), replace(tmp_path / "2.h5", 2)
    (latest := tmp_path / "latest.h5").symlink_to("1.h5")
    dataset = Rows(latest, 4)
    assert dataset[0] == 1
    latest.unlink(), latest.symlink_to("2.h5")
    with pytest.raises(lazyres.ChangedError):
        epoch(loader(dataset, "forkserver", workers=1))


@REPLACES_HDF5S_FILE
def test_source_of_a_virtual_dataset_is_held_to_the_parents_version(tmp_path):
    replace(tmp_path / "source.h5", 1)
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource(os.fspath(tmp_path / "source.h5"), "x", (4,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    dataset = Rows(tmp_path / "a.h5", 4)
    assert dataset[0] == 1
    replace(tmp_path / "source.h5", 2)
    with pytest.raises(lazyres.ChangedError, match=r"source\.h5"):
        epoch(loader(dataset, "forkserver", workers=1))


def test_file_that_is_read_while_it_grows_or_that_has_no_one_path_is_not_held(tmp_path):
    class Other:
        growing = lazyres.h5_file(tmp_path / "a.h5", swmr=True)
        family = lazyres.h5_file(tmp_path / "f%d.h5", driver="family")

    with h5py.File(tmp_path / "f%d.h5", "w", driver="family") as file:
        file["x"] = [7]
    write(tmp_path / "a.h5", np.full(4, 1), libver="latest")
    other = Other()
    assert (other.growing["x"][0], other.family["x"][0]) == (1, 7)
    os.utime(tmp_path / "a.h5", (1, 1))
    assert in_forked_child(lambda: other.growing["x"][0]) == 1
