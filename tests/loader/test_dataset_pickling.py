"""`lazyres.DataLoader` sends spawned workers the classes that they cannot import."""

import collections
import multiprocessing
import os

import pytest
import torch
from jupyter_client.manager import start_new_kernel

import lazyres
from tests.support import PICKLING, epoch, loader, run_script

pytestmark = pytest.mark.versions


@pytest.mark.parametrize("method", sorted({"spawn", PICKLING}))
def test_classes_of_a_function_go_out_and_their_instances_come_back(method):
    Sample = collections.namedtuple("Sample", "index is_own")

    class Local(lazyres.LazyDataset):
        pid = lazyres.LazyResource(lambda self: os.getpid())

        def __init__(self):
            self.seen = torch.zeros(4).share_memory_()
            self.calls = multiprocessing.get_context(method).Value("i")

        @lazyres.pool(max_open=1)
        def part(self, key):
            yield key

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.seen[index] = 1
            with self.calls.get_lock(), self.part(index) as key:
                self.calls.value += 1
            return Sample(key, self.pid == os.getpid())

    dataset = Local()
    assert dataset.pid == os.getpid()
    options = {"kind": lazyres.DataLoader, "collate_fn": lambda batch: batch, "workers": 1}
    samples = epoch(loader(lazyres.Concurrent(dataset), method, **options))
    assert samples == [(index, True) for index in range(4)]
    assert type(samples[0]) is Sample
    assert (dataset.seen.tolist(), dataset.calls.value) == ([1] * 4, 4)


SOURCE = """
class Sample(typing.NamedTuple):
    index: int

class Mistake(Exception):
    pass

class Cells(lazyres.LazyDataset):
    scale = lazyres.LazyResource(lambda self: SCALE)
    def __getitem__(self, index):
        if index == 2:
            raise Mistake(index)
        return Sample(index * self.scale)

SCALE = 10
batches = iter(lazyres.DataLoader(Cells(), None, sampler=range(3), num_workers=1, timeout=60,
                                  multiprocessing_context="spawn"))
samples = [next(batches), next(batches)]
try:
    next(batches)
except Mistake as error:
    print(samples, type(samples[0]) is Sample, error.args)
"""
EXPECTED = "[Sample(index=0), Sample(index=10)] True (2,)\n"


def test_classes_under_a_scripts_main_guard_are_sent(tmp_path):
    guarded = SOURCE.replace("\n", "\n    ")
    script = f"import typing, lazyres\nif __name__ == '__main__':{guarded}"
    assert run_script(tmp_path, script) == EXPECTED


@pytest.mark.programs
def test_classes_of_a_packages_main_module_are_sent(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "__main__.py").write_text(f"import typing, lazyres{SOURCE}")
    as_with_dash_m = "import runpy; runpy.run_module('train', run_name='__main__', alter_sys=True)"
    assert run_script(tmp_path, as_with_dash_m) == EXPECTED


def test_globals_of_a_class_that_the_worker_imports_are_not_pickled(tmp_path):
    script = """
        import lazyres

        class Huge:
            def __reduce__(self):
                raise SystemExit("a global was pickled")

        TABLE = Huge()

        class Rows:
            def __getitem__(self, index):
                return type(TABLE).__name__

        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            print(*lazyres.DataLoader(Rows(), None, sampler=[0], **options))
    """
    assert run_script(tmp_path, script) == "Huge\n"


@pytest.mark.programs
def test_classes_of_a_notebook_kernel_are_sent():
    manager, client = start_new_kernel()
    printed = []
    try:
        reply = client.execute_interactive(
            f"import typing, lazyres{SOURCE}",
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
            timeout=100,
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert EXPECTED in "".join(printed)
