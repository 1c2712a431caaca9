"""The window that "auto" finds, against the best fixed `concurrency` at each latency."""

from functools import partial

from benchmarks import epochs, loaders
from benchmarks.harness import table, target

NUMBERS = (8, 32, 128, 256)
DELAYS = {f"{ms} ms": ms for ms in (0, 20, 100)}


def case(concurrency: int | str, server: str) -> epochs.Case:
    count, delay_ms = epochs.OBJECTS, DELAYS[server]
    if isinstance(concurrency, int) and delay_ms:
        # 8 in flight at 100 ms would take 26 s an epoch. A shorter one shows the same rate.
        count = min(count, loaders.WORKERS * concurrency * 1600 // delay_ms)
    return epochs.Case(partial(loaders.ours, concurrency=concurrency), count=count, server=server)


def main() -> None:
    cases = {f"{n}, {server}": case(n, server) for server in DELAYS for n in (*NUMBERS, "auto")}
    servers = {name: {"delay_ms": ms} for name, ms in DELAYS.items()}
    with epochs.objects() as root:
        results = epochs.compare(root, cases, **servers)
    rate = {name: epochs.overall(result) for name, result in results.items()}
    rows = [(n, *(rate[f"{n}, {server}"] for server in DELAYS)) for n in (*NUMBERS, "auto")]
    table("Samples a second over two epochs", ["concurrency", *DELAYS], rows)
    for server in DELAYS:
        best = max(rate[f"{n}, {server}"] for n in NUMBERS)
        target(f'"auto" / the best number, {server}', rate[f"auto, {server}"] / best, at_least=0.9)
