import pickle

import pytest

import lazyres
from tests.adopt.shapes import Rows
from tests.support import loader


class Holds(Rows):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def travelled(dataset):
    return pickle.loads(pickle.dumps(dataset))


def error_in_a_worker(dataset, index):
    batches = iter(loader(dataset, workers=1, sampler=[index]))
    with pytest.raises(Exception) as caught:  # noqa: PT011
        next(batches)
    assert list(batches) == []  # ends the worker
    return caught.value


def builds(dataset):
    return {name: stats.builds for name, stats in lazyres.stats(dataset).items()}
