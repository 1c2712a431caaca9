import copy
import io
import itertools
import json
import pickle
import pickletools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import lazyres
from tests.support import WINDOWS, epoch, loader
from tests.support.samples import Function, draws, seed_all, wait
from tests.support.streams import Numbers

pytestmark = pytest.mark.versions

STORED = Path(__file__).with_name("state-1.json")


class Augmented(lazyres.LazyDataset):
    client = lazyres.LazyResource(lambda self: draws())  # built by a worker's first sample

    def __init__(self, size=23):
        self.size, self.rng = size, np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert self.client
        wait()
        return int(index), *draws(), self.rng.random()


class Shuffling:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (random.randrange(self.size) for _ in range(self.size))


class Buckets:
    """A batch sampler with uneven batches, a generator, and one list that it fills again."""

    def __init__(self, size):
        self.size, self.generator = size, np.random.default_rng()

    def __iter__(self):
        batch = []
        for index in self.generator.permutation(self.size):
            batch.append(index)
            if np.random.rand() < 0.3:
                yield batch
                batch.clear()


SAMPLERS = {
    "in order": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "with a generator": lambda n: {"shuffle": True, "generator": torch.Generator()},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), 2 * n)},
    "with replacement": lambda n: {"sampler": data.RandomSampler(range(n), replacement=True)},
    "the user's": lambda n: {"sampler": Shuffling(n)},
    "one rank": lambda n: {"sampler": data.DistributedSampler(range(n), 3, 2)},
    "buckets": lambda n: {"batch_sampler": Buckets(n), "batch_size": 1, "drop_last": False},
}


def seeded(dataset=None, concurrency=None, workers=0, seed=0, **options):
    dataset = Augmented() if dataset is None else dataset
    dataset = lazyres.Concurrent(dataset, concurrency) if concurrency else dataset
    return loader(dataset, workers=workers, kind=lazyres.DataLoader, seed=seed, **options)


def stored(state):
    torch.save(json.loads(json.dumps(state)), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


ways = st.fixed_dictionaries(
    {
        "workers": st.sampled_from([0, 0, 0, 1, 2]),
        "concurrency": st.sampled_from([None, 3, "auto"]),
        "batch_size": st.integers(1, 7),
    }
)


@settings(max_examples=5 if WINDOWS else 40)  # a spawned worker takes seconds to start
@given(
    st.sampled_from(list(SAMPLERS)),
    st.integers(1, 20),
    st.booleans(),
    ways,
    st.lists(st.tuples(st.sampled_from([0, 1, 2, 5, "last", "ended"]), ways), max_size=3),
)
def test_an_interrupted_run_equals_an_uninterrupted_one(sampler, size, drop_last, first, stops):
    def build(way):
        if drop_last:  # what is dropped depends on the batch size
            way = {**way, "batch_size": first["batch_size"]}
        seed_all(random.SystemRandom().getrandbits(32))
        return seeded(Augmented(size), **{**way, "drop_last": drop_last, **SAMPLERS[sampler](size)})

    whole = build({**first, "workers": 0, "concurrency": None})
    expected = [epoch(whole) for _ in range(4)]
    got, batches = [[] for _ in expected], build(first)
    for stop, way in stops:
        number, iterator = batches.epoch, iter(batches)
        if stop == "last":
            while len(got[number]) < len(expected[number]):
                got[number] += next(iterator)
        else:
            for batch in itertools.islice(iterator, None if stop == "ended" else stop):
                got[number] += batch
        state, batches = batches.state_dict(), build(way)
        del iterator
        batches.load_state_dict(stored(state))
        assert batches.state_dict() == state
    for number in range(batches.epoch, 4):
        batches.set_epoch(number)
        got[number] += epoch(batches)
    assert got == expected
    numbers = [sample[1] for samples in got for sample in samples]
    assert len(set(numbers)) == len(numbers), "epochs, and repeats of an index, draw anew"


def test_draws_do_not_depend_on_the_start_method_or_persistence(start_method):
    plain = seeded(shuffle=True)
    other = seeded(None, "auto", 2, shuffle=True, method=start_method, persistent_workers=True)
    assert [epoch(other), epoch(other)] == [epoch(plain), epoch(plain)]
    other.set_epoch(0)
    plain.set_epoch(0)
    next(iter(other))
    other.load_state_dict(other.state_dict())
    assert epoch(other) == epoch(plain)[4:]


def test_all_of_the_stock_loaders_arguments_may_go_by_position():
    batches = lazyres.DataLoader(range(5), 2, False, None, None, 0, sum, False, True, seed=0)
    assert list(batches) == [1, 5]


def test_another_seed_gives_another_order_and_other_draws():
    first, second = (epoch(seeded(seed=seed, shuffle=True)) for seed in (0, 1))
    assert [sample[0] for sample in first] != [sample[0] for sample in second]
    assert not set(first) & set(second)


@pytest.mark.parametrize(("concurrency", "workers"), [(None, 0), (4, 0), (4, 1)])
def test_the_training_loops_generators_are_left_alone(concurrency, workers):
    seed_all(5)
    alone = [draws() for _ in range(7)]
    seed_all(5)
    batches = seeded(None, concurrency, workers, shuffle=True, collate_fn=lambda _: draws())
    assert [(batches.state_dict(), draws())[1] for _ in batches] + [draws()] == alone


class Batched(Function):
    def __getitems__(self, indices):
        return {"indices": indices, "drawn": draws()}


@pytest.mark.filterwarnings("ignore:Batched has a __getitems__")
@pytest.mark.parametrize("batch_size", [5, None])
def test_collate_fn_and_a_datasets_own_getitems_repeat_for_a_batch_size(batch_size):
    def run(*how):
        collate = lambda samples: (samples, draws())  # noqa: E731
        return list(seeded(Batched(int), *how, batch_size=batch_size, collate_fn=collate))

    batches = run()
    assert batches == run(2, 2) == run(None, 2)
    assert len({drawn for _, drawn in batches}) == len(batches)
    assert batch_size is None or len({samples["drawn"] for samples, _ in batches}) == len(batches)


def test_a_resumed_epoch_loads_no_earlier_sample():
    loaded = []
    first, second = (seeded(Function(lambda i: loaded.append(i) or i), 4) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    loaded.clear()
    assert epoch(second) == loaded == list(range(4, 24))
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert (len(epoch(second)), second.epoch) == (24, 2)


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("options", [{}, {"workers": 1, "persistent_workers": True}])
def test_a_look_at_one_batch_does_not_use_up_a_loaded_position(steps, options):
    first, second = seeded(shuffle=True), seeded(shuffle=True, **options)
    batches = iter(first)
    list(itertools.islice(batches, steps))
    second.load_state_dict(first.state_dict())
    assert next(iter(second)) == next(iter(second))
    assert second.epoch == 0
    assert list(second) == list(batches)
    assert epoch(second) == epoch(first)


def test_a_loop_of_looks_soon_leaves_a_loaded_position():
    batches = seeded(shuffle=True)
    batches.load_state_dict(batches.state_dict())
    looks = [tuple(next(iter(batches))) for _ in range(8)]
    assert len(set(looks[3:])) == 5


def test_a_look_in_the_middle_of_an_epoch_does_not_spoil_later_states():
    first, second = seeded(shuffle=True), seeded(shuffle=True)
    batches = iter(first)
    next(batches)
    next(iter(first))
    next(batches)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)


@pytest.mark.parametrize("name", ["state_dict", "load_state_dict", "set_epoch", "epoch"])
def test_a_loader_without_a_seed_says_that_it_needs_one(name):
    with pytest.raises(AttributeError, match="seed=0"):
        getattr(lazyres.DataLoader([0]), name)


def test_set_epoch_after_a_break_leaves_the_rest_of_that_epoch_out_of_the_state():
    first, second = seeded(), seeded()
    next(iter(first))
    first.set_epoch(1)
    second.load_state_dict(first.state_dict())
    assert (second.epoch, epoch(second)) == (1, epoch(first))


def test_draws_do_not_depend_on_ranks_under_a_batch_sampler_of_the_users():
    class Batches(data.BatchSampler):
        pass

    samplers = [Batches(data.DistributedSampler(range(23), 2, r), 3, False) for r in (0, 1)]
    shares = [epoch(seeded(batch_sampler=sampler, batch_size=1)) for sampler in samplers]
    assert {*shares[0], *shares[1]} == set(epoch(seeded()))


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("concurrency", [None, 4])
def test_a_batch_sampler_may_yield_iterators(seed, concurrency):
    class Lazy:
        def __iter__(self):
            for start in range(0, 12, 3):
                yield (start + place for place in range(3))

    options = {"seed": seed, "concurrency": concurrency, "collate_fn": list}
    batches = lazyres.DataLoader(range(12), batch_sampler=Lazy(), **options)
    assert list(batches) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]


def test_an_endless_sampler_resumes():
    class Endless:
        def __iter__(self):
            while True:
                yield from torch.randperm(23).tolist()

    first, second = seeded(sampler=Endless()), seeded(sampler=Endless())
    batches = iter(first)
    list(itertools.islice(batches, 80))
    second.load_state_dict(first.state_dict())
    assert list(itertools.islice(second, 9)) == list(itertools.islice(batches, 9))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("counts", [(2, 3, 2), (3, 1, 4), (2, 2, 2)])
def test_the_number_of_ranks_may_change(counts, drop_last):
    def ranks(count):
        samplers = [
            data.DistributedSampler(range(23), count, rank, drop_last=drop_last)
            for rank in range(count)
        ]
        return [seeded(sampler=sampler, batch_size=2) for sampler in samplers]

    (single,) = ranks(1)
    single.set_epoch(3)
    state, got = single.state_dict(), []
    for count, steps in zip(counts, (2, 1, None), strict=True):
        shares = []
        for rank in ranks(count):
            rank.load_state_dict(state)
            shares.append([s for batch in itertools.islice(rank, steps) for s in batch])
        state = rank.state_dict()
        got += itertools.chain(*zip(*shares, strict=True))
    expected = epoch(single)
    assert got[:23] == expected[: len(got)]
    assert 0 <= (23 - len(got) if drop_last else len(got) - 23) < counts[-1]
    assert len(set(got)) == len(got), "a padded sample has draws of its own"


def test_a_samplers_epoch_is_set_unless_the_user_has_set_it():
    sampler, plain = (data.DistributedSampler(range(23), 2, 1) for _ in range(2))
    batches = seeded(sampler=sampler)
    for own, expected in [(None, 0), (None, 1), (70, 70), (None, 3)]:
        if own:
            sampler.set_epoch(own)
        plain.set_epoch(expected)
        assert [sample[0] for sample in epoch(batches)] == list(plain)
    sampler.set_epoch(80)
    iterator, resumed = iter(batches), seeded(sampler=data.DistributedSampler(range(23), 2, 1))
    next(iterator)
    resumed.load_state_dict(batches.state_dict())
    assert list(resumed) == list(iterator)


def test_a_state_of_format_1_goes_on_with_the_recorded_samples():
    recorded = json.loads(STORED.read_text())
    batches = seeded(seed=7, shuffle=True)
    batches.load_state_dict(recorded["state"])
    assert json.loads(json.dumps(epoch(batches))) == recorded["rest"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {**state, "taken": 5}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "epoch"}, "damaged"),
        (lambda state: {**state, "version": 2}, "later version"),
        (lambda state: {"loader": state}, "not the state of"),
        (lambda state: None, "not the state of"),
        (lambda state: seeded(seed=1).state_dict(), "another seed"),
        (lambda state: seeded(Augmented(24)).state_dict(), "another length"),
    ],
)
def test_a_bad_state_is_refused_with_its_cause(change, message):
    batches = seeded()
    with pytest.raises(ValueError, match=message):
        batches.load_state_dict(change(batches.state_dict()))
    assert len(epoch(batches)) == 23


def test_a_state_from_another_sampler_is_refused():
    first, second = seeded(shuffle=True), seeded()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="Use the same sampler"):
        iter(second)


class OwnGenerator:
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(23), 23))


class Counting:
    calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(range(23), 23))


def test_a_long_sampler_that_counts_its_epochs_as_it_ends_gives_no_state():
    class CountingLast(data.Sampler):
        ended = 0

        def __len__(self):
            return 9000

        def __iter__(self):
            yield from random.Random(self.ended).choices(range(23), k=9000)
            self.ended += 1

    with pytest.raises(ValueError, match="does not repeat its order"):
        seeded(sampler=CountingLast()).state_dict()


class InPlace(list):
    def __iter__(self):
        random.shuffle(self)
        return super().__iter__()


@pytest.mark.parametrize(
    "make", [OwnGenerator, Counting, lambda: InPlace(range(23)), lambda: iter(range(23))]
)
def test_a_sampler_that_does_not_repeat_gives_no_state(make):
    batches = seeded(sampler=make())
    with pytest.raises(ValueError, match="does not repeat its order"):
        batches.state_dict()
    assert sorted(sample[0] for sample in epoch(batches)) == list(range(23))


def test_a_stream_loads_but_gives_no_state():
    batches = seeded(Numbers(5))
    assert epoch(batches) == list(range(5))
    with pytest.raises(ValueError, match="stream"):
        batches.state_dict()


def test_thread_workers_say_that_draws_do_not_repeat_and_keep_the_order():
    threads = seeded(workers=2, worker_type="thread", multiprocessing_context=None, shuffle=True)
    with pytest.warns(UserWarning, match="not the samples' draws"):
        assert [s[0] for s in epoch(threads)] == [s[0] for s in epoch(seeded(shuffle=True))]


@pytest.mark.parametrize("concurrency", [None, 4])
def test_worker_info_shows_the_users_dataset(concurrency):
    def init(_):
        assert data.get_worker_info().dataset is batches.dataset
        data.get_worker_info().dataset.load = str

    batches = seeded(Function(int, 3), concurrency, 1, worker_init_fn=init)
    assert epoch(batches) == ["0", "1", "2"]


class Subclass(lazyres.DataLoader):
    def state_dict(self):
        return {"inner": super().state_dict()}


def test_only_a_seed_adds_the_methods_also_to_a_subclass_a_copy_and_a_rebuilt_loader():
    names = ("state_dict", "load_state_dict", "set_epoch", "epoch")
    assert not any(hasattr(lazyres.DataLoader([0]), name) for name in names)
    batches = Subclass(Augmented(), 4, True, collate_fn=list, seed=3)
    assert batches.state_dict()["inner"]["seed"] == 3
    rebuilt = type(batches)(Augmented(), 4, True, collate_fn=list)
    copies = pickle.loads(pickle.dumps(batches)), copy.deepcopy(batches), rebuilt
    assert [epoch(each) for each in copies] == [epoch(batches)] * 3


def test_a_pickled_loader_names_no_module_that_may_move():
    batches = seeded(Function(int), "auto", shuffle=True, max_failures=1)
    iterator = iter(batches)
    next(iterator)
    pickled = pickle.dumps(batches, protocol=2)
    modules = {
        line.split()[0] for op, line, _ in pickletools.genops(pickled) if op.name == "GLOBAL"
    }
    assert {name for name in modules if name.startswith("lazyres.")} == {"lazyres._stored"}
    assert pickle.loads(pickled).state_dict() == batches.state_dict()


def test_a_state_from_another_random_split_is_refused():
    def make(seed):
        train, _ = torch.utils.data.random_split(
            range(40), [32, 8], torch.Generator().manual_seed(seed)
        )
        return lazyres.DataLoader(train, 4, shuffle=True, seed=0)

    state = make(0).state_dict()
    make(0).load_state_dict(state)
    with pytest.raises(ValueError, match="another split"):
        make(1).load_state_dict(state)
