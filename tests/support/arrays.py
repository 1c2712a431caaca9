"""Arrays with known values, and a dataset of them that workers can import."""

import numpy as np

import lazyres
from tests.support.servers import owner_of


class Rows(lazyres.LazyDataset):
    x = lazyres.array(
        lambda self: self.path,
        lambda self: self.name,
        dtype=lambda self: self.dtype,
        storage_options=lambda self: self.options,
        cache=lambda self: self.cache,
    )

    def __init__(self, path, name=None, dtype=None, options=None, cache=None):
        self.path = path
        self.name = name
        self.dtype = dtype
        self.options = options
        self.cache = cache

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i].tolist()


def opened(*args, **kwargs):
    """The value of a field. It reopens its file, so it may outlive its owner."""
    return owner_of(lazyres.array(*args, **kwargs)).value


def numbers(*shape, dtype="i4"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def saved(path, data, version=None):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, data, version)
    return path


def url_of(path):
    """The file's folder is the bucket."""
    return f"s3://{path.parent.name}/{path.name}"


def options_of(server):
    return {"endpoint_url": server.url, "hedge": False}  # tests count the requests
