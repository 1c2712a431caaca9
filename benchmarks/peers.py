"""The first epoch on the cloud profile, against readers of the same files and of shards."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks import epochs, loaders
from benchmarks.epochs import Case, Epoch
from benchmarks.harness import table, target

AUTO, SPDL = 'lazyres, "auto"', "SPDL over obstore, 128 in flight"
RAW = "litdata StreamingRawDataset"
# An early hedge shortens a batch's wait most, and a late one leaves the cores free.
HEDGED = {
    f"{RAW}, hedged at {ms} ms": Case(partial(loaders.litdata_raw, hedge_delay=ms / 1000))
    for ms in (25, 70)
}
CASES = {
    AUTO: Case(partial(loaders.ours, prefetch_factor=loaders.RIVAL_OPTIONS["prefetch_factor"])),
    f"{AUTO}, the default prefetch_factor": Case(loaders.ours),
    SPDL: Case(loaders.spdl),
    RAW: Case(loaders.litdata_raw),
    **HEDGED,
    f"{RAW}, batches of 256": Case(partial(loaders.litdata_raw, batch_size=256)),
    "Repacked: litdata StreamingDataset": Case(loaders.litdata_chunks),
    "Repacked: WebDataset": Case(loaders.webdataset),
}
PLOT = Path("out/peers.png")


def plot(results: dict[str, list[Epoch]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    colours = [
        "#0072b2" if AUTO in name else "#ccc" if name.startswith("Repacked") else "#888"
        for name in results
    ]
    bars = axes.barh(
        list(results), [first.per_second for first, _ in results.values()], color=colours
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_title("The first shuffled epoch on the cloud profile", loc="left")
    axes.set_xlabel("Samples of 100 KB a second, two workers")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=100)


def main() -> None:
    with epochs.objects() as root:
        epochs.in_new_process(loaders.write_chunks, root)
        loaders.write_tars(root)
        results = epochs.compare(root, CASES)
    header = ["", "Epoch 1", "Epoch 2", "CPU ms a sample", "The server's", "Requests a sample"]
    rows = [
        (name, one.per_second, two.per_second, one.cpu_ms, one.server_cpu_ms, one.requests)
        for name, (one, two) in results.items()
    ]
    table("Samples a second on the cloud profile, and the costs of epoch 1", header, rows)
    first = {name: result[0].per_second for name, result in results.items()}
    target(f"First epoch: {AUTO} / {SPDL}", first[AUTO] / first[SPDL], at_least=1.3)
    for name in (RAW, max(HEDGED, key=first.get)):
        target(f"First epoch: {AUTO} / {name}", first[AUTO] / first[name], at_least=2.5)
    plot(results)
    print(f"\nThe plot is in {PLOT}.")
