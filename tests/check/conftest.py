import importlib
import sys
import textwrap
import uuid

import pytest

from tests.support import LINUX
from tests.support.check import set_forking


@pytest.fixture
def without_fork(monkeypatch):
    """Makes `check` work as on Windows and macOS."""
    set_forking(monkeypatch, False)


@pytest.fixture(params=[True, False] if LINUX else [False], ids="forks={}".format)
def either_way(request, monkeypatch):
    """Each way in which `check` can work on this system."""
    set_forking(monkeypatch, request.param)
    return request.param


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Makes a module of some source, which workers can import too."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def make(source, header="import functools, os, sqlite3, torch, lazyres\n"):
        name = f"user_{uuid.uuid4().hex}"
        names.append(name)
        (tmp_path / f"{name}.py").write_text(header + textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def data_file(tmp_path):
    path = tmp_path / "data.bin"
    path.write_bytes(bytes(range(256)) * 64)
    return path
