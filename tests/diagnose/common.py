"""Datasets and tools for the tests of `check`."""

import functools
import importlib
import multiprocessing
import pickle
import random
import socket
import sqlite3
import textwrap
import threading

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

import lazyres

inspect_only = functools.partial(lazyres.check, start_methods=[])
under_fork = functools.partial(lazyres.check, start_methods=["fork"])


class Holder(Dataset):
    """Holds whatever it is given. Its samples come from `read(self, index)`."""

    def __init__(self, read=None, length=20, **attributes):
        self.read, self.length = read, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index) if self.read else index


class Stream(IterableDataset):
    def __init__(self, items, **attributes):
        self.items = items
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.items(self))


def reading(function, **attributes):
    """A dataset whose samples come from any function. Only forked workers can have it."""
    kind = Stream if function.__code__.co_argcount == 1 else Holder
    return kind(function, **attributes)


def forked(dataset, **options):
    """The report on a dataset that holds local functions, which fork does not mind."""
    return under_fork(dataset, ignore=["unpicklable"], **options)


def found(report):
    return [(finding.code, finding.path) for finding in report.findings]


def paste(fix, **names):
    """Run a fix in a namespace that has the usual imports. Returns that namespace."""
    modules = (functools, importlib, lazyres, multiprocessing, pickle, random, socket, sqlite3)
    namespace = {module.__name__: module for module in (*modules, threading, torch)}
    namespace.update(np=np, numpy=np, **names)
    exec(fix, namespace)
    return namespace


def pasted_into(source, fix, indent):
    """`source`, with a fix in the place of its `#FIX` line."""
    return textwrap.dedent(source).replace("#FIX", "\n" + textwrap.indent(fix, " " * indent))
