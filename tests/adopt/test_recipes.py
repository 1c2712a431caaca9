"""Which values are handles, and that a reopened one equals the original."""

import copy
import gzip
import io
import mmap
import pickle
import socket
import sqlite3
import sys
import tempfile
import zipfile

import boto3
import botocore
import fsspec
import h5py
import lmdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import lazyres
from lazyres import ResourceError
from lazyres._adopt.handles import recognise
from lazyres._adopt.recipes import field_for
from tests.support import in_forked_child, run_script
from tests.support.adopt import Holds, advised_line, travelled
from tests.support.shapes import ROWS, open_db

pytestmark = pytest.mark.quick

ENDPOINT = "http://127.0.0.1:9"  # never contacted


def reopened(value):
    return travelled(lazyres.adopt(Holds(value=value))).value


def advice_for(value):
    """Return the call that `adopt` advises when it refuses the value."""
    with pytest.raises(ResourceError) as caught:
        lazyres.adopt(Holds(value=value))
    return advised_line(caught.value)


def test_an_hdf5_file_keeps_its_options(data):
    options = {"driver": "core", "rdcc_nbytes": 4321, "rdcc_nslots": 11}
    file = reopened(h5py.File(data / "rows.h5", "r", libver="latest", **options))
    plist = file.id.get_access_plist()
    assert (file.driver, file.mode, plist.get_cache()[1:3]) == ("core", "r", (11, 4321))
    assert file.libver[0] != "earliest"


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
def test_an_hdf5_file_keeps_its_locking(data, locking):
    """Old versions of HDF5 do not report it, and all refuse to open the file with another."""
    with h5py.File(data / "rows.h5", "r", locking=locking) as file:
        pickled = pickle.dumps(lazyres.adopt(Holds(value=file)))
        assert pickle.loads(pickled).value["group/rows"][0].tobytes() == ROWS[0]
    alone = pickle.loads(pickled)
    assert alone.value
    with pytest.raises(OSError, match="locking"):
        h5py.File(data / "rows.h5", "r", locking=not locking)


def test_an_hdf5_file_that_is_read_beside_its_writer_may_grow(tmp_path):
    with h5py.File(tmp_path / "live.h5", "w", libver="latest") as file:
        file["rows"] = [1]
    with h5py.File(tmp_path / "live.h5", "r", swmr=True) as file:
        pickled = pickle.dumps(lazyres.adopt(Holds(file=file)))
    with h5py.File(tmp_path / "live.h5", "r+") as file:
        file["more"] = [2]
    dataset = pickle.loads(pickled)
    assert (dataset.file.swmr_mode, list(dataset.file)) == (True, ["more", "rows"])


def test_a_dataset_behind_an_external_link_is_reopened_from_its_own_file(data):
    with h5py.File(data / "links.h5", "w") as file:
        file["elsewhere"] = h5py.ExternalLink("rows.h5", "/group/rows")
    assert reopened(h5py.File(data / "links.h5")["elsewhere"])[3].tobytes() == ROWS[3]


def test_an_lmdb_keeps_its_options(tmp_path):
    path = str(tmp_path / "single.mdb")
    lmdb.open(path, subdir=False).close()
    options = {"subdir": False, "lock": False, "readahead": False, "meminit": False}
    env = lmdb.open(path, readonly=True, max_readers=7, map_size=1 << 25, **options)
    dataset = lazyres.adopt(Holds(env=env))

    def settings():
        return dataset.env.flags(), dataset.env.max_readers(), dataset.env.info()["map_size"]

    assert in_forked_child(settings) == settings()


def test_a_worker_can_open_named_databases_itself(data):
    dataset = lazyres.adopt(Holds(env=open_db(data, "named", max_dbs=1)))
    rows = in_forked_child(lambda: dataset.env.begin(dataset.env.open_db(b"rows")).get(b"2"))
    assert rows == ROWS[2]
    assert dataset.env.open_db(b"decoys") is not None  # looking has not used up the one place


def test_a_database_is_adopted_although_it_comes_before_its_environment(data):
    env = open_db(data, "named", max_dbs=2)
    dataset = lazyres.adopt(Holds(rows=env.open_db(b"rows"), env=env))
    assert in_forked_child(lambda: dataset.env.begin(dataset.rows).get(b"2")) == ROWS[2]


def test_a_kept_transaction_does_not_see_later_writes(data):
    pickled = pickle.dumps(lazyres.adopt(Holds(txn=open_db(data).begin())))
    with lmdb.open(str(data / "db")) as env, env.begin(write=True) as txn:
        txn.put(b"0", b"other")
    with pytest.raises(ResourceError, match="was written to"):
        pickle.loads(pickled).txn.get(b"0")


def test_archives_keep_their_options(data):
    np.savez(data / "objects.npz", names=np.array([{"a": 1}]))
    assert reopened(np.load(data / "objects.npz", allow_pickle=True))["names"][0] == {"a": 1}
    with pytest.raises(ValueError, match="allow_pickle"):
        reopened(np.load(data / "objects.npz"))["names"]
    archive = zipfile.ZipFile((data / "rows.zip").open("rb"))
    archive.setpassword(b"word")
    dataset = lazyres.adopt(Holds(value=archive))
    assert copy.deepcopy(dataset).value.pwd == copy.copy(dataset).value.pwd == b"word"
    assert reopened(archive).pwd is None


def test_a_binary_file_keeps_its_position_and_its_buffer(data):
    file = (data / "rows.bin").open("rb", buffering=24)
    file.read(len(ROWS[0]))
    assert reopened(file).peek() == b"".join(ROWS[1:])[:24]


def test_a_filesystem_on_an_archive_is_found_from_another_folder(data, monkeypatch):
    monkeypatch.chdir(data)
    filesystem = fsspec.filesystem("zip", fo="rows.zip")
    monkeypatch.chdir(data.parent)
    twin = reopened(filesystem)
    assert twin is not filesystem
    assert twin.cat_file("4") == ROWS[4]


@pytest.fixture(scope="module", params="CF")
def cube(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("cube") / "cube.bin"
    path.write_bytes(bytes(5001) + np.arange(4 * 5 * 6, dtype=">i4").tobytes())
    return np.memmap(path, ">i4", "r", offset=5001, shape=(4, 5, 6), order=request.param)


@given(index=basic_indices((4, 5, 6), min_dims=1, allow_newaxis=True))
def test_any_view_of_a_memmap_is_reopened_exactly(cube, index):
    for view in (cube[index], np.asarray(cube)[index].T):
        twin = reopened(view)
        assert (type(twin), twin.dtype, twin.tolist()) == (type(view), view.dtype, view.tolist())
        assert not view.size or (twin.strides, twin.flags.writeable) == (view.strides, False)


REFUSED = {
    "a writable file": lambda data: (data / "rows.bin").open("r+b"),
    "a text file": lambda data: (data / "rows.bin").open(encoding="latin-1"),
    "a compressed file": lambda data: gzip.GzipFile(data / "rows.gz", "wb"),
    "an HDF5 file": lambda data: h5py.File(data / "rows.h5", "r+"),
    "an HDF5 dataset": lambda data: h5py.File(data / "rows.h5", "a")["hex"],
    "an HDF5 group": lambda data: h5py.File((data / "rows.h5").open("rb"))["group"],
    "a zip file": lambda data: zipfile.ZipFile(data / "rows.zip", "a"),
    "a file inside a zip file": lambda data: zipfile.ZipFile(data / "rows.zip").open("0"),  # noqa: SIM115
    "a NumPy memmap": lambda data: np.memmap(data / "rows.bin"),
    "a memory map": lambda data: mmap.mmap(-1, 1),
    "an lmdb environment": lambda data: lmdb.open(str(data / "db")),
    "an lmdb cursor": lambda data: open_db(data).begin().cursor(),
    "an sqlite connection": lambda data: sqlite3.connect(data / "rows.db"),
    "an sqlite cursor": lambda data: sqlite3.connect(data / "rows.db").cursor(),
    "a socket": lambda data: socket.socket(),
    "a boto3 resource": lambda data: boto3.resource("s3", endpoint_url=ENDPOINT).Bucket("b"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_handle_that_cannot_be_reopened_exactly_is_refused(kind, data):
    value = REFUSED[kind](data)
    assert not recognise(value).reopenable
    with pytest.raises(ResourceError, match=rf"Holds\.value holds {kind},") as caught:
        lazyres.adopt(Holds(value=value))
    line = advised_line(caught.value)
    assert compile(line, "the advice", "eval").co_names[:2] == ("lazyres", "adopt")


def test_a_temporary_file_is_found_inside_its_wrapper():
    with tempfile.NamedTemporaryFile() as file, pytest.raises(ResourceError, match="writable"):
        lazyres.adopt(Holds(value=file))


def test_the_field_for_a_writable_file_does_not_truncate_it(data):
    with (data / "log.txt").open("w") as file:
        assert "'a'" in advice_for(file)


def test_fields_hold_no_secrets():
    url = ENDPOINT.replace("//", "//user:hush@")
    keys = {"aws_access_key_id": "hush", "aws_secret_access_key": "hush"}
    client = boto3.Session().client("s3", endpoint_url=url, **keys)
    filesystem = fsspec.filesystem("s3", secret="hush", client_kwargs={"endpoint_url": url, **keys})
    for field in (field_for(recognise(client)), field_for(recognise(filesystem))):
        assert ENDPOINT in field
        assert "hush" not in field


def test_the_field_for_an_unsigned_client_is_anonymous():
    config = botocore.config.Config(signature_version=botocore.UNSIGNED)
    client = boto3.Session().client("s3", endpoint_url=ENDPOINT, config=config)
    assert "value=lazyres.s3_client(anonymous=True" in advice_for(client)


def test_recognising_runs_none_of_a_values_own_code(data):
    class Touchy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    values = [Touchy(), io.BytesIO(), sys.stdout, np.zeros(1), zipfile.ZipFile(io.BytesIO(), "w")]
    assert [recognise(value) for value in values] == [None] * len(values)


def test_adopting_imports_no_backend(tmp_path):
    script = """
        import sys, lazyres

        @lazyres.declare
        class Plain:
            def __init__(self):
                self.file = open(__file__, "rb")

        lazyres.adopt(Plain())
        print({"torch", "numpy", "h5py", "lmdb", "boto3", "fsspec"} & set(sys.modules))
    """
    assert run_script(tmp_path, script).strip() == "set()"


def test_a_transaction_of_an_unknown_lmdb_is_refused_with_the_field_to_declare(data, monkeypatch):
    monkeypatch.setattr(lmdb, "__version__", "4.0.0")
    with pytest.raises(ResourceError, match=r"txn=lazyres\.LazyResource.*lmdb\.open.*\.begin\(\)"):
        lazyres.adopt(Holds(txn=open_db(data).begin()))


def test_a_file_whose_buffer_size_is_unknown_is_refused_with_the_field_to_declare(
    data, monkeypatch
):
    monkeypatch.setattr("lazyres._adopt.recipes.files.buffer_size", lambda file: None)
    refusal = pytest.raises(ResourceError, match=r"file=lazyres\.LazyResource.*open\(.*'rb'\)")
    with (data / "rows.bin").open("rb") as file, refusal:
        lazyres.adopt(Holds(file=file))
