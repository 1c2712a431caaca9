import collections
import functools
import os
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import lazyres
from tests.support import QUICKEST, available, epoch, loader, not_under_wine
from tests.support.samples import Function, wait

pytestmark = pytest.mark.versions

NAMED = random.Random(1)
STAND_IN = lazyres.per_worker(lambda: np.random.default_rng(2))


class Slotted:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.RandomState(np.random.PCG64(3))


class Everywhere(lazyres.LazyDataset):
    """A generator of each kind, in each place where one can be."""

    of_class = np.random.RandomState(4)
    field = lazyres.LazyResource(lambda self: np.random.default_rng(5))
    of_thread = lazyres.LazyResource(lambda self: random.Random(6), per="thread")

    pooled = lazyres.pool(lambda self, key: random.Random(7))

    def __init__(self):
        self.own = self.alias = random.Random(8)
        self.deep = {"a": [(Slotted(),)], 7: collections.deque([np.random.default_rng(9)])}
        self.table = [{"label": i} for i in range(2000)]
        self.many = [None] * 1000 + [random.Random(10) for _ in range(30)]
        self.bound = random.Random(11).random
        self.partial = functools.partial(np.random.Generator.random, np.random.default_rng(12))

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
    batches = loader(lazyres.Concurrent(dataset, concurrency), method, **options)
    return epoch(batches) + epoch(batches)


def test_no_draw_repeats_and_a_seed_gives_the_same_at_any_concurrency(quick_start_method):
    samples = two_epochs(Everywhere(), 1)
    numbers = [number for sample in samples for number in sample]
    assert len(set(numbers)) == len(numbers)
    assert samples == two_epochs(Everywhere(), "auto", quick_start_method, kind=lazyres.DataLoader)


def test_the_callers_generators_are_left_as_they_were():
    dataset = Everywhere()
    assert two_epochs(dataset, 1, workers=0) == two_epochs(dataset, 8, workers=0)
    assert lazyres.Concurrent(dataset)[0][0] != Everywhere()[0][0]
    assert dataset.own.random() == Everywhere().own.random()


def test_generators_in_closures_and_replaced_ones_are_found():
    generator = torch.Generator()
    inner = Function(lambda _: (torch.randint(2**60, (), generator=generator).item(), own()), 4)

    def own():
        return inner.rng.random()

    batches = loader(lazyres.Concurrent(Subset(inner, range(4))), workers=0)
    samples = []
    for _ in range(2):
        inner.rng, _ = random.Random(0), generator.manual_seed(0)
        samples += epoch(batches)
    assert len({number for sample in samples for number in sample}) == 16


@pytest.mark.parametrize("kind", [DataLoader, lazyres.DataLoader])
@not_under_wine("pydantic does not load")
def test_albumentations_flips_are_independent_and_differ_between_workers_and_epochs(kind):
    import albumentations as a

    steps = [a.Compose([a.HorizontalFlip()], seed=2), a.Compose([a.VerticalFlip()], seed=3)]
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


def is_reseeded(held, generator):
    """Whether samples draw from their own state of a generator that the dataset has in `held`."""
    before = generator.getstate()
    states = []
    reference = weakref.ref(generator)  # which no search follows
    dataset = Function(lambda _: states.append(reference().getstate()))
    dataset.held = held
    lazyres.Concurrent(dataset).__getitems__([0, 1])
    return states != [before, before]


def test_tables_are_not_searched_to_their_end_but_lists_of_datasets_are():
    generator = random.Random()
    videos = [[{"boxes": [frame]} for frame in range(100)] for _ in range(40)]
    assert is_reseeded([*videos[:31], generator], generator)
    assert not is_reseeded([*videos, generator], generator)
    assert is_reseeded([*[0] * 1000, generator], generator)
    assert not is_reseeded([*[0] * 2000, generator], generator)
    parts = [Function(int) for _ in range(2000)]
    parts[-1].rng = generator
    assert is_reseeded(parts, generator)


def test_a_generator_is_found_wherever_check_finds_it(monkeypatch):
    generator = random.Random()
    assert is_reseeded(collections.defaultdict(lambda: generator.random()), generator)

    installed = types.ModuleType("installed_dataset")
    installed.__file__ = os.path.join("site-packages", "installed_dataset.py")
    monkeypatch.setitem(sys.modules, installed.__name__, installed)
    vars(installed).update(Dataset=Dataset, RNG=generator)
    exec("class Noise(Dataset):\n def __getitem__(self, i): return RNG.random()", vars(installed))
    assert is_reseeded(installed.Noise(), generator)


def test_reseed_false_leaves_each_worker_its_copies():
    dataset = lazyres.Concurrent(Twins(), 1, reseed=False)
    samples = epoch(loader(dataset, kind=lazyres.DataLoader))
    assert samples[:4] == samples[4:8]


class Twins(lazyres.LazyDataset):
    """Two pairs of generators with one seed, as for an image and its mask."""

    for_image = lazyres.LazyResource(lambda self: np.random.default_rng(7))
    for_mask = lazyres.LazyResource(lambda self: np.random.default_rng(7))

    def __init__(self):
        self.pair = [random.Random(7), random.Random(7)]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        image = self.for_image.random(), self.pair[0].random()
        wait()
        return image, (self.for_mask.random(), self.pair[1].random())


@pytest.mark.parametrize(
    "options", [{}, {"concurrency": "auto"}, {"seed": 0}, {"max_failures": 1}], ids=str
)
def test_generators_in_one_state_stay_in_step_and_never_repeat(quick_start_method, options):
    batches = loader(Twins(), quick_start_method, kind=lazyres.DataLoader, **options)
    images, masks = zip(*epoch(batches), *epoch(batches), strict=True)
    assert images == masks
    assert len({number for image in images for number in image}) == 64


class Masking:
    def __init__(self):
        self.rng = torch.Generator()

    def __call__(self, samples):
        return [(sample, int(torch.randint(2**60, (), generator=self.rng))) for sample in samples]


@pytest.mark.parametrize("options", [{}, {"concurrency": 4}], ids=str)
def test_the_loader_alone_repeats_no_generator_of_the_dataset_or_collate_fn(start_method, options):
    options = {"kind": lazyres.DataLoader, "collate_fn": Masking(), **options}
    batches = loader(Everywhere(), start_method, **options)
    numbers = [n for _ in range(2) for sample, mask in epoch(batches) for n in (*sample, mask)]
    assert len(set(numbers)) == len(numbers)


def test_the_loader_alone_leaves_global_draws_and_worker_init_fns_seeds_as_they_were():
    def init(number):
        get_worker_info().dataset.rng.seed(number)

    def run(kind):
        torch.manual_seed(0)
        dataset = Function(lambda _: (dataset.rng.random(), torch.rand(()).item()), 8)
        dataset.rng = random.Random()
        return epoch(loader(dataset, available("fork"), kind=kind, worker_init_fn=init))

    assert run(lazyres.DataLoader) == run(DataLoader)


class Noise(IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return (self.rng.choice(range(2**60)) for _ in range(8))


class ShuffledThenDivided(IterableDataset):
    def __init__(self):
        self.rng, self.transform = random.Random(1), Masking()

    def __iter__(self):
        worker = get_worker_info()
        keys = self.rng.sample(range(32), 32)
        return iter(self.transform(keys[worker.id :: worker.num_workers]))


def test_a_streams_generators_do_not_repeat_unless_its_workers_must_agree(quick_start_method):
    assert len(set(epoch(loader(Noise(), quick_start_method, kind=lazyres.DataLoader)))) == 16
    batches = loader(ShuffledThenDivided(), quick_start_method, kind=lazyres.DataLoader)
    keys, draws = zip(*epoch(batches), strict=True)
    assert (sorted(keys), len(set(draws))) == (list(range(32)), 32)


def test_a_datasets_own_attributes_of_the_same_names_stay_visible():
    inner = Function(int)
    inner.reseed, inner.max_bytes = "mine", 3
    wrapped = lazyres.Concurrent(inner, reseed=True)
    assert (wrapped.reseed, wrapped.max_bytes) == ("mine", 3)


@pytest.fixture
def gpus_generator(monkeypatch):
    """A CPU generator stands in for a GPU's. `tests/test_cuda.py` has the real one."""
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", generator.manual_seed)


def draw_on_gpu():
    """Not through a closure, where lazyres would take it for a generator that the dataset holds."""
    return torch.rand((), generator=torch.cuda.default_generators[0]).item()


def test_reseeding_around_a_wait_holds_for_a_gpus_generator(gpus_generator):
    def load(index):
        torch.manual_seed(index)
        wait()
        return draw_on_gpu()

    expected = [load(index) for index in range(16)]
    assert lazyres.Concurrent(Function(load)).__getitems__(range(16)) == expected


def test_other_samples_do_not_put_a_gpus_generator_back(gpus_generator):
    def load(index):
        wait()
        return draw_on_gpu()

    torch.manual_seed(0)
    dataset = lazyres.Concurrent(Function(load))
    draws = [draw for _ in range(2) for draw in dataset.__getitems__(range(16))]
    assert len(set(draws)) == 32
