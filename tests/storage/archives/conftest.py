import uuid

import pytest

from testbed import slow_s3
from tests.support.archives import Place


@pytest.fixture(scope="package")
def s3_root(tmp_path_factory):
    return tmp_path_factory.mktemp("s3")


@pytest.fixture(scope="package")
def server(s3_root):
    with slow_s3.running(s3_root, indexes=True) as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def new_place(s3_root, server):
    """Makes an empty folder, which is reached on the "disk", by "s3" or by "http"."""

    def make(kind):
        folder = s3_root / uuid.uuid4().hex
        folder.mkdir()
        if kind == "s3":
            return Place(
                folder, f"s3://{folder.name}", {"endpoint_url": server.url, "hedge": False}
            )
        if kind == "http":
            return Place(folder, f"{server.url}/{folder.name}", {"hedge": False})
        return Place(folder, str(folder), {})

    return make


@pytest.fixture
def place(request, new_place):
    return new_place(getattr(request, "param", "disk"))
