"""Epochs on the cloud profile over HTTPS, against readers of the same files and of shards."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks import epochs, loaders
from benchmarks.epochs import Case, Epoch
from benchmarks.harness import table, target

AUTO = 'lazyres, "auto"'
# These are within the noise of each other, so each target takes the best of them in that run.
# `run_pipeline_in_subprocess` and more in flight are no faster, and cost more CPU.
SPDL = {
    "SPDL alone, 128 in flight": Case(partial(loaders.spdl_alone, in_flight=128)),
    "SPDL alone, 192 in flight": Case(partial(loaders.spdl_alone, in_flight=192)),
    "SPDL in workers, 64 in flight each": Case(partial(loaders.spdl_in_workers, in_flight=64)),
    "SPDL in workers, 96 in flight each": Case(partial(loaders.spdl_in_workers, in_flight=96)),
}
RAW = "litdata StreamingRawDataset"
# An early hedge shortens a batch's wait most, and a late one leaves the cores free.
HEDGED = {
    f"{RAW}, hedged at {ms} ms": Case(partial(loaders.litdata_raw, hedge_delay=ms / 1000))
    for ms in (25, 70)
}
CASES = {
    AUTO: Case(loaders.ours),
    f"{AUTO}, persistent workers": Case(partial(loaders.ours, persistent=True)),
    **SPDL,
    RAW: Case(loaders.litdata_raw),
    **HEDGED,
    f"{RAW}, batches of 256": Case(partial(loaders.litdata_raw, batch_size=256)),
    "Repacked: litdata StreamingDataset": Case(loaders.litdata_chunks),
    "Repacked: WebDataset": Case(loaders.webdataset),
}
PLOT = Path("out/peers.png")


def plot(results: dict[str, list[Epoch]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    axes = figure.subplots()
    colours = [
        "#0072b2" if AUTO in name else "#ccc" if name.startswith("Repacked") else "#888"
        for name in results
    ]
    bars = axes.barh(
        list(results), [first.per_second for first, _ in results.values()], color=colours
    )
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_title("The first shuffled epoch on the cloud profile, over HTTPS", loc="left")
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
    later = {name: result[1].per_second for name, result in results.items()}
    cpu = {name: result[0].cpu_ms for name, result in results.items()}
    best = max(SPDL, key=first.get)
    target(f"First epoch: {AUTO} / {best}", first[AUTO] / first[best], at_least=1.5)
    target(f"First epoch, CPU a sample: {AUTO} / {best}", cpu[AUTO] / cpu[best], at_most=0.5)
    best = max(SPDL, key=later.get)
    target(f"Later epoch, new workers: {AUTO} / {best}", later[AUTO] / later[best], at_least=1.5)
    for name in (RAW, max(HEDGED, key=first.get)):
        target(f"First epoch: {AUTO} / {name}", first[AUTO] / first[name], at_least=2.5)
    plot(results)
    print(f"\nThe plot is in {PLOT}.")
