"""A bucket to mount. A test module or a `conftest.py` imports the fixtures that it needs."""

import pytest

import lazyres


def mount(server, scheme="s3", **options):
    if scheme == "http":  # whose listing tells no sizes
        return lazyres.mount(f"{server.url}/bucket/data", **options)
    return lazyres.mount("s3://bucket/data", endpoint_url=server.url, **options)


@pytest.fixture
def data(tmp_path):
    """The folder that `server` shows as s3://bucket/data."""
    (tmp_path / "bucket/data").mkdir(parents=True)
    return tmp_path / "bucket/data"


@pytest.fixture
def server(data, tmp_path, serve_s3):
    return serve_s3(tmp_path, indexes=True)
