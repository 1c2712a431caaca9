"""Helpers for the tests of `adopt` and `declare`."""

import pickle

import pytest

import lazyres
from tests.support import loader
from tests.support.shapes import Rows


class Holds(Rows):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def travelled(dataset):
    return pickle.loads(pickle.dumps(dataset))


def advised_line(refusal):
    """Return the last line of code that a refusal tells the user to paste."""
    return str(refusal).splitlines()[-1].strip()


def error_in_a_worker(dataset, index):
    batches = iter(loader(dataset, workers=1, sampler=[index]))
    with pytest.raises(Exception) as caught:  # noqa: PT011
        next(batches)
    assert list(batches) == []  # ends the worker
    return caught.value


def builds(dataset):
    return {name: stats.builds for name, stats in lazyres.stats(dataset).items()}
