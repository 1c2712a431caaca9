"""Datasets and tools for the tests of `check`."""

import functools
import gc
import multiprocessing
import os
import random
import textwrap

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

import lazyres
from lazyres._check import checkup
from tests.support import LINUX, linux_only

inspect_only = functools.partial(lazyres.check, start_methods=[])
needs_forking_check = linux_only("a check that forks")
#: A script's line that does what `set_forking(monkeypatch, False)` does in a test.
WITHOUT_FORK = f"import {checkup.__name__} as checkup; checkup.FORKS = False"


def set_forking(monkeypatch, forks):
    """Have `check` fork as on Linux, or work as on Windows and macOS. No public option does."""
    monkeypatch.setattr(checkup, "FORKS", forks)


def under_fork(dataset, **options):
    """The report from forked workers alone, which start quickly."""
    if not LINUX:
        pytest.skip("needs a check that forks")
    return lazyres.check(dataset, **{"start_methods": ["fork"], **options})


class Holder(Dataset):
    """Holds whatever it is given. Its samples come from `read(self, index)`."""

    def __init__(self, read=None, length=20, **attributes):
        self.read = read
        self.length = length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index) if self.read else index


class Stream(IterableDataset):
    """Holds whatever it is given. Its items come from `items(self)`."""

    def __init__(self, items, **attributes):
        self.items = items
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.items(self))


def reading(function, **attributes):
    """A `Holder` of `function(self, index)`, or a `Stream` of `function(self)`."""
    kind = Stream if function.__code__.co_argcount == 1 else Holder
    return kind(function, **attributes)


def forked(dataset, **options):
    """The report on a dataset that holds local functions, which fork does not mind."""
    return under_fork(dataset, ignore=["unpicklable"], **options)


def found(report):
    return [(finding.code, finding.path) for finding in report.findings]


def global_state():
    """What `check` must leave as it is in the calling process."""
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        multiprocessing.get_start_method(allow_none=True),
        dict(os.environ),
        gc.get_freeze_count(),
    )


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def paste(fix, **names):
    """Run a fix with these names and `lazyres` alone. Returns that namespace."""
    namespace = {"lazyres": lazyres, **names}
    exec(fix, namespace)
    return namespace


def pasted_into(source, fix, indent):
    """`source`, with a fix in the place of its `#FIX` line."""
    return textwrap.dedent(source).replace("#FIX", "\n" + textwrap.indent(fix, " " * indent))


def says_none_is_known(fix):
    is_only_words = all(line.startswith("#") for line in fix.splitlines())
    return is_only_words and fix.startswith("# No safe fix is known.")


def example_with_threads(fix):
    """The loader with threads that a fix shows. It must come with its condition."""
    assert says_none_is_known(fix)
    assert "only if the dataset is thread-safe" in fix.replace("\n# ", " ")
    return example_in(fix)


def example_in(fix):
    """The code that a fix shows inside its comment."""
    return "\n".join(line[6:] for line in fix.splitlines() if line.startswith("#     "))
