"""How the workers of `lazyres.DataLoader` start, and what they need of the system."""

import multiprocessing
import multiprocessing.reduction
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import get_worker_info

import lazyres
from tests.support import (
    PICKLING,
    QUICKEST,
    ROOT,
    epoch,
    linux_only,
    loader,
    posix_only,
    run_script,
)

pytestmark = pytest.mark.versions


def ours(dataset, method=QUICKEST, **options):
    return loader(dataset, method, batch_size=1, kind=lazyres.DataLoader, **options)


class Shared:
    pickles = 0

    def __init__(self, context, manager):
        self.seen = torch.zeros(4).share_memory_()
        self.calls = context.Value("i")
        self.queue = context.Queue()
        self.log = manager.list()
        self.rows = lazyres.share([f"row {index}" for index in range(4)])
        self.filler = bytes(range(256)) * 10_000

    def __getstate__(self):
        type(self).pickles += 1
        return vars(self)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.seen[index] = 1
        with self.calls.get_lock():
            self.calls.value += 1
        self.queue.put(index)
        self.log.append(index)
        return self.rows[index], self.filler == bytes(range(256)) * 10_000


@pytest.mark.parametrize("method", sorted({"spawn", PICKLING}))
def test_one_pickle_serves_all_workers_and_shared_objects_stay_shared(method, monkeypatch):
    monkeypatch.setattr(Shared, "pickles", 0)
    with multiprocessing.get_context(QUICKEST).Manager() as manager:
        dataset = Shared(multiprocessing.get_context(method), manager)
        assert epoch(ours(dataset, method)) == [(f"row {index}", True) for index in range(4)]
        assert sorted(dataset.log) == [0, 1, 2, 3]
    assert sorted(dataset.queue.get(timeout=20) for _ in range(4)) == [0, 1, 2, 3]
    assert (dataset.seen.tolist(), dataset.calls.value) == ([1] * 4, 4)
    assert Shared.pickles == 1


class PassesItsFile:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def __getstate__(self):
        return multiprocessing.reduction.DupFd(self.descriptor)

    def __setstate__(self, passed):
        self.descriptor = passed.detach()

    def __getitem__(self, index):
        return os.pread(self.descriptor, 1, index)


@posix_only("DupFd")
def test_dataset_that_passes_a_descriptor_itself_gives_it_to_each_worker(tmp_path):
    (tmp_path / "data").write_bytes(b"ab")
    with open(tmp_path / "data", "rb") as file:
        assert epoch(ours(PassesItsFile(file.fileno()), PICKLING, sampler=[0, 1])) == [b"a", b"b"]


def test_spawned_workers_start_side_by_side_and_their_death_is_an_error(tmp_path):
    script = """
        import os, time

        if __name__ != "__main__":  # each worker waits here for the other, and then dies
            open(f"{os.getpid()}.started", "w").close()
            while sum(name.endswith(".started") for name in os.listdir()) < 2:
                time.sleep(0.01)
            os._exit(0)

        import lazyres

        large = [bytes(3 << 20)]
        try:
            list(lazyres.DataLoader(large, num_workers=2, multiprocessing_context="spawn"))
        except RuntimeError as error:
            print(error)
    """
    assert "exited unexpectedly" in run_script(tmp_path, script, timeout=60)


@posix_only("a forkserver")
def test_forkserver_workers_begin_with_torch_and_see_the_scripts_settings(tmp_path):
    (tmp_path / "mine.py").write_text("import os; importer = os.getpid()")
    (tmp_path / "later").mkdir()
    (tmp_path / "later" / "added.py").write_text("")
    script = """
        import multiprocessing, os, sys

        had_torch = "torch" in sys.modules
        if had_torch:
            import numpy, torch
            drawn = numpy.random.random(), torch.rand(1, dtype=torch.float64).item()

        def exit_with_had_torch():
            sys.exit(int(had_torch))

        def sample(_):
            import added, gc, mine
            assert had_torch and gc.isenabled() and mine.importer == os.getppid()
            return os.environ.get("STAGE"), os.path.basename(os.getcwd()), *drawn

        if __name__ == "__main__":
            multiprocessing.set_start_method("forkserver")
            multiprocessing.set_forkserver_preload(["mine"])

            def check_programs_own_server():
                other = multiprocessing.Process(target=exit_with_had_torch)
                other.start()
                other.join()
                assert other.exitcode == 0

            check_programs_own_server()
            import lazyres

            sys.path.append(os.path.abspath("later"))
            loader = lazyres.DataLoader([0, 1], None, num_workers=2, collate_fn=sample)
            os.environ["STAGE"] = "first"
            samples = list(loader)
            del os.environ["STAGE"]
            os.chdir("later")
            samples += loader
            check_programs_own_server()
            assert [each[:2] for each in samples[2:]] == [(None, "later")] * 2
            assert [each[0] for each in samples[:2]] == ["first"] * 2
            assert len({number for each in samples for number in each[2:]}) == 8
    """
    run_script(tmp_path, script)


def test_workers_outlive_the_thread_that_started_them(quick_start_method):
    batches = ours([0, 1], quick_start_method, persistent_workers=True)
    thread = threading.Thread(target=list, args=(batches,))
    thread.start()
    thread.join()
    time.sleep(0.7)  # the workers look at their trainer twice a second
    assert list(batches) == [[0], [1]]


class Pinnable:
    def pin_memory(self):
        return "pinned"


def test_the_pinning_thread_gets_the_batches_and_ends(monkeypatch):
    accelerator = getattr(torch, "accelerator", torch.cuda)
    for module in (torch.cuda, accelerator):
        monkeypatch.setattr(module, "is_available", lambda: True)
        for name in ("current_device", "current_device_index", "set_device", "set_device_index"):
            monkeypatch.setattr(module, name, lambda *_: 0, raising=False)
    assert epoch(ours([Pinnable()] * 3, pin_memory=True)) == ["pinned"] * 3


class NotesItsWorker(lazyres.LazyDataset):
    def __init__(self, folder):
        self.folder = folder

    @lazyres.resource
    def note(self):
        folder = self.folder
        yield 0
        (folder / f"released by {get_worker_info().id}").touch()

    def __getitem__(self, index):
        return self.note


@pytest.mark.parametrize("kind", [lazyres.DataLoader, torch.utils.data.DataLoader])
def test_a_cleanup_still_knows_its_worker(kind, quick_start_method, tmp_path):
    epoch(loader(NotesItsWorker(tmp_path), quick_start_method, 2, 1, kind, sampler=[0, 1]))
    assert sorted(os.listdir(tmp_path)) == ["released by 0", "released by 1"]


@pytest.mark.programs
@linux_only("a mount namespace")
def test_workers_need_no_room_in_dev_shm():
    in_namespace = ["unshare", "--mount", "sh", "-c"]
    # Read-only and not full, since LLVM's OpenMP, which some builds of torch use, crashes on that.
    mount = "mount -t tmpfs -o ro tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*in_namespace, mount]).returncode:
        pytest.skip("needs the right to mount")
    program = (
        "import lazyres, torch\n"
        "rows = [torch.ones(1 << 20)] * 4\n"
        "for method in ('fork', 'forkserver'):\n"
        "    loader = lazyres.DataLoader(rows, 2, num_workers=2, multiprocessing_context=method)\n"
        "    print(*[int(batch.sum()) >> 20 for batch in loader])"
    )
    command = [*in_namespace, f'{mount} && exec "$0" -c "$1"', sys.executable, program]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "2 2\n2 2\n"


class SlowToArrive(list):
    def __setstate__(self, state):
        time.sleep(state["seconds"])


def test_timeout_does_not_count_a_workers_start():
    dataset = SlowToArrive(range(8))
    dataset.seconds = 3
    batches = loader(dataset, "forkserver", workers=1, kind=lazyres.DataLoader, timeout=2.5)
    assert epoch(batches) == list(range(8))


class WithEpoch:
    def __init__(self):
        self.rows = torch.zeros(1 << 20)
        self.epoch = torch.zeros(1)

    def __len__(self):
        return 1

    def __getitem__(self, i):
        return int(self.epoch)


@linux_only("/dev/shm")
def test_small_tensor_stays_shared_beside_one_that_does_not_fit_in_dev_shm(monkeypatch):
    usage = shutil.disk_usage("/dev/shm")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    dataset = WithEpoch()
    batches = loader(dataset, PICKLING, 1, kind=lazyres.DataLoader, persistent_workers=True)
    for number in range(2):
        dataset.epoch.fill_(number)
        assert epoch(batches) == [number]
    assert not dataset.rows.is_shared()


@pytest.mark.programs
@posix_only("forkserver")
def test_script_patches_ssl_before_a_worker_imports_boto3(tmp_path):
    source = """
        import ssl

        class Patched(ssl.SSLContext):
            pass

        ssl.SSLContext = Patched
        import boto3, lazyres, urllib3.util.ssl_

        def sees_patch(samples):
            return urllib3.util.ssl_.SSLContext is ssl.SSLContext

        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="forkserver")
            print(*lazyres.DataLoader([0], collate_fn=sees_patch, **options))
    """
    assert run_script(tmp_path, source) == "True\n"


@pytest.mark.programs
@posix_only("fork and signals")
def test_exit_from_a_signal_handler_or_a_samples_own_fork_ends_that_process(tmp_path):
    source = """
        import os, signal, sys, time, lazyres

        class Forking:
            def __len__(self):
                return 100

            def __getitem__(self, i):
                if os.fork() == 0:
                    sys.exit(3)
                time.sleep(0.3)
                return os.waitstatus_to_exitcode(os.wait()[1])

        def init(number):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())

        options = dict(num_workers=1, worker_init_fn=init, multiprocessing_context="fork")
        batches = iter(lazyres.DataLoader(Forking(), **options))
        print(int(next(batches)))
        time.sleep(0.1)
    """
    assert run_script(tmp_path, source, timeout=40) == "3\n"
