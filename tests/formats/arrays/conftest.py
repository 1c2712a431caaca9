from tests.formats.hdf5.conftest import bucket, cache, root, server  # noqa: F401
