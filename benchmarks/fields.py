"""The cost of reading a built field."""

import timeit

import lazyres
from benchmarks.harness import interleave, table, target

READS = 200_000


class WithProperty:
    def __init__(self) -> None:
        self._value = object()

    @property
    def value(self) -> object:
        return self._value


class WithField:
    value = lazyres.LazyResource(lambda self: object())


def main() -> None:
    timers = {
        name: timeit.Timer("owner.value", globals={"owner": owner})
        for name, owner in [("plain property", WithProperty()), ("built field", WithField())]
    }
    runs = interleave({name: lambda t=t: t.timeit(READS) for name, t in timers.items()}, rounds=25)
    best = {name: min(seconds) / READS * 1e9 for name, seconds in runs.items()}
    table("Reading an attribute", ["", "ns"], best.items())
    ratio = best["built field"] / best["plain property"]
    target("Built field / plain property, time", ratio, at_most=4)
