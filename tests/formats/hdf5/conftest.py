import pytest

from testbed import slow_s3


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("s3")


@pytest.fixture(scope="module")
def server(root):
    with slow_s3.running(root) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(root, tmp_path):
    """A new folder that `server` serves."""
    folder = root / tmp_path.name.replace("_", "-").lower()
    folder.mkdir()
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYRES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
