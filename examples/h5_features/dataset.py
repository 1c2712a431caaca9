"""Region features in an HDF5 file, and a pickled dict from image id to (row, label)."""

import torch

import lazyres


class RegionFeatures(lazyres.LazyDataset):
    """Both files may be paths or URLs. Neither is loaded whole, or copied for each worker."""

    index = lazyres.pickle_dict(lambda self: self.index_path)
    features = lazyres.h5_array(
        lambda self: self.features_path, lambda self: self.name, cache=lambda self: self.cache
    )

    def __init__(self, features_path, index_path, name="features", cache=None):
        self.features_path, self.index_path, self.name = features_path, index_path, name
        self.cache = cache  # a size such as "20GB"

    def __len__(self):
        return len(self.index)

    def __getitem__(self, i):
        row, label = self.index[self.index.key_at(i)]
        return torch.from_numpy(self.read(row).astype("float32", copy=False)), int(label)

    def read(self, row):
        return self.features[row]


class ServedRegionFeatures(RegionFeatures):
    """The features stay on another machine, behind `lazyres serve`. The path is its address."""

    server = lazyres.rpc_ref(lambda self: self.features_path)

    def read(self, row):
        return self.server.read(self.name, row)
