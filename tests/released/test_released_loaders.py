"""A run that fd0c03f began goes on with the batches that fd0c03f would have given."""

import json
import pickle
from pathlib import Path

import pytest

from tests.released import loaders
from tests.support import QUICKEST, available

pytestmark = pytest.mark.versions

DATA = Path(__file__).parent / "data" / "fd0c03f"
MOMENTS = ("mid-epoch", "last batch", "between epochs")


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def samples(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("method", [None, "fork", "forkserver"])
@pytest.mark.parametrize("seeding", loaders.SEEDINGS)
def test_held_generators_give_the_released_draws(seeding, method):
    workers = 2 if method else 0
    batches = loaders.held_batches(seeding, workers, available(method))
    assert batches == recorded("held-batches")[f"{seeding} {workers}"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("order", loaders.ORDERS)
def test_saved_state_is_followed_by_the_released_batches(order, moment, workers):
    saved = recorded("states")[order][moment]
    loader = loaders.seeded_loader(order, workers=workers, method=QUICKEST)
    loader.load_state_dict(saved["state"])
    assert [list(loader), list(loader)] == saved["epochs"]


@pytest.mark.parametrize("name", ["loader", "loader-mid-epoch"])
def test_pickled_loader_goes_on_where_it_was(name):
    rest, next_epoch = recorded("states")["shuffle"]["mid-epoch"]["epochs"]
    loader = pickle.loads((DATA / f"{name}.pkl").read_bytes())
    assert loader.epoch == 1
    skipped = 2 if name == "loader" else 0  # that one was pickled at the epoch's start
    assert list(loader)[skipped:] == rest
    assert list(loader) == next_epoch
    assert loader.stats().samples == 24
    assert loader.state_dict()["epoch"] == 3


def resume_on_rank(rank):
    saved = recorded("states-of-ranks")[rank]
    epochs = {}
    for order, moments in saved.items():
        for moment, record in moments.items():
            loader = loaders.seeded_loader(order, rank)
            loader.load_state_dict(record["state"])
            epochs[order, moment] = [list(loader), list(loader)]
    return epochs


def test_state_saved_in_a_process_group_finishes_its_epoch_in_the_saved_order(tmp_path):
    ranks = loaders.in_two_ranks(resume_on_rank, tmp_path)
    for epochs, saved in zip(ranks, recorded("states-of-ranks"), strict=True):
        for moment in MOMENTS:
            assert epochs["distributed", moment] == saved["distributed"][moment]["epochs"]
        # Under shuffle=True the release gave each rank all samples, so only this epoch is pinned.
        rest = samples(saved["shuffle"]["mid-epoch"]["epochs"][0])
        assert samples(epochs["shuffle", "mid-epoch"][0]) == rest
        assert epochs["shuffle", "last batch"][0] == []
