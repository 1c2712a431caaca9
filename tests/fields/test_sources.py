import functools
import os
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from lazyres.fields import retry
from lazyres.fields.sources import open_source
from testbed.minio import free_port
from tests.fields.s3.objects import content, fill
from tests.helpers import shown

DATA = content("0000")


@pytest.fixture(params=["local", "s3", "http", "fsspec"])
def opener(request, tmp_path, serve_s3, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    fill(tmp_path, 1)
    faults = {"503": 0.1, "reset": 0.1, "truncate": 0.1} if request.param != "fsspec" else None
    url = None if request.param == "local" else serve_s3(tmp_path, faults=faults).url
    base, options = {
        "local": (f"file://{tmp_path}/bucket", None),
        "s3": ("s3://bucket", {"client_kwargs": {"endpoint_url": url}, "key": "k", "secret": "s"}),
        "http": (f"{url}/bucket", None),
        "fsspec": (f"{url}/bucket", {"client_kwargs": {}}),
    }[request.param]
    return lambda key="0000": open_source(f"{base}/data/{key}", options)


def test_ranges_are_exact(opener):
    with opener() as source:
        assert source.size == len(DATA)
        assert [source.read(i, i + 99) for i in range(20)] == [DATA[i : i + 99] for i in range(20)]
        source.readinto(array := np.empty((2, 3), ">f4"), 5)
        assert array.tobytes() == DATA[5:29]
        stream = source.stream()
        assert (stream.seek(-4, os.SEEK_END), stream.read(9), stream.read()) == (
            2996,
            DATA[-4:],
            b"",
        )
        with pytest.raises(OSError, match="0000 is cut off"):
            source.readinto(array, 2990)


def test_missing_or_changed_file_is_named(opener, tmp_path):
    with pytest.raises(FileNotFoundError, match="data/gone"), opener("gone"):
        pass
    with opener() as source:
        (tmp_path / "bucket/data/0000").write_bytes(content("another"))
        os.utime(tmp_path / "bucket/data/0000", (1, 1))
        with pytest.raises(OSError, match="0000 changed while"):
            source.read(0, 9)
    with opener() as again:
        assert (again.identity, again.version != source.version) == (source.identity, True)


def test_server_that_ignores_ranges_serves_only_whole_files(tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with open_source(f"http://127.0.0.1:{server.server_port}/f") as source:
            with pytest.raises(OSError, match="ignores range requests"):
                source.read(0, 9)
            with source.stream(whole=True) as stream:
                assert stream.read() == DATA
        server.shutdown()


def test_password_and_signature_of_a_url_are_never_shown(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)
    url = f"http://me:hunter2@127.0.0.1:{free_port()}/f?Signature=hunter2"
    with pytest.raises(ConnectionError, match=r"http://127\.0\.0\.1:\d+/f:") as caught:
        open_source(url).__enter__()
    assert "hunter2" not in shown(caught.value)


def test_chained_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner", DATA)
    with open_source(f"zip://inner::file://{tmp_path}/a.zip") as source:
        assert source.read(7, 70) == DATA[7:70]
