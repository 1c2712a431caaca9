"""Batches come in memory that is used again, and yet one that is kept never changes."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import lazyres
from tests.support import (
    LINUX,
    PICKLING,
    QUICKEST,
    ROOT,
    eventually,
    linux_only,
    loader,
    needs_fork,
    run_script,
    stop,
)

pytestmark = pytest.mark.versions

LARGE = 1 << 15  # floats, which is just enough for a buffer


class Numbered(data.Dataset):
    """Sample `i` is full of `i`."""

    def __init__(self, length=10_000, size=LARGE):
        self.length = length
        self.size = size

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        return torch.full((self.size,), float(i))


def as_array(samples):
    return np.stack([sample.numpy() for sample in samples])


def wrapped_default(samples):
    return data.default_collate(samples)


COLLATES = {"default": None, "array": as_array, "stack": torch.stack, "wrapped": wrapped_default}


def ours(dataset, method=QUICKEST, **options):
    options = {"collate_fn": None, "batch_size": 2, **options}
    return loader(dataset, method, kind=lazyres.DataLoader, **options)


def is_batch(value, number):
    rows = torch.as_tensor(value)
    return bool((rows[0] == 2 * number).all() and (rows[1] == 2 * number + 1).all())


def buffers_of(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines() if LINUX else []
    return {line.split()[4] for line in lines if "lazyres.batch" in line}  # their inodes


@pytest.fixture
def mapped_buffers():
    """Returns those that a process has mapped, but for any that earlier tests have kept."""
    gc.collect()
    earlier = buffers_of("self")
    return lambda pid="self": buffers_of(pid) - earlier


# What a loop may keep of a batch, and how to read the two rows from that again.


def keep_storage(batch):
    return torch.as_tensor(batch).untyped_storage()


def keep_array_and_share(batch):
    array = np.asarray(batch)
    torch.as_tensor(batch).share_memory_()  # as putting it in a queue does
    return array


def unchanged(kept):
    return kept


KEEPING = {
    "whole": (unchanged, unchanged),
    "view": (lambda batch: batch[:, 5:9], unchanged),
    "numpy": (np.asarray, unchanged),
    "view of numpy": (lambda batch: np.asarray(batch).T[7:], lambda kept: kept.T),
    "memoryview": (lambda batch: np.asarray(batch).data, np.asarray),
    "dlpack": (torch.from_dlpack, unchanged),
    "storage": (keep_storage, lambda kept: torch.empty(0).set_(kept).view(2, -1)),
    "numpy, then shared": (keep_array_and_share, unchanged),
}


class Loop:
    """A training loop that keeps things, and knows what each must hold."""

    def __init__(self, batches):
        self.batches = batches
        self.kept = []
        self.forks = []
        self.new_epoch()

    def new_epoch(self):
        self.iterator = iter(self.batches)
        self.number = 0

    def step(self, how=None, for_steps=0):
        batch = next(self.iterator)
        assert is_batch(batch, self.number)
        if how is not None:
            keep, read = KEEPING[how]
            self.kept.append((functools.partial(read, keep(batch)), self.number, for_steps))
        self.number += 1
        assert self.is_intact()
        self.kept = [(read, number, left - 1) for read, number, left in self.kept if left]

    def is_intact(self):
        return all(is_batch(read(), number) for read, number, _ in self.kept)

    def kill_worker(self):
        """torch reports a dead worker from a signal handler."""
        with pytest.raises(RuntimeError, match="DataLoader worker"):  # noqa: PT012
            self.iterator._workers[0].kill()
            time.sleep(20)
        self.iterator._shutdown_workers()
        self.batches._iterator = None
        self.new_epoch()

    def fork(self, behaviour):
        """The fork drops or overwrites what it has inherited, or checks it at the very end."""
        may_end, tell_to_end = os.pipe()
        pid = os.fork()
        if pid == 0:
            status = 1
            try:
                os.close(tell_to_end)  # or it would outlive a trainer that has crashed
                if behaviour == "writes":
                    for read, _, _ in self.kept:
                        torch.as_tensor(read()).numpy()[...] = -1
                if behaviour == "keeps":
                    os.read(may_end, 1)
                else:
                    self.kept.clear()
                status = int(not self.is_intact())
            finally:
                os._exit(status)
        os.close(may_end)
        self.forks.append((pid, tell_to_end))
        if behaviour != "keeps":
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    def end(self):
        """Returns the forks' exit statuses."""
        self.iterator._shutdown_workers()
        statuses = []
        for pid, tell_to_end in self.forks:
            with contextlib.suppress(BrokenPipeError):
                os.write(tell_to_end, b".")
            os.close(tell_to_end)
            statuses.append(os.waitpid(pid, 0)[1])
        return statuses


KEEP = st.tuples(st.just("step"), st.sampled_from(sorted(KEEPING)), st.integers(0, 30))
ACTIONS = st.one_of(
    KEEP,
    KEEP.map(unchanged),
    KEEP.map(tuple),
    st.tuples(st.just("fork"), st.sampled_from(["keeps", "drops", "writes"])),
    st.sampled_from([("step",), ("new_epoch",), ("kill_worker",)]),
)


@linux_only("a fork that has memory of its own")
@settings(max_examples=20, phases=["generate"])
@given(
    actions=st.lists(ACTIONS, min_size=10, max_size=25),
    collate=st.sampled_from(sorted(COLLATES)),
    options=st.sampled_from([{}, {"persistent_workers": True}, {"seed": 0}, {"concurrency": 4}]),
)
def test_kept_batch_never_changes(actions, collate, options):
    with one_thread():
        loop = Loop(ours(Numbered(), collate_fn=COLLATES[collate], **options))
        try:
            for name, *arguments in [*actions, *[("step",)] * 40]:
                getattr(loop, name)(*arguments)
        finally:
            statuses = loop.end()
    assert not any(statuses)


@contextlib.contextmanager
def one_thread():
    """OpenMP's threads do not survive a fork, and the forks here compare tensors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@pytest.mark.quick
@pytest.mark.parametrize("collate", COLLATES)
def test_memory_is_used_again_around_the_batches_that_are_kept(collate, mapped_buffers):
    addresses = set()
    kept = {}
    batches = ours(
        Numbered(200), PICKLING if collate == "default" else QUICKEST, collate_fn=COLLATES[collate]
    )
    for number, batch in enumerate(batches):
        assert is_batch(batch, number)
        addresses.add(torch.as_tensor(batch).data_ptr())
        if number % 10 == 0:
            kept[number] = batch
        else:
            batch += 1000
    assert all(is_batch(batch, number) for number, batch in kept.items())
    # Each of the two workers has two batches ahead, and the loop may still have its last one.
    assert len(addresses) <= len(kept) + 2 * 4
    if LINUX:
        del batch
        assert len(mapped_buffers()) == len(kept)
        kept.clear()
        assert not mapped_buffers()


@linux_only("/proc")
def test_loop_that_keeps_everything_runs_out_of_neither_descriptors_nor_maps(mapped_buffers):
    descriptors = psutil.Process().num_fds()
    batches = list(ours(Numbered(1400)))
    assert all(is_batch(batch, number) for number, batch in enumerate(batches))
    assert len(mapped_buffers()) <= 512
    eventually(lambda: psutil.Process().num_fds() <= descriptors + 2)


@linux_only("/proc")
def test_buffers_of_a_burst_of_large_batches_are_dropped(mapped_buffers):
    sizes = [8 * LARGE] * 8 + [4] * 80
    iterator = iter(ours([torch.zeros(size) for size in sizes], workers=1))
    next(iterator)
    assert mapped_buffers()
    for _ in range(40):
        next(iterator)
    assert not mapped_buffers()
    assert not mapped_buffers(iterator._workers[0].pid)
    stop(iterator)


@linux_only("/proc")
def test_persistent_workers_do_not_grow_with_each_fork_of_the_trainer(mapped_buffers):
    training = ours(Numbered(16), persistent_workers=True)
    for _ in range(12):
        for batch in training:  # noqa: B007
            pass
        assert len(list(ours(range(2), workers=1))) == 1  # a validation, while `batch` is kept
    assert len(mapped_buffers()) <= 2 * 4 + 1


def tell(asked, samples):
    asked.release()
    return torch.stack(samples)


@needs_fork
def test_batch_of_a_worker_that_has_died_since_is_an_error_that_says_so():
    asked = multiprocessing.get_context("fork").Semaphore(0)
    iterator = iter(ours(Numbered(), workers=1, collate_fn=functools.partial(tell, asked)))
    asked.acquire()
    asked.acquire()  # so the first batch is on its way
    time.sleep(0.1)
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's would raise first
    try:
        iterator._workers[0].kill()
        with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid.* exited unexpectedly"):
            list(iterator)
    finally:
        stop(iterator)
        signal.signal(signal.SIGCHLD, handler)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older releases ask CUDA itself")
@pytest.mark.parametrize("is_persistent", [False, True])
def test_batches_pass_through_the_pinning_thread(monkeypatch, is_persistent):
    """Without a GPU, a copy stands in for pinning. `test_cuda.py` has the real thing."""
    pinned_on = set()

    def pin_memory(tensor, device=None):
        pinned_on.add(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    batches = ours(Numbered(40), pin_memory=True, persistent_workers=is_persistent)
    assert is_batch(next(iter(batches)), 0)
    kept = list(batches)
    assert [is_batch(batch, number) for number, batch in enumerate(kept)] == [True] * 20
    assert pinned_on
    assert threading.current_thread() not in pinned_on


class Echoing(data.IterableDataset):
    """Collates a batch itself, and then goes on to change it and to yield it again."""

    def __iter__(self):
        batch = data.default_collate([torch.zeros(LARGE), torch.ones(LARGE)])
        for _ in range(8):
            yield batch
            batch += 2


def test_batch_that_the_worker_keeps_is_not_shared_with_the_loop():
    kept = []
    for number, batch in enumerate(ours(Echoing(), workers=1, batch_size=None)):
        assert is_batch(batch, number)
        kept.append(batch)
        kept[0][0] = 0 if number % 2 else -5
    assert all(is_batch(batch, number) for number, batch in enumerate(kept))


def _read_first_row(queue, answers):
    answers.put(queue.get()[0, :3].tolist())


@needs_fork
def test_batch_can_be_sent_on_to_another_process():
    context = multiprocessing.get_context("fork")
    queue, answers = context.SimpleQueue(), context.SimpleQueue()
    child = context.Process(target=_read_first_row, args=(queue, answers))
    child.start()
    queue.put(list(ours(Numbered(8)))[2])
    assert answers.get() == [4, 4, 4]
    child.join()


CRAMPED = """
import resource, shutil, sys
import numpy as np, torch, lazyres

class Mixed(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, i):
        columns = {name: torch.full((1 << 15,), i + name) for name in range(60)}
        return columns, np.full(1 << 16, i), bytes([i]) * (1 << 18), torch.tensor(i)

resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
assert shutil.disk_usage("/dev/shm").total <= 1 << 18
for options in [{}, {"seed": 0}, {"concurrency": 2}, {"collate_fn": lambda samples: samples}]:
    options.update(num_workers=2, multiprocessing_context="fork")
    batches = lazyres.DataLoader(Mixed(), 2, **options)
    for number, batch in enumerate(batches):
        if "collate_fn" in options:
            batch = torch.utils.data.default_collate(batch)
        columns, arrays, blobs, indices = batch
        assert indices.tolist() == [2 * number, 2 * number + 1]
        assert all((column[:, -1] == indices + name).all() for name, column in columns.items())
        assert (arrays[:, -1] == indices).all() and [blob[-1] for blob in blobs] == indices.tolist()
    print(number)
"""


@pytest.mark.programs
@linux_only("a mount namespace")
def test_batches_need_no_room_in_dev_shm_and_no_descriptor_for_each_tensor():
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("may not make a mount namespace")
    shell = 'mount -t tmpfs -o size=256k tmpfs /dev/shm && exec "$0" -c "$1"'
    command = [*unshare, "sh", "-c", shell, sys.executable, CRAMPED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=ROOT)
    assert done.stdout.split() == ["7"] * 4, done.stderr


@pytest.mark.programs
@needs_fork
def test_batches_arrive_where_the_temporary_folder_is_too_deep_for_a_socket(tmp_path):
    source = f"""
        import numpy as np, lazyres

        rows = np.arange(40.0).repeat({LARGE}).reshape(40, -1)
        options = dict(num_workers=2, collate_fn=np.stack, multiprocessing_context="fork")
        batches = list(lazyres.DataLoader(rows, 2, **options))
        print((np.concatenate(batches) == rows).all(), batches[0].flags.writeable)
    """
    deep = tmp_path / ("scratch" * 16)
    deep.mkdir()
    assert run_script(tmp_path, source, env={"TMPDIR": str(deep)}).split() == ["True", "True"]


@linux_only("/proc")
def test_indices_that_are_tensors_leave_no_descriptor_behind():
    sampler = data.SubsetRandomSampler(torch.randperm(200))
    batches = ours(torch.arange(200), sampler=sampler)
    assert sorted(torch.cat(list(batches)).tolist()) == list(range(200))
    descriptors = psutil.Process().num_fds()
    for _ in range(8):
        next(iter(batches))
    eventually(lambda: psutil.Process().num_fds() <= descriptors, seconds=5)
    assert not sampler.indices.is_shared()


@pytest.mark.programs
def test_kept_batch_can_be_read_as_the_program_ends(tmp_path):
    source = f"""
        import atexit
        kept = []
        atexit.register(lambda: print(*[int(batch[1, -1]) for batch in kept]))
        import torch, lazyres

        if __name__ == "__main__":
            rows = torch.arange(64.0).repeat({LARGE}, 1).T
            batches = iter(
                lazyres.DataLoader(rows, 2, num_workers=1, multiprocessing_context="{QUICKEST}")
            )
            kept += [next(batches), next(batches)]
    """
    assert run_script(tmp_path, source).split() == ["1", "3"]
