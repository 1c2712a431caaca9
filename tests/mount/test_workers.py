"""A mount under workers and `Concurrent`."""

import multiprocessing
import os
import pickle
import threading
import tracemalloc

import h5py
import numpy as np
import pytest

import lazyres
from tests.support import PICKLING, epoch, loader, needs_fork, run_script
from tests.support.folder_datasets import All, ByPil, write_files
from tests.support.mount import mount


def test_workers_see_it_and_do_not_list_it_again(data, server, quick_start_method):
    write_files(data)
    expected, dataset = list(All(data)), All(mount(server))
    assert epoch(loader(dataset, quick_start_method)) == expected
    overlapping = lazyres.Concurrent(dataset, "auto")
    assert epoch(loader(overlapping, quick_start_method, kind=lazyres.DataLoader)) == expected
    assert epoch(loader(dataset, None, kind=lazyres.DataLoader, worker_type="thread")) == expected
    assert server.stats()["list"] == 1


@pytest.mark.parametrize("kind", All.KINDS)
def test_reads_overlap_also_of_files_that_are_never_closed(data, server, kind):
    write_files(data, side=320)  # more than a first request fetches
    dataset = lazyres.Concurrent(kind(mount(server)))
    server.hold(6)
    assert epoch(loader(dataset, workers=0, batch_size=8)) == list(kind(data))
    assert server.stats()["peak_in_flight"] >= 6


class OpenedInParent:
    def __init__(self, root):
        self.rows, self.file = h5py.File(f"{root}/rows.h5")["rows"], open(f"{root}/rows", "rb")  # noqa: SIM115

    def __len__(self):
        return 32

    def __getitem__(self, index):
        row = self.rows[index]  # a wait, so it must not come between the seek and the read
        self.file.seek(index * 80_000)
        return int(row[0]), int.from_bytes(self.file.read(8), "little")


@needs_fork
def test_files_that_the_parent_has_opened_work_in_forked_workers(data, server):
    rows = np.arange(32, dtype="<i8").repeat(10_000).reshape(32, -1)
    rows.tofile(data / "rows")
    with h5py.File(data / "rows.h5", "w") as file:
        file["rows"] = rows
    # fsspec's filesystems do not survive a fork, so each worker must use its own.
    dataset = OpenedInParent(mount(server, "http", client_kwargs={}))
    assert epoch(loader(lazyres.Concurrent(dataset))) == [(i, i) for i in range(32)]


def test_samples_share_an_open_archive_of_arrays(data, server):
    np.savez(data / "rows.npz", *(np.full(20_000, index) for index in range(8)))

    class Rows:
        def __init__(self, root):
            self.archive = np.load(f"{root}/rows.npz")

        def __getitem__(self, index):
            return set(self.archive[f"arr_{index}"])

    samples = lazyres.Concurrent(Rows(mount(server))).__getitems__(list(range(8)))
    assert samples == [{index} for index in range(8)]


def test_no_secret_is_in_a_pickle_of_the_dataset_or_of_a_patched_function(data, server):
    write_files(data, 1)
    dataset = All(mount(server, aws_access_key_id="key", aws_secret_access_key="hush-hush"))
    pickled = pickle.dumps([lazyres.Concurrent(dataset), open])
    assert b"hush-hush" not in pickled
    assert b"lazyres._mount.install" not in pickled


def test_entry_that_leads_to_the_options_cannot_be_pickled_as_no_real_one_can(data, server):
    (data / "a").touch()
    for folder in (data, mount(server, aws_access_key_id="key", aws_secret_access_key="hush")):
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(list(os.scandir(folder)))


def test_options_that_cannot_be_pickled_stop_only_the_reads(data):
    write_files(data, 1)
    dataset = ByPil(lazyres.mount(data, lock=threading.Lock()))
    process = multiprocessing.get_context(PICKLING).Process(target=int)
    process.start()
    process.join()
    assert process.exitcode == 0
    with pytest.raises(lazyres.ResourceError, match="options cannot be pickled"):
        epoch(loader(dataset, "forkserver"))


def test_script_that_mounts_at_its_top_lists_once_under_spawn(data, server, tmp_path):
    (data / "a").write_text("content")
    source = """
        import multiprocessing, pathlib, sys
        import lazyres

        root = lazyres.mount("s3://bucket/data", endpoint_url=sys.argv[1])

        def work(depth):
            print(pathlib.Path(root, "a").read_text(), flush=True)
            if depth:
                multiprocessing.get_context("spawn").Process(target=work, args=(depth - 1,)).start()

        if __name__ == "__main__":
            work(2)
    """
    assert run_script(tmp_path, source, server.url).split() == ["content"] * 3
    assert server.stats()["list"] == 1


def test_listing_takes_next_to_no_memory_of_a_process(server):
    mount_options = {"endpoint_url": server.url}
    lazyres.mount("s3://generated-folders-9", **mount_options)  # imports and the client
    tracemalloc.start()
    try:
        root = lazyres.mount("s3://generated-folders-20000", **mount_options)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/tree.py")])
    finally:
        tracemalloc.stop()
    assert sum(len(names) for _, _, names in os.walk(root)) == 20_000
    assert sum(trace.size for trace in held.traces) < 2 * 20_000  # two bytes a file
