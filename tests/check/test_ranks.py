"""`check` on two real ranks: a stream that both repeat is a finding, and no divided one is."""

import random

import pytest
import torch
from torch.utils.data import get_worker_info

import lazyres
from lazyres._check.rules import duplicates
from tests.released.loaders import in_two_ranks
from tests.support import loader
from tests.support.check import Stream, found, needs_forking_check

pytestmark = needs_forking_check


def by_worker(items):
    worker = get_worker_info()
    return items if worker is None else items[worker.id :: worker.num_workers]


def repeated_streams():
    return {
        "by worker": lambda self: by_worker(range(100)),
        "long and augmented": lambda self: ((i, torch.rand(1)) for i in by_worker(range(10**6))),
        "shuffled": lambda self: random.sample(by_worker(range(40)), len(by_worker(range(40)))),
        "told of one rank": lambda self: lazyres.shard(range(100), rank=0, world_size=1),
    }


def divided_streams(rank):
    files = range(100)[rank::2]
    return {
        "shard": lambda self: lazyres.shard(range(100), rank=rank, world_size=2),
        "own files": lambda self: by_worker(files),
        "equal counters": lambda self: by_worker(list(enumerate(files))),
        "noise": lambda self: (torch.rand(2) for _ in range(20)),
    }


def check_streams(rank):
    torch.manual_seed(0)
    reports = {}
    for name, items in (repeated_streams() | divided_streams(rank)).items():
        reports[name] = lazyres.check(loader(Stream(items), "fork"))
    if rank == 0:
        duplicates._WAIT_SECONDS = 0.2  # `timeout` would shorten this too, but also the trials
        reports["alone"] = lazyres.check(loader(Stream(repeated_streams()["by worker"]), "fork"))
    return reports


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return in_two_ranks(check_streams, tmp_path_factory.mktemp("group"))


def test_stream_that_every_rank_repeats_is_a_finding_on_each(ranks):
    for reports in ranks:
        for name in repeated_streams():
            assert found(reports[name]) == [("duplicate-samples", "dataset")], name
            assert "All 2 ranks" in reports[name].findings[0].message


def test_stream_that_is_divided_among_ranks_has_no_finding(ranks):
    for reports in ranks:
        for name in divided_streams(0):
            assert reports[name].findings == [], name
        assert not any("ranks" in note for note in reports["shard"].notes)


def test_rank_that_checks_alone_gets_a_note_and_does_not_hang(ranks):
    report = ranks[0]["alone"]
    assert report.ok
    assert "not compared between ranks" in report.notes[-1]
