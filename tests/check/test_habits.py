"""Common ways to split, seed and reopen by hand: the sound ones pass, and the others are found."""

import itertools
import random

import numpy as np
import pytest
from torch.utils.data import ChainDataset, get_worker_info

import lazyres
from tests.support import epoch, loader
from tests.support.check import (
    Holder,
    Stream,
    found,
    needs_forking_check,
    paste,
    reading,
    says_none_is_known,
)

pytestmark = needs_forking_check

DUPLICATES = [("duplicate-samples", "dataset")]


def check(dataset, **options):
    return lazyres.check(loader(dataset, **options))


def split(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


def test_chain_of_streams_without_lengths_passes():
    parts = [reading(lambda self: split(range(9))), reading(lambda self: split(range(9, 30)))]
    assert check(ChainDataset(parts)).findings == []


class Sharded(Stream):
    def __iter__(self):
        return lazyres.shard(self.items)


def test_chain_with_one_split_stream_is_found_and_not_split_twice():
    whole = reading(lambda self: range(1000, 1000 + self.count), count=600)
    (finding,) = check(ChainDataset([whole, Sharded(range(40))])).findings
    assert finding.code == "duplicate-samples"
    assert says_none_is_known(finding.fix)
    whole.count = 40
    assert found(check(ChainDataset([Sharded(range(40)), whole]))) == DUPLICATES


def test_shuffle_before_a_split_by_hand_must_be_alike_in_all_workers():
    def items(self):
        return split((self.rng or random).sample(range(200), 200))

    assert check(reading(items, rng=random.Random(0))).findings == []
    assert found(check(reading(items, rng=None))) == DUPLICATES


def test_shares_that_are_padded_to_one_length_pass():
    padded = reading(lambda self: split([*range(9), 0] if get_worker_info() else range(9)))
    assert check(padded).findings == []


def test_fix_for_an_unsplit_stream_does_not_guess_whether_ranks_have_split_it(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = reading(lambda self: range(1, 40, 2))
    (finding,) = check(dataset).findings
    paste(finding.fix, dataset=dataset, Stream=Stream)
    with pytest.raises(ValueError, match="needs both rank= and world_size="):
        epoch(loader(dataset))
    assert "0 and 1 if each rank has its own data" in finding.fix.replace("\n# ", " ")
    filled = finding.fix.replace("__iter__())", "__iter__(), rank=0, world_size=1)")
    paste(filled, dataset=dataset, Stream=Stream)
    assert sorted(epoch(loader(dataset))) == list(range(1, 40, 2))


def test_map_style_dataset_that_reads_in_order_is_found():
    dataset = reading(lambda self, i: next(self.rows), rows=itertools.count())
    assert len(set(epoch(loader(dataset)))) < len(dataset)
    assert found(check(dataset)) == DUPLICATES


def test_worker_init_fn_that_gives_all_workers_one_seed_is_found():
    def seed_and_draw(self, index):
        np.random.seed(index)
        return np.random.rand()

    noisy = reading(lambda self, i: np.random.rand())
    seeds_itself = reading(seed_and_draw)
    alike = {"worker_init_fn": lambda number: np.random.seed(42)}
    assert found(check(noisy, **alike)) == [("repeated-randomness", "loader.worker_init_fn")]
    assert check(seeds_itself, **alike).findings == []
    assert check(noisy, worker_init_fn=lambda number: random.seed(42)).findings == []
    assert check(noisy, worker_init_fn=np.random.seed).findings == []


class Reopens(Holder):
    def open(self):
        if self.always:
            self.file = self.path.open("rb")

    def __getitem__(self, index):
        self.file.seek(index * 500)
        return self.file.read(4)


@pytest.mark.parametrize("always", [True, False])
def test_file_that_worker_init_fn_reopens_is_not_shared(data_file, always):
    with data_file.open("rb") as file:
        dataset = Reopens(file=file, path=data_file, always=always)
        report = check(dataset, worker_init_fn=lambda _: get_worker_info().dataset.open())
    assert [code for code, _ in found(report)] == ([] if always else ["shared-handle"])


def test_fix_that_would_make_a_streams_header_a_sample_is_withheld(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("".join(f"{i}\n" for i in ["header", *range(999)]))
    with path.open() as file:
        file.readline()
        (finding,) = check(reading(lambda self: self.file, file=file)).findings
    assert says_none_is_known(finding.fix)
    assert "item 0 differs" in finding.fix.replace("\n#", "")
