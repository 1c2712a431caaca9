"""Later epochs on the cloud profile: the disk cache against the rivals' and a local folder."""

import tempfile
import time
from functools import partial

import psutil

from benchmarks import epochs, loaders
from benchmarks.epochs import Case
from benchmarks.harness import table, target
from lazyres._storage.backend import Version
from lazyres._storage.cache.jobs import CacheUser
from lazyres._storage.cache.source import CachedSource, Head

DATA_BYTES = epochs.OBJECTS * epochs.SIZE
EPOCHS = 5  # a cached one is over in half a second
CACHED, UNCACHED = 'lazyres, "auto", cached', 'lazyres, "auto"'
LOCAL = "A local folder, stock loader"
LITDATA, WEBDATASET = "litdata StreamingRawDataset, cached", "Repacked: WebDataset, cached"
CASES = {
    CACHED: Case(partial(loaders.ours, cache=2 * DATA_BYTES), EPOCHS),
    f"{CACHED}, persistent workers": Case(
        partial(loaders.ours, cache=2 * DATA_BYTES, persistent=True), EPOCHS
    ),
    UNCACHED: Case(loaders.ours),
    f"{UNCACHED}, and a bare write of each object": Case(loaders.ours_and_a_write),
    LOCAL: Case(loaders.local_folder, EPOCHS),
    LITDATA: Case(partial(loaders.litdata_raw, cache_files=True, hedge_delay=0.07), EPOCHS),
    WEBDATASET: Case(partial(loaders.webdataset, cache=True), EPOCHS),
}
# Without hedges, so that each request is one miss.
SHARES = {
    str(percent): Case(partial(loaders.ours, cache=DATA_BYTES * percent // 100, hedge=False), 3)
    for percent in (25, 50, 75)
}
ENTRIES = 1_000_000


def _source(folder: str) -> CachedSource:
    """The cache below the reader, since a million requests would take minutes."""
    return CachedSource(folder, 10**9, "many", "many", CacheUser("anyone", 0), is_everywhere=True)


def _fill(folder: str) -> None:
    source = _source(folder)
    for name in map(str, range(ENTRIES)):
        source.add_heads({name: Head.of(Version(len(name), "tag"), True, 0, name.encode())})


def _read_all(folder: str) -> tuple[float, float]:
    """Seconds until the first hit, and the MB that the other hits add."""
    started, source = time.perf_counter(), _source(folder)
    source.find_head("0")
    seconds, before = time.perf_counter() - started, psutil.Process().memory_info().rss
    if any(source.find_head(name).data != name.encode() for name in map(str, range(ENTRIES))):
        raise AssertionError("an entry is wrong")
    return seconds, (psutil.Process().memory_info().rss - before) / 1e6


def many_entries() -> None:
    with tempfile.TemporaryDirectory() as folder:
        epochs.in_new_process(_fill, folder)
        seconds, added = epochs.in_new_process(_read_all, folder)
    target("A million entries: seconds to open the cache", seconds, at_most=1)
    target("A million entries: MB added by reading them all", added, at_most=1)


def main() -> None:
    with epochs.objects() as root:
        loaders.write_tars(root)
        results = epochs.compare(root, CASES)
        shares = epochs.compare(root, SHARES, rounds=1)
    first = {name: result[0].per_second for name, result in results.items()}
    later = {name: epochs.overall(result[1:]) for name, result in results.items()}
    rows = [(n, first[n], later[n], r[-1].cpu_ms, r[-1].requests) for n, r in results.items()]
    header = ["", "Epoch 1", "Later epochs", "CPU ms a sample", "Requests a sample"]
    table("Samples a second on the cloud profile, and the costs of the last epoch", header, rows)
    for name, bound in [(LOCAL, 0.6), (LITDATA, 1.5), (WEBDATASET, 1)]:
        target(f"Cached epoch / {name}", later[CACHED] / later[name], at_least=bound)
    target("First epoch with the cache / without", first[CACHED] / first[UNCACHED], at_least=0.8)
    requests = sum(epoch.requests for epoch in results[CACHED][1:]) * epochs.OBJECTS
    target("Requests in later epochs, when the data fits", round(requests), at_most=0)

    hits = {share: [100 * (1 - e.requests) for e in result[1:]] for share, result in shares.items()}
    table("Hits in %", ["% that fit", "Epoch 2", "Epoch 3"], [(s, *h) for s, h in hits.items()])
    for share, percents in hits.items():
        gap = max(abs(percent - int(share)) for percent in percents)
        target(f"Hits when {share}% fit: points from that share", gap, at_most=3)
    many_entries()
