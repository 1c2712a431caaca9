import importlib
import operator
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, dataloader

from lazyres._os.private import torch as private
from tests.support import needs_fork, posix_only

pytestmark = [pytest.mark.versions, pytest.mark.quick]

NAMES = {
    "module": "_BaseDataLoaderIter._reset _BaseDataLoaderIter._next_data "
    "_DatasetKind.create_fetcher _MultiProcessingDataLoaderIter _SingleProcessDataLoaderIter "
    "_utils.pin_memory.pin_memory _utils.signal_handling._SIGCHLD_handler_set",
    "loader": "_get_iterator _index_sampler _auto_collation",
    "iterator": "_sampler_iter _dataset _dataset_kind _auto_collation _collate_fn _drop_last "
    "_pin_memory _dataset_fetcher",
}


@pytest.mark.parametrize("holder", NAMES)
def test_the_loaders_private_names_are_where_they_were(holder):
    found = {"module": dataloader, "loader": DataLoader([0]), "iterator": iter(DataLoader([0]))}
    for name in NAMES[holder].split():
        try:
            operator.attrgetter(name)(found[holder])
        except AttributeError:
            pytest.fail(
                f"torch {torch.__version__} has moved {name} from the DataLoader's {holder}"
            )


def test_our_iterator_pins_a_batch_as_torchs_own_does(monkeypatch):
    class Once(private.CustomIterator):
        def next_batch(self):
            return self.fetcher_factory()().fetch([0])

    class Pinnable:
        def pin_memory(self):
            return "pinned"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(getattr(torch, "accelerator", torch.cuda), "is_available", lambda: True)
    loader = DataLoader([Pinnable()], collate_fn=list, pin_memory=True)
    assert next(Once(loader)) == next(iter(loader)) == ["pinned"], "torch has changed _pin_memory"


def test_the_function_that_rebuilds_a_tensor_is_where_it_was():
    reductions = torch.multiprocessing.reductions
    assert hasattr(reductions, private.REBUILD_FROM_DESCRIPTOR), (
        "torch has moved rebuild_storage_fd"
    )


@needs_fork
def test_a_workers_seed_can_be_replaced():
    get_info = torch.utils.data.get_worker_info
    loader = DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: private.replace_worker_seed(get_info(), lambda: 7),
        collate_fn=lambda _: get_info().seed,
    )
    assert list(loader) == [7], "torch has changed WorkerInfo.seed"


@needs_fork
def test_a_workers_dataset_can_be_replaced():
    get_info = torch.utils.data.get_worker_info
    loader = DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: private.replace_worker_dataset(get_info(), "other"),
        collate_fn=lambda _: get_info().dataset,
    )
    assert list(loader) == ["other"], "torch has changed WorkerInfo.dataset"


def test_the_storage_loader_is_where_it_was():
    moved = f"torch {torch.__version__} has moved"
    assert b"_load_from_bytes" in pickle.dumps(torch.ones(1)), f"{moved} storage._load_from_bytes"


@posix_only("torch's RPC")
def test_the_rpc_agents_flag_is_where_it_was():
    moved, flag = f"torch {torch.__version__} has moved", "_is_current_rpc_agent_set"
    assert hasattr(importlib.import_module("torch.distributed.rpc"), flag), f"{moved} rpc.{flag}"
    assert not private.is_rpc_running()


def test_the_process_groups_store_is_where_it_was():
    with pytest.raises((ValueError, RuntimeError), match="process group has not been initialized"):
        private.process_group_store()
