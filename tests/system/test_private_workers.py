import inspect
import multiprocessing
import os

import pytest
from torch.utils.data import _utils

from lazyres._os.private.forkserver import ForkServer
from lazyres._os.private.worker_loop import WorkerArguments
from tests.support import posix_only

pytestmark = [pytest.mark.versions, pytest.mark.quick]


def test_the_arguments_of_a_workers_loop_are_in_their_order():
    names = inspect.signature(_utils.worker._worker_loop).parameters
    found = WorkerArguments.of(tuple(name.removesuffix("_holder") for name in names))
    expected = "dataset_kind dataset index_queue data_queue done_event auto_collation collate_fn "
    expected += "drop_last base_seed init_fn worker_id"
    assert list(found[:-1]) == expected.split(), "torch has changed _worker_loop"


def test_a_workers_loop_looks_up_its_fetchers_where_they_are_replaced():
    source = inspect.getsource(_utils.worker._worker_loop)
    assert "from torch.utils.data import _DatasetKind" in source, "torch has changed _worker_loop"


@posix_only("a forkserver")
def test_a_second_forkserver_preloads_from_this_path(tmp_path, monkeypatch):
    (tmp_path / "preloaded.py").write_text("import os; os.environ['PRELOADED'] = '7'")
    monkeypatch.syspath_prepend(tmp_path)
    server = ForkServer(["preloaded"])
    program = "import os; os._exit(int(os.environ.get('PRELOADED', 0)))"
    process = multiprocessing.get_context("forkserver").Process(target=exec, args=(program,))
    server.start(process)
    process.join()
    server.release()
    assert process.exitcode == 7, "multiprocessing has changed its forkserver"
    assert "PRELOADED" not in os.environ
