"""A failure here means that a library has moved a name: mend `_os/private/data_libraries.py`."""

import inspect
import io
import pickle
import random
import threading
import time
import zipfile

import fsspec
import h5py
import joblib
import lmdb
import numpy as np
import pytest

from lazyres._os.private import data_libraries
from testbed.clouds import Azure
from tests.support import in_forked_child
from tests.support.servers import scripted_server

pytestmark = [pytest.mark.versions, pytest.mark.quick]

# fsspec


def test_asynchronous_filesystems_define_find_as_underscore_find():
    assert data_libraries.inherits_find(fsspec.filesystem("http"))
    assert not data_libraries.inherits_find(
        fsspec.filesystem("s3", endpoint_url="http://127.0.0.1:9")
    )


def test_open_file_reads_through_cache_fetcher():
    with (
        scripted_server(lambda request: request.send_file(b"data")) as server,
        fsspec.open(f"{server.url}/a", cache_type="none") as file,
    ):
        data_libraries.wrap_fetches(file, lambda fetch: lambda *span: fetch(*span).upper())
        assert file.read(2) == b"DA"


def test_open_gets_its_file_from_underscore_open():
    fs, opened = fsspec.filesystem("http", skip_instance_cache=True), []
    data_libraries.wrap_opened_files(fs, lambda file: opened.append(file) or file)
    with (
        scripted_server(lambda request: request.send_file(b"data")) as server,
        fs.open(f"{server.url}/a", "r") as text,
    ):
        assert (opened, text.read()) == ([text.buffer], "data")


def test_archive_keeps_its_file_as_fo_whose_cache_has_a_blocksize():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a", b"data")
    with scripted_server(lambda request: request.send_file(archive.getvalue())) as server:
        fs, _ = fsspec.core.url_to_fs(f"zip://::{server.url}/a.zip")
        data_libraries.limit_read_ahead(fs, 7)
        assert (fs.fo.cache.blocksize, fs.cat_file("a")) == (7, b"data")


def test_cloud_clients_reach_the_global_generator_through_these_globals():
    from azure.core.pipeline.policies import _authentication_async as renewal
    from azure.storage.blob._shared import policies
    from gcsfs import retry

    data_libraries.keep_clients_off_global_random()
    for module in (retry, renewal):
        assert "\nimport random\n" in inspect.getsource(module)
        assert isinstance(module.random, random.SystemRandom)
    assert "uuid.uuid1()" in inspect.getsource(policies)
    assert policies.uuid.uuid1().version == 4


def test_adlfs_parses_paths_in_underscore_strip_protocol():
    with Azure() as cloud:
        fs = fsspec.filesystem("az", skip_instance_cache=True, **cloud.options)
        data_libraries.take_paths_literally(fs)
        assert fs.split_path("bucket/a#1")[:2] == ("bucket", "a#1")


# h5py


def test_the_global_lock_is_seen_inside_a_callback(tmp_path):
    seen = []
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["x"] = 1
        file.visit(lambda name: seen.append(data_libraries.holds_global_lock()))
    assert not data_libraries.holds_global_lock()
    assert seen == [True], "h5py has moved _objects.phil._is_owned"


def test_attributes_lead_to_their_owner(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        group = file.create_group("g")
        owner = data_libraries.attributes_owner(group.attrs)
        assert owner == group.id, "h5py has changed AttributeManager._id"


def test_a_forked_child_does_not_inherit_the_lock_from_another_thread(tmp_path):
    def hold_the_lock(_):
        inside.set()
        time.sleep(0.05)

    data_libraries.guard_lock_at_fork()
    inside = threading.Event()
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["x"] = 1
        thread = threading.Thread(target=file.visit, args=[hold_the_lock])
        thread.start()
        inside.wait()
        in_child = in_forked_child(lambda: (data_libraries.holds_global_lock(), len(file)))
        assert in_child == (False, 1)
        thread.join()


# joblib


def test_numpy_unpickler_is_where_it_was():
    moved = f"joblib {joblib.__version__} has changed numpy_pickle.NumpyUnpickler"
    file = io.BytesIO()
    joblib.dump(np.arange(3), file)
    assert b"joblib.numpy_pickle" in file.getvalue(), moved
    assert hasattr(joblib.numpy_pickle, "NumpyUnpickler"), moved
    unpickler = data_libraries.unpickler_for(io.BytesIO(file.getvalue()))
    assert isinstance(unpickler, pickle._Unpickler), moved  # whose `find_class` can be replaced
    assert unpickler.load().tolist() == [0, 1, 2], moved


# lmdb


@pytest.fixture
def env(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as env:
        yield env


def test_a_transaction_leads_to_its_environment(env):
    message = f"lmdb {lmdb.__version__} is not known, or has changed the C layout of Transaction"
    assert data_libraries.environment_of(env.begin()) is env, message


def test_no_pointer_is_read_in_an_unknown_version(env, monkeypatch):
    monkeypatch.setattr(lmdb, "__version__", "4.0.0")
    assert data_libraries.environment_of(env.begin()) is None


def test_no_pointer_is_read_if_it_holds_no_reference(env, monkeypatch):
    monkeypatch.setattr(
        data_libraries, "_environment_offset", data_libraries._environment_offset.__wrapped__
    )
    monkeypatch.setattr(data_libraries.sys, "getrefcount", lambda value: 2)
    assert data_libraries.environment_of(env.begin()) is None


def test_named_databases_have_their_class_and_their_records(env):
    kind = getattr(lmdb, data_libraries.DATABASE_CLASS, None)
    assert type(env.open_db(b"rows")) is kind, "lmdb has moved _Database"
    size = len(env.begin().get(b"rows"))
    assert size == data_libraries.DATABASE_RECORD_BYTES, "lmdb has changed the record of a database"


# NumPy


def test_the_global_generator_is_where_it_was():
    generator = data_libraries.global_random_state()
    assert generator is np.random.rand.__self__, "NumPy has moved mtrand._rand"


def test_the_view_follows_an_mt19937():
    generator = np.random.MT19937(1)
    view = data_libraries.bit_generator_memory(generator)
    assert view is not None, "NumPy has changed the C layout of MT19937"
    before = view.raw
    generator.random_raw()
    assert view.raw != before


def test_another_generator_or_layout_is_refused(monkeypatch):
    assert data_libraries.bit_generator_memory(np.random.PCG64(1)) is None
    for layout in (">624Ii", "624Qi"):  # the second is larger than the object
        monkeypatch.setattr(data_libraries, "_MT19937_LAYOUT", layout)
        assert data_libraries.bit_generator_memory(np.random.MT19937(1)) is None


def test_loadtxt_opens_files_through_its_table(tmp_path, monkeypatch):
    (tmp_path / "rows").write_text("1")
    monkeypatch.setitem(data_libraries.file_openers(), None, lambda *_, **__: io.StringIO("2"))
    assert np.loadtxt(tmp_path / "rows") == 2, "NumPy has changed lib._datasource._file_openers"


# xarray


def test_a_file_manager_finds_its_file_in_a_cache_by_its_key():
    from xarray.backends import CachingFileManager

    manager = CachingFileManager(open, __file__)
    manager.acquire()
    assert data_libraries.has_open_file(manager)
    manager.close()
    assert not data_libraries.has_open_file(manager)
