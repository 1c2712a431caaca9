"""A dataset that holds generators in each place where lazyres finds them. Never edit it.

A generator's seed comes from its path in the dataset, so the recorded draws pin how paths are
spelt. No two generators start in the same state, since those would stay in step.
"""

import functools
import random

import numpy as np
import torch

import lazyres

GLOBAL = random.Random()


def seed_globals():
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    GLOBAL.seed(4)
    Held.on_class.seed(5)


def draw(generator):
    """A whole number, which is the same under every version of Python, NumPy and torch."""
    if isinstance(generator, torch.Generator):
        return int(torch.rand((), generator=generator).item() * 10_000)
    return int(generator.random() * 10_000)


def closure_over(generator):
    def transform():
        return draw(generator)

    return transform


class Transform:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return draw(self.generator)


class SlottedTransform:
    __slots__ = ("generator",)
    __init__ = Transform.__init__
    __call__ = Transform.__call__


class Held(lazyres.LazyDataset):
    on_class = random.Random()

    def __init__(self):
        self.python = random.Random(10)
        self.numpy = np.random.default_rng(11)
        self.legacy = np.random.RandomState(12)
        self.torch = torch.Generator().manual_seed(13)
        self.list = [random.Random(14), np.random.Generator(np.random.Philox(15))]
        self.dict = {"name": random.Random(16), 7: np.random.default_rng(17)}
        self.table = [None] * 40 + [random.Random(18)]
        self.transforms = (
            Transform(np.random.default_rng(19)),
            Transform(self.python),  # a second path to one generator
            SlottedTransform(random.Random(20)),
            Transform(random.Random(21)).__call__,
            functools.partial(draw, random.Random(22)),
        )

    def __reduce__(self):
        return Held, ()  # torch cannot send a `torch.Generator` to a spawned worker

    @lazyres.resource
    def field(self):
        return np.random.default_rng(23)

    @lazyres.resource
    def built_transform(self):
        return closure_over(random.Random(24))

    @lazyres.pool
    def pooled(self, key):
        return random.Random(25)

    def __len__(self):
        return 12

    def __getitem__(self, i):
        before = [draw(self.python), draw(self.numpy), draw(random)]
        with lazyres.waiting():
            pass
        generators = [random, np.random, torch.default_generator, GLOBAL, self.on_class]
        generators += [self.python, self.numpy, self.legacy, self.torch, self.field]
        generators += [*self.list, *self.dict.values(), self.table[-1]]
        after = [draw(generator) for generator in generators]
        after += [transform() for transform in (*self.transforms, self.built_transform)]
        with self.pooled("key") as generator:
            after.append(draw(generator))
        return [i, *before, *after]
