"""Everything that touches torch's DataLoader.

A sample's way from `iter(loader)` to `dataset[i]` and back, with a seed and with `concurrency`:

1. `seeded.py` begins an epoch, whose indices and seeds come from `epoch_order.py`.
2. `loader.py` gives torch's own iterator a proxy of the loader, with a wrapped sampler and dataset.
3. That sampler yields a `BatchRequest` (`request.py`) for each batch. torch sends it to a worker.
4. There `Concurrent` (`concurrent.py`) passes it to a `BatchRunner` (`runner.py`), whose scheduler
   calls `dataset[i]` for each index, with that sample's seed.
5. The collated batch leaves the worker with a report of the worker's counts (`transport.py`).
6. The iterator (`iterators.py`) takes the report off, for `stats.py` and for `position.py`.

Without a seed there is no step 1. With the stock loader there is only step 4.
"""
