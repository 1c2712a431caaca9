"""Whatever state a dataset keeps around its reads, overlap changes none of its samples."""

import io
import random
import textwrap
import time

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

import lazyres
from tests.support import PICKLING, QUICKEST, epoch, loader

pytestmark = pytest.mark.versions

SIZE = 24

SOURCE = """
class Transform:
    def __init__(self):
        self.flip, self.params, self.rng = False, {{}}, random.Random(1)

    def randomize(self, value):
        self.flip = value

    def __call__(self):
        return self.flip


class Slotted:
    __slots__ = ("value",)

    def __call__(self):
        return self.value


SHARED = Transform()


class Generated:
    store = lazyres.object_store(lambda self: self.folder)
    records = lazyres.LazyResource(lambda self: open(self.folder + "/records", "rb"))
    torch = lazyres.LazyResource(lambda self: torch.Generator())

    def __init__(self, folder):
        self.folder = folder
        self.steps, self.slotted = [Transform(), Transform()], Slotted()
        self.label, self.total, self.count, self.params, self.cache = None, 0, 0, {{"a": 0}}, {{}}
        self.key = self.shard = self.other_key = self.index = self.rows = self.table = None
        self.row, self.boxes, self.pair = np.zeros(3), [], [0, 0]
        self.buffer = io.BytesIO(bytes(range(256)))
        self.numpy = np.random.default_rng(2)

    def __len__(self):
        return {size}

    def read(self, value):
        self.store["records"]
        return value

    def pause(self, i):
        with lazyres.waiting():
            time.sleep(i * 7 % 4 / 4000)

    def open_shard(self, key):
        self.key = key
        self.shard = self.read(key * 100)

    def __getitem__(self, i):
        out = [i]
{body}
        return out
"""

#: What a sample sets, with VALUE for a small number, and how it later reads that back.
HABITS = [
    ("self.label = VALUE", "self.label"),
    ("self.label = VALUE or None", "self.label"),
    ("self.late = [VALUE]", "self.late"),
    ("setattr(self, 'dy' + 'namic'[i * 0 :], VALUE)", "getattr(self, 'dy' + 'namic'[i * 0 :])"),
    ("self.total = VALUE\nself.total += self.read(1)", "self.total"),
    ("self.params['a'] = VALUE", "self.params['a']"),
    ("self.params.update(b=VALUE)", "self.params['b']"),
    ("params = self.params\nparams.update(c=VALUE)", "self.params['c']"),
    ("self.steps[0].randomize(VALUE > 0)", "self.steps[0]()"),
    ("self.steps[1].params = {'angle': VALUE}", "self.steps[1].params['angle']"),
    (
        "self.steps[0].params.clear()\nif VALUE:\n    self.steps[0].params['crop'] = i",
        "self.steps[0].params.get('crop')",
    ),
    ("SHARED.randomize(VALUE)", "SHARED()"),
    ("self.slotted.value = VALUE", "self.slotted()"),
    ("self.records.seek(VALUE)", "self.records.read(1)"),
    ("self.records.seek(i)", "self.records.read(1)"),
    ("self.buffer.seek(VALUE)", "self.buffer.read(2)"),
    ("random.seed(VALUE)", "random.random()"),
    ("np.random.seed(VALUE)", "np.random.rand()"),
    ("self.steps[0].rng.seed(VALUE)", "self.steps[0].rng.random()"),
    ("self.numpy = np.random.default_rng(VALUE)", "self.numpy.random()"),
    ("self.torch.manual_seed(VALUE)", "torch.rand((), generator=self.torch).item()"),
    ("key = VALUE\nif key != self.key:\n    self.open_shard(key)", "self.shard"),
    (
        "if self.other_key != VALUE:\n    self.index = self.read(VALUE)\n"
        "    self.rows = self.read(-(VALUE))\n    self.other_key = VALUE",
        "(self.index, self.rows)",
    ),
    (
        "if self.table is None:\n    self.table = []\n    for row in range(3):\n"
        "        self.table.append(self.read(row))",
        "list(self.table)",
    ),
    ("if i % 5 not in self.cache:\n    self.cache[i % 5] = self.read(i % 5)", "self.cache[i % 5]"),
    ("self.steps[1].rng = random.Random(VALUE)", "self.steps[1].rng.random()"),
    ("self.row[:] = VALUE", "self.row.tolist()"),
    ("self.boxes.clear()\nself.boxes.append(VALUE)", "list(self.boxes)"),
    ("self.pair[0] = VALUE", "self.pair[0]"),
    ("self.count += 1", "self.count > 0"),
]
VALUES = ["i % 2", "i % 3", "i // 8", "i", "(i == 5) * 1"]
WAITS = ["self.read(0)", "self.pause(i)", "if i % 3:\n    self.pause(i)"]


@st.composite
def bodies(draw):
    """Some habits, each set before it is read, in any order and with waits in between."""
    habits = draw(st.lists(st.sampled_from(HABITS), min_size=1, max_size=4))
    lines = draw(st.lists(st.sampled_from(WAITS), min_size=1, max_size=3))
    for setting, reading in habits:
        first = draw(st.integers(0, len(lines)))
        lines.insert(first, setting.replace("VALUE", draw(st.sampled_from(VALUES))))
        lines.insert(draw(st.integers(first + 1, len(lines))), f"out.append({reading})")
    return "\n".join(lines)


def make(body, folder):
    names = {"io": io, "np": np, "random": random, "time": time, "torch": torch}
    names |= {"__name__": "generated", "lazyres": lazyres}
    exec(SOURCE.format(size=SIZE, body=textwrap.indent(body, " " * 8)), names)
    return names["Generated"](str(folder))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    (folder / "records").write_bytes(bytes(range(256)))
    return folder


def compare(body, folder, order, concurrency, in_parts=False, **options):
    alone = make(body, folder)
    expected = [alone[i % SIZE] for i in order]
    dataset = make(body, folder)
    if in_parts:  # which share a transform
        dataset = data.ConcatDataset([dataset, *(type(dataset)(str(folder)) for _ in range(9))])
    else:
        order = [i % SIZE for i in order]
    if options["kind"] is lazyres.DataLoader:
        options["concurrency"] = concurrency
    else:
        dataset = lazyres.Concurrent(dataset, concurrency)
    batches = loader(dataset, batch_size=8, sampler=order, **options)
    assert epoch(batches) == expected
    assert epoch(batches) == expected


@pytest.mark.filterwarnings("ignore:Samples wait one at a time")
@pytest.mark.parametrize(
    "setting",
    [
        "self.params.update(a=i % 3)",
        "self.params.update({'a': i % 3})",
        "for name in ['a']:\n    self.params[name] = i % 3",
        "params = self.params\nparams.update(a=i % 3)",
        "dict.update(self.params, a=i % 3)",
        "self.params['A'.lower()] = i % 3",
    ],
)
def test_a_key_that_is_set_to_its_old_value_holds_beside_a_cache(folder, setting):
    reading = "if i % 3:\n    self.pause(i)\nout.append(self.params['a'])"
    cache = "if self.key != i % 3:\n    self.open_shard(i % 3)\nout.append(self.shard)"
    body = "\n".join([setting, reading, cache])
    for seed in range(6):
        order = random.Random(seed).sample(range(SIZE), SIZE)
        compare(body, folder, order, "auto", workers=0, kind=lazyres.DataLoader)


@pytest.mark.filterwarnings("ignore:Samples wait one at a time")
@pytest.mark.parametrize(
    ("before", "filling", "after"),
    [
        ("params = self.params", "params.update(a=i % 3)", "out.append(params['a'])"),
        ("label = {'label': i}['label']", "self.row[:] = i % 3", "self.label = label"),
        ("self.params.get('size')", "self.row[:] = i % 3", "self.params['a'] = i"),
        ("dict.update(self.params, a=i % 2)", "self.row[:] = i % 3", "out += self.params.values()"),
    ],
)
def test_a_cache_that_is_filled_in_place_matches_its_key(folder, before, filling, after):
    cache = f"if self.key != i % 3:\n    {filling}\n    self.key = i % 3"
    body = "\n".join([before, "self.pause(i)", cache, after, "out.append(self.row.tolist())"])
    for seed in range(6):
        order = random.Random(seed).sample(range(SIZE), SIZE)
        compare(body, folder, order, "auto", workers=0, kind=lazyres.DataLoader)


@pytest.mark.parametrize("mode", ["w", "a", "x"])
def test_a_log_beside_a_seek_keeps_every_line(folder, tmp_path, mode):
    body = "self.buffer.seek(i)\nprint(i, file=self.log)\nself.pause(i)\nprint(i, file=self.log)"
    dataset = make(body, folder)
    with open(tmp_path / "log", mode) as dataset.log:
        epoch(loader(dataset, workers=0, kind=lazyres.DataLoader, concurrency=8))
    lines = (tmp_path / "log").read_text().split()
    assert sorted(map(int, lines)) == sorted([*range(SIZE)] * 2)


ORDERS = st.one_of(st.just(range(2 * SIZE)), st.permutations(range(2 * SIZE)))
CONCURRENCIES = st.sampled_from([2, 3, 16, "auto", 1])
KINDS = st.sampled_from([lazyres.DataLoader, data.DataLoader])


@pytest.mark.filterwarnings("ignore:Samples wait one at a time")
@settings(max_examples=100, phases=[Phase.generate])
@given(bodies(), ORDERS, CONCURRENCIES, st.booleans(), KINDS)
def test_samples_equal_the_unwrapped_datasets(folder, body, order, concurrency, in_parts, kind):
    compare(body, folder, order, concurrency, in_parts, workers=0, kind=kind)


@pytest.mark.filterwarnings("ignore:Samples wait one at a time")
@settings(max_examples=8, phases=[Phase.generate])
@given(bodies(), ORDERS, CONCURRENCIES, st.sampled_from([QUICKEST, PICKLING]), st.integers(1, 3))
def test_they_do_in_workers_too(folder, body, order, concurrency, method, workers):
    options = {"method": method, "workers": workers, "persistent_workers": True}
    compare(body, folder, order, concurrency, kind=lazyres.DataLoader, **options)
