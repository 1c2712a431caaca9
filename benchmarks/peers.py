"""The S3 contenders at other latencies, with stragglers, over HTTPS and with JPEG decoding."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness import table
from benchmarks.s3 import CASES, Result, Scenario, compare

SCENARIOS = {
    "0 ms": Scenario(0),
    "20 ms": Scenario(20),
    "100 ms": Scenario(100),
    "1% stragglers": Scenario(stragglers=0.01),
    "HTTPS": Scenario(https=True),
    "JPEG": Scenario(jpeg=True),
}
COLUMNS = {
    "per_second": "Samples a second",
    "cpu_ms": "CPU ms a sample",
    "total_mb": "PSS of all processes, MB",
}
PLOT = Path("out/peers.png")


def plot(results: dict[str, dict[str, Result]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 8.5), layout="constrained")
    rows = figure.subplots(len(COLUMNS), len(results), sharex="row", sharey=True)
    colours = ["#0072b2" if n.startswith(("object_store", "s3_client")) else "#aaa" for n in CASES]
    for row, (column, label) in zip(rows, COLUMNS.items(), strict=True):
        for axes, (scenario, cases) in zip(row, results.items(), strict=True):
            values = [getattr(result, column) for result in cases.values()]
            bars = axes.barh(list(cases), values, color=colours)
            axes.bar_label(
                bars, fmt="%.2f" if column == "cpu_ms" else "%.0f", padding=2, fontsize=8
            )
            axes.set(title=scenario if column == "per_second" else "", xlabel=label)
            axes.spines[["top", "right"]].set_visible(False)
            axes.margins(x=0.25)
    rows[0][0].invert_yaxis()
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=90)


def main() -> None:
    results = {name: compare(CASES, scenario, rounds=3) for name, scenario in SCENARIOS.items()}
    for column, title in COLUMNS.items():
        rows = [[case, *(getattr(r[case], column) for r in results.values())] for case in CASES]
        table(title, ["", *results], rows)
    plot(results)
    print(f"\nThe plot is in {PLOT}.")
