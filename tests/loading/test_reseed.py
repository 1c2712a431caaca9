import collections
import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import lazyres
from lazyres.loading.generators import find_generators
from tests.helpers import QUICKEST, epoch, loader, not_under_wine
from tests.loading.test_concurrent import Function, wait

NAMED = random.Random(0)
STAND_IN = lazyres.per_worker(lambda: np.random.default_rng(0))


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.RandomState(np.random.PCG64(0))


class Everywhere(lazyres.LazyDataset):
    """A generator of each kind, all with one seed, in each place where one can be."""

    of_class = np.random.RandomState(0)
    field = lazyres.LazyResource(lambda self: np.random.default_rng(0))
    of_thread = lazyres.LazyResource(lambda self: random.Random(0), per="thread")

    pooled = lazyres.pool(lambda self, key: random.Random(0))

    def __init__(self):
        self.own = self.alias = random.Random(0)
        self.deep = {"a": [(Slotted(),)], 7: collections.deque([np.random.default_rng(0)])}
        self.table = [{"label": i} for i in range(2000)]
        self.many = [None] * 1000 + [random.Random(0) for _ in range(30)]
        self.bound = random.Random(0).random
        self.partial = functools.partial(np.random.Generator.random, np.random.default_rng(0))

    def __len__(self):
        return 16

    def draw(self):
        with self.pooled("key") as pooled:
            numbers = pooled.random(), STAND_IN.random()
        return [
            *numbers,
            *(rng.random() for rng in (self.own, self.alias, NAMED, self.of_class, self.many[-1])),
            *(rng.random() for rng in (self.deep["a"][0][0].rng, self.deep[7][0])),
            *(self.bound(), self.partial(), self.field.random(), self.of_thread.random()),
        ]

    def __getitem__(self, index):
        numbers = self.draw() if index % 2 else []
        wait()
        return [*numbers, *self.draw()]


def two_epochs(dataset, concurrency, method=QUICKEST, **options):
    torch.manual_seed(0)
    batches = loader(lazyres.Concurrent(dataset, concurrency, reseed=True), method, **options)
    return epoch(batches) + epoch(batches)


def test_no_draw_repeats_and_a_seed_gives_the_same_at_any_concurrency(quick_start_method):
    samples = two_epochs(Everywhere(), 1)
    numbers = [number for sample in samples for number in sample]
    assert len(set(numbers)) == len(numbers)
    assert samples == two_epochs(Everywhere(), "auto", quick_start_method, kind=lazyres.DataLoader)


def test_the_callers_generators_are_left_as_they_were():
    dataset = Everywhere()
    assert two_epochs(dataset, 1, workers=0) == two_epochs(dataset, 8, workers=0)
    assert lazyres.Concurrent(dataset, reseed=True)[0][0] != random.Random(0).random()
    assert dataset.own.random() == random.Random(0).random()


def test_generators_in_closures_and_replaced_ones_are_found():
    generator = torch.Generator()
    inner = Function(lambda _: (torch.randint(2**60, (), generator=generator).item(), own()), 4)

    def own():
        return inner.rng.random()

    batches = loader(lazyres.Concurrent(Subset(inner, range(4)), reseed=True), workers=0)
    samples = []
    for _ in range(2):
        inner.rng, _ = random.Random(0), generator.manual_seed(0)
        samples += epoch(batches)
    assert len({number for sample in samples for number in sample}) == 16


@pytest.mark.parametrize("kind", [DataLoader, lazyres.DataLoader])
@not_under_wine("pydantic does not load")
def test_albumentations_flips_are_independent_and_differ_between_workers_and_epochs(kind):
    import albumentations as a

    steps = [a.Compose([flip()], seed=1) for flip in (a.HorizontalFlip, a.VerticalFlip)]
    steps.append(a.Compose([a.OneOf([a.GaussNoise(p=1)], p=1)], seed=1))

    def load(index):
        image = np.array([[0, 0], [0, 1]], "f4").repeat(2, 0).repeat(2, 1)
        for step in steps[:2]:
            wait()
            image = step(image=image)["image"]
        noise = steps[2](image=np.full((8, 8, 3), 128, "u1"))["image"]
        return int(image.argmax()), noise.tobytes()

    samples = two_epochs(Function(load, 64), 32, kind=kind)
    corners, noises = zip(*samples, strict=True)
    assert sorted(count > 16 for count in collections.Counter(corners).values()) == [True] * 4
    assert len(set(noises)) == 128
    assert samples == two_epochs(Function(load, 64), 3, kind=kind)


def test_nested_tables_are_not_searched_to_their_end_but_datasets_are():
    videos = [[{"boxes": [frame]} for frame in range(100)] for _ in range(500)]
    assert find_generators(videos)[1] < 10_000
    assert 1000 < find_generators([0] * 10_000)[1] < 2000
    parts = [Function(int) for _ in range(2000)]
    parts[-1].rng = random.Random()
    assert [generator for generator, _ in find_generators(parts)[0]] == [parts[-1].rng]


def test_reseed_inside_another_concurrent_is_inherited_or_warned_of():
    inner = lazyres.Concurrent(Everywhere(), reseed=True)
    assert "reseed=True)" in repr(lazyres.Concurrent(inner)).rpartition("concurrency")[2]
    with pytest.warns(UserWarning, match="outermost"):
        lazyres.Concurrent(Subset(inner, [0, 1])).__getitems__([0, 1])


def test_a_datasets_own_attributes_of_the_same_names_stay_visible():
    inner = Function(int)
    inner.reseed, inner.max_bytes = "mine", 3
    wrapped = lazyres.Concurrent(inner, reseed=True)
    assert (wrapped.reseed, wrapped.max_bytes) == ("mine", 3)
