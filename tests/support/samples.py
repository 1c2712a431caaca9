import random
import threading
import time

import numpy as np
import torch

import lazyres
from lazyres._runtime.errors import warn_once
from lazyres._runtime.watchdog import Watchdog

jitter = random.SystemRandom()


def wait():
    with lazyres.waiting():
        time.sleep(jitter.random() / 500)


def after_a_wait(value):
    wait()
    return value


def draws():
    return random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(()).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Function(lazyres.LazyDataset):
    def __init__(self, load, size=24):
        self.load, self.size = load, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(index)


class Noisy(lazyres.LazyDataset):
    noise = lazyres.LazyResource(lambda self: (draws(), wait()), per="thread")

    def __len__(self):
        return 24

    def __getitem__(self, index):
        numbers = [] if index % 2 else [draws()]
        for _ in range(index % 3):
            wait()
            numbers.append((self.noise, draws())[1])
        return index, (*numbers, draws())


def library_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("lazyres-")]


def batch(load, size=8, concurrency=8):
    return lazyres.Concurrent(Function(load), concurrency).__getitems__(range(size))


def shorten_watchdog(monkeypatch):
    """Have a stall logged after a quarter of a second, and a deadlock raised after a second."""
    monkeypatch.setattr(Watchdog, "POLL_SECONDS", 0.125)
    monkeypatch.setattr(Watchdog, "STALL_SECONDS", 0.25)
    monkeypatch.setattr(Watchdog, "DEADLOCK_SECONDS", 0.75)
    warn_once.cache_clear()  # an earlier test may have logged the same stack
