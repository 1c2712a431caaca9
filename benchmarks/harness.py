"""Interleaved rounds, Markdown tables and verdicts on targets."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import psutil

T = TypeVar("T")

#: Every verdict of this run: the target's name, the figure, the bound, and whether it was met.
verdicts: list[tuple[str, str, str, str]] = []


def interleave(cases: Mapping[str, Callable[[], T]], rounds: int = 3) -> dict[str, list[T]]:
    """Run each case once a round, so that a change in the machine's load hits them all."""
    results: dict[str, list[T]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            results[name].append(case())
    return results


def medians(cases: Mapping[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    return {name: statistics.median(runs) for name, runs in interleave(cases, rounds).items()}


def total_pss_mb(processes: Iterable[psutil.Process]) -> float:
    """Memory with each shared page split among the processes that map it."""
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(_cell, row)), "|", flush=True)


def target(
    name: str, figure: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    """Record a figure against its bound. The run prints all of them at its end."""
    met = (at_least is None or figure >= at_least) and (at_most is None or figure <= at_most)
    bound = f"{at_most:g} or less" if at_least is None else f"{at_least:g} or more"
    verdicts.append((name, _cell(figure), bound, "met" if met else "MISSED"))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
