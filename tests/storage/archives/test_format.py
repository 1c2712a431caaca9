"""Version 1 of the index. Each archive in `index-1` has the index beside it that was made of it."""

from pathlib import Path

import pytest

from lazyres._cli import main
from tests.support.archives import Place

STORED = Path(__file__).with_name("index-1")
FILES = {f"pictures/{number:03}.txt": b"%d" % number for number in range(130)} | {"größe": b"large"}

pytestmark = pytest.mark.parametrize("name", ["data.zip", "data.tgz"])


@pytest.fixture
def served(serve, tmp_path, name):
    """The name of an index depends on the server's port, but its content only on the ETag."""
    data = (STORED / name).read_bytes()
    return Place(tmp_path, serve(lambda request: request.send_file(data)).url, {"cache": "50MB"})


def index_in(cache_dir):
    (index,) = cache_dir.glob("archives-1/*/*.index")
    return index


def test_the_stored_index_is_used_as_it_is(served, name, cache_dir):
    served.stored(name)
    index = index_in(cache_dir)
    index.unlink()
    index.write_bytes((STORED / f"{name}.index").read_bytes())
    before = index.stat().st_mtime_ns
    assert served.stored(name) == FILES
    assert index.stat().st_mtime_ns == before


def test_a_new_index_has_the_stored_bytes(served, name, cache_dir):
    served.stored(name)
    assert index_in(cache_dir).read_bytes() == (STORED / f"{name}.index").read_bytes()


def test_the_command_clears_an_index_that_is_in_use(served, name, cache_dir, capsys):
    with served.store(name) as store:
        assert store["größe"] == b"large"
        assert main(["cache", "--clear"]) == 0
        assert "archive index" in capsys.readouterr().out
        assert list(cache_dir.glob("archives-1/*/*.index")) == []
        assert dict(store) == FILES
