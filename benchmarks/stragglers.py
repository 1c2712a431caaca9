"""What is left of the speed at 20 ms when 1% of the requests take ten times as long."""

import statistics
from functools import partial

from benchmarks import epochs, loaders
from benchmarks.harness import table, target

SERVERS = {"none": {"delay_ms": 20}, "some": {"delay_ms": 20, "faults": {"slow": 0.01}}}
READERS = {
    '"auto"': (loaders.ours, 0.8),
    "Concurrent(32), stock loader": (partial(loaders.ours, concurrency=32, stock=True), 0.6),
}


def main() -> None:
    cases = {
        f"{name}, {server}": epochs.Case(loader, server=server)
        for name, (loader, _) in READERS.items()
        for server in SERVERS
    }
    with epochs.objects() as root:
        results = epochs.compare(root, cases, **SERVERS)
    rows = []
    for name, (_, bound) in READERS.items():
        runs = [results[f"{name}, {server}"] for server in SERVERS]
        none, some = map(epochs.overall, runs)
        requests = [statistics.mean(epoch.requests for epoch in run) for run in runs]
        rows.append((name, none, some, *requests))
        target(f"1% stragglers / none: {name}", some / none, at_least=bound)
        target(f"1% stragglers, extra requests in %: {name}", 100 * (requests[1] - 1), at_most=5)
    header = ["", "Samples a second", "With stragglers", "Requests a sample", "With stragglers"]
    table("Stragglers, over two epochs", header, rows)
