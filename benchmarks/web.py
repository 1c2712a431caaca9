"""A 40-row request in gunicorn: our loader under gevent against forked workers under sync."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import interleave, table, target
from testbed import gunicorn

REQUESTS = 200


def timed(post: Callable[[str], Any], path: str) -> tuple[float, bool]:
    started, scores = time.perf_counter(), None
    with contextlib.suppress(OSError):
        scores = post(path)
    return (time.perf_counter() - started) * 1000, scores == gunicorn.SCORES


def main() -> None:
    with gunicorn.running("gevent") as gevent, gunicorn.running("sync") as sync:
        cases = {
            "lazyres.DataLoader, gevent": lambda: timed(gevent, "lazyres"),
            "stock DataLoader, sync": lambda: timed(sync, "stock"),
        }
        interleave(cases, rounds=2)
        runs = interleave(cases, rounds=REQUESTS)
    ours, theirs = rows = [
        (name, statistics.median(ms for ms, _ in results), sum(right for _, right in results))
        for name, results in runs.items()
    ]
    table("A request of 40 rows, 2 workers", ["", "Median ms", f"Right, of {REQUESTS}"], rows)
    target(
        "Request under gevent / forked workers under sync, time", ours[1] / theirs[1], at_most=0.1
    )
    target(f"Requests under gevent that succeed, of {REQUESTS}", ours[2], at_least=REQUESTS)
