"""A server that answers SlowDown above some rate: "auto" must settle just below it."""

from benchmarks import epochs, loaders
from benchmarks.harness import table, target

RATE = 1000  # well below what the cores allow, and below what 32 in flight a worker would ask


def main() -> None:
    with epochs.objects() as root:
        cases = {"auto": epochs.Case(loaders.ours)}
        (result,) = epochs.compare(root, cases, cloud={"cloud": True, "rate": RATE}).values()
    rows = [
        (number, e.per_second, e.per_second * e.requests, 100 * e.throttled / e.requests)
        for number, e in enumerate(result, 1)
    ]
    header = ["Epoch", "Samples a second", "Requests a second", "Refused, %"]
    table(f'"auto" on the cloud profile, throttled at {RATE:,} requests a second', header, rows)
    (*_, refused_at_first), (_, samples, requests, refused) = rows
    target("Throttled, epoch 1: requests refused, %", refused_at_first, at_most=10)
    target("Throttled, epoch 2: requests refused, %", refused, at_most=5)
    target("Throttled, epoch 2: requests sent / the rate", requests / RATE, at_most=1)
    target("Throttled, epoch 2: samples / the rate", samples / RATE, at_least=0.6)
