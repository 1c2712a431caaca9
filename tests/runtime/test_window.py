"""The window's rule, and the sizes that samples count with for `max_bytes`.

The network is simulated: time is a number, and nothing depends on the machine.
"""

import collections
import heapq
import math
import random
import statistics
import types
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from lazyres._runtime import window as window_module
from lazyres._runtime.sample import traffic
from lazyres._runtime.window import ReadAheadMemory, Window

pytestmark = [pytest.mark.versions, pytest.mark.quick]


@mock.patch("lazyres._runtime.window.time", types.SimpleNamespace())
def simulate(
    latency, cpu=1e-5, link=1e-6, limit=math.inf, faults=0.0, samples=20_000, cpu_in_waits=0.0
):
    """The rate, the median window and the share of retries, over the second half of a run.

    `latency(sample)` is the median. `cpu` and `link` are a sample's seconds of each. The server
    answers 503 above `limit` requests a second, and to a share `faults` of all. `cpu_in_waits`
    is spent outside the turn.
    """
    rng = random.Random(0)
    counts = traffic.get()
    sizes, times, retries = [], [], []
    window_module.time.process_time = lambda: len(times) * (cpu + cpu_in_waits)
    window = Window()
    events = []
    now = cpu_free = link_free = tokens = refilled = 0.0
    in_flight = 0
    while len(times) < samples:
        while in_flight < window.size:
            in_flight += 1
            heapq.heappush(events, (now, "send", now, in_flight, 0))
        now, kind, began, neighbours, detail = heapq.heappop(events)
        delay = latency(len(times)) * rng.lognormvariate(0, 0.44) * (1 + 9 * (rng.random() < 0.005))
        if kind == "send":
            tokens = min(tokens + min(limit, 1e9) * (now - refilled), limit / 10)
            refilled = now
            if (tokens < 1 and limit < math.inf) or rng.random() < faults:
                counts.throttles += 1
                event = now + delay + 0.05 * 2 ** min(detail, 6), "send", detail + 1
            else:
                tokens -= 1
                event = now + delay, "answer", 0
        elif kind == "answer":
            link_free = max(link_free, now) + link
            event = link_free, "ready", 0
        elif kind == "ready":
            cpu_free = max(cpu_free, now) + cpu
            event = cpu_free, "done", now
        else:
            window.record(detail - began, now - cpu - detail, neighbours)
            if not window.is_started:
                window.start(cpu)
            in_flight -= 1
            sizes.append(window.size)
            times.append(now)
            retries.append(counts.throttles)
            continue
        heapq.heappush(events, (event[0], event[1], began, neighbours, event[2]))
    half = samples // 2
    rate = half / (times[-1] - times[half])
    return rate, statistics.median(sizes[half:]), (retries[-1] - retries[half]) / half


def cloud(_):
    return 0.026


def test_it_is_the_largest_while_latency_is_the_limit():
    assert simulate(cloud)[1] == 256


@pytest.mark.parametrize("seconds", [0.0003, 0.02])
def test_cpu_outside_the_turn_bounds_it_but_never_starves_the_reads(seconds):
    rate, size, _ = simulate(cloud, cpu_in_waits=seconds)
    assert size < 150
    assert rate > 2000


@pytest.mark.parametrize("limit", ["cpu", "link"])
@pytest.mark.parametrize(("seconds", "largest"), [(0.0005, 180), (0.002, 50), (0.05, 40)])
def test_it_stops_growing_once_the_cpu_or_the_link_is_busy(limit, seconds, largest):
    rate, size, _ = simulate(cloud, **{limit: seconds})
    assert rate > 0.95 / seconds
    assert size <= largest


@pytest.mark.parametrize(("before", "after"), [(0.002, 0.1), (0.02, 0.045), (0.1, 0.002)])
def test_it_follows_a_network_that_changes(before, after):
    rate, _, _ = simulate(lambda sample: before if sample < 3000 else after, cpu=0.0005)
    assert rate > 0.9 / 0.0005


@pytest.mark.parametrize("limit", [100, 500, 3500])
def test_it_settles_below_a_servers_limit(limit):
    rate, _, retries = simulate(cloud, limit=limit)
    assert rate > 0.75 * limit
    assert retries < 0.03


@pytest.mark.parametrize("faults", [0.001, 0.01, 0.03, 0.05, 0.1])
def test_a_lone_503_is_no_throttling(faults):
    assert simulate(cloud, faults=faults)[1] > 200


Pair = collections.namedtuple("Pair", "image label")


class Graph:
    def __init__(self):
        self.edges = np.zeros(10**6, "u1")


@pytest.mark.parametrize(
    "sample",
    [
        bytes(10**6),
        Pair(Image.new("RGBA", (500, 500)), 3),
        {"frames": [torch.zeros(2500) for _ in range(100)], "name": "x"},
        (Graph(), None),
        np.zeros(10**6, "u1")[:9],
        torch.zeros(10**6, dtype=torch.uint8)[:9],
        {**dict.fromkeys(range(40)), "views": [{"image": [np.zeros(10**6, "u1")]}]},
    ],
    ids=["bytes", "image", "tensors", "object", "crop", "tensor crop", "deep"],
)
def test_samples_are_weighed_whatever_their_form(sample):
    assert ReadAheadMemory(1).measure(sample) == pytest.approx(10**6, rel=0.01)


def test_an_array_that_the_dataset_keeps_counts_once_and_an_odd_sample_not_at_all():
    class Odd:
        nbytes = property(lambda self: self.absent)

    memory, kept = ReadAheadMemory(1), np.zeros((1000, 1000), "u1")
    assert [memory.measure(sample) for sample in (kept[0], kept[1], Odd())] == [10**6, 1000, 0]
