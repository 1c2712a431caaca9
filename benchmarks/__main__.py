"""Run the named benchmarks, or all: python -m benchmarks [NAME ...]"""

import importlib
import sys
import warnings

from benchmarks import harness
from testbed import isolate_aws
from testbed.clouds import isolate_clouds

NAMES = [
    "fields",
    "s3",
    "peers",
    "pipelines",
    "batches",
    "starts",
    "clouds",
    "window",
    "stragglers",
    "throttling",
    "memory",
    "cache",
    "cache_sources",
    "mount",
    "archives",
    "resume",
    "hdf5",
    "hdf5_layouts",
    "tokens",
    "pickles",
    "share",
    "rpc",
    "adopt",
    "web",
    "listing",
    "growth",
    "large",
]


def main() -> int:
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - {*NAMES, "soak"}:
        sys.exit(f"No benchmark is called {', '.join(unknown)}. Choose from: {', '.join(NAMES)}")
    isolate_aws()
    isolate_clouds()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for name in names:
        importlib.import_module(f"benchmarks.{name}").main()
    harness.table("Targets", ["Target", "Measured", "Bound", ""], harness.verdicts)
    return any(verdict[-1] != "met" for verdict in harness.verdicts)


if __name__ == "__main__":
    sys.exit(main())
