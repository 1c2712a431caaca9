"""Each failure here means that fsspec has moved a name: mend `system/private/fsspec.py`."""

import inspect
import io
import random
import zipfile

import fsspec

from lazyres._os.private import data_libraries as private
from testbed.clouds import Azure
from tests.storage.servers import scripted_server


def test_asynchronous_filesystems_define_find_as_underscore_find():
    assert private.inherits_find(fsspec.filesystem("http"))
    assert not private.inherits_find(fsspec.filesystem("s3", endpoint_url="http://127.0.0.1:9"))


def test_open_file_reads_through_cache_fetcher():
    with (
        scripted_server(lambda request: request.send_file(b"data")) as server,
        fsspec.open(f"{server.url}/a", cache_type="none") as file,
    ):
        private.wrap_fetches(file, lambda fetch: lambda *span: fetch(*span).upper())
        assert file.read(2) == b"DA"


def test_open_gets_its_file_from_underscore_open():
    fs, opened = fsspec.filesystem("http", skip_instance_cache=True), []
    private.wrap_opened_files(fs, lambda file: opened.append(file) or file)
    with (
        scripted_server(lambda request: request.send_file(b"data")) as server,
        fs.open(f"{server.url}/a", "r") as text,
    ):
        assert (opened, text.read()) == ([text.buffer], "data")


def test_archive_keeps_its_file_as_fo_whose_cache_has_a_blocksize():
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("a", b"data")
    with scripted_server(lambda request: request.send_file(archive.getvalue())) as server:
        fs, _ = fsspec.core.url_to_fs(f"zip://::{server.url}/a.zip")
        private.limit_read_ahead(fs, 7)
        assert (fs.fo.cache.blocksize, fs.cat_file("a")) == (7, b"data")


def test_cloud_clients_reach_the_global_generator_through_these_globals():
    from azure.core.pipeline.policies import _authentication_async as renewal
    from azure.storage.blob._shared import policies
    from gcsfs import retry

    private.keep_clients_off_global_random()
    for module in (retry, renewal):
        assert "\nimport random\n" in inspect.getsource(module)
        assert isinstance(module.random, random.SystemRandom)
    assert "uuid.uuid1()" in inspect.getsource(policies)
    assert policies.uuid.uuid1().version == 4


def test_adlfs_parses_paths_in_underscore_strip_protocol():
    with Azure() as cloud:
        fs = fsspec.filesystem("az", skip_instance_cache=True, **cloud.options)
        private.take_paths_literally(fs)
        assert fs.split_path("bucket/a#1")[:2] == ("bucket", "a#1")
