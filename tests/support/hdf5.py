"""Files with known contents, and datasets that workers can import."""

import contextlib
import http.server
import threading

import h5py
import numpy as np

import lazyres


class Rows(lazyres.LazyDataset):
    x = lazyres.h5_array(
        lambda self: self.path, lambda self: self.name, storage_options=lambda self: self.options
    )

    def __init__(self, path, length=0, name="x", options=None):
        self.path, self.length, self.name, self.options = path, length, name, options

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        return self.x[i]


class FileRows(Rows):
    file = lazyres.h5_file(lambda self: self.path, storage_options=lambda self: self.options)

    def __getitem__(self, i):
        return self.file[self.name][i]


def numbers(*shape, dtype="f4"):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def write(path, data, libver=None, **options):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("x", data=data, **options)
    return path


def on_s3(server, path, length=0, name="x", kind=Rows):
    """The file's folder is the bucket."""
    options = {"endpoint_url": server.url, "hedge": False}  # tests count the requests
    return kind(f"s3://{path.parent.name}/{path.name}", length, name, options)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if not isinstance(theirs, (np.ndarray, np.generic)):
        assert ours == theirs
        return
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert ours.dtype.metadata == theirs.dtype.metadata
    np.testing.assert_equal(ours.tolist(), theirs.tolist())
    if isinstance(ours, np.ndarray):
        assert ours.flags.writeable
        assert ours.flags.c_contiguous


@contextlib.contextmanager
def without_h5py_reads():
    """Fails any read that goes through h5py."""

    def refuse(*_):
        raise AssertionError("the read went through h5py")

    original, h5py.Dataset.__getitem__ = h5py.Dataset.__getitem__, refuse
    try:
        yield
    finally:
        h5py.Dataset.__getitem__ = original


@contextlib.contextmanager
def server_without_ranges(folder):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            with contextlib.suppress(ConnectionError):
                super().__init__(*args, directory=folder)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
