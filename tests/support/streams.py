from torch.utils.data import IterableDataset

import lazyres


class Numbers(lazyres.LazyMixin, IterableDataset):
    def __init__(self, count, **options):
        self.count, self.options = count, options

    def __iter__(self):
        return lazyres.shard(iter(range(self.count)), **self.options)
