import collections
import contextlib
import errno
import gc
import gzip
import io
import os
import pickle
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import lazyres
from tests.support import in_forked_child, shown
from tests.support.dicts import SAVERS, Labels, OnLoad, bytes_of, cached_files, saved, through_cache

pytestmark = pytest.mark.versions

DATA = {f"key {i}": {"row": np.arange(5.0) + i, "label": "é" * i} for i in range(30)}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_format_is_told_by_content_and_refused_when_cut_off(tmp_path, save):
    data = {**DATA, "tensor": torch.arange(3)}
    content = save(data)
    labels = through_cache(tmp_path, content)
    assert list(labels) == list(data)
    np.testing.assert_equal({key: labels[key] for key in DATA}, DATA)
    assert labels["tensor"].tolist() == [0, 1, 2]
    for length in (len(content) // 2, len(content) - 1):
        with pytest.raises(ValueError, match=r"labels\.pkl: it may be cut off"):
            through_cache(tmp_path, content[:length])


@pytest.mark.parametrize("protocol", [0, 2])
def test_python_2_strings_are_read_as_latin_1(protocol, tmp_path):
    # Written by Python 2.7's cPickle, with NumPy 1.16.
    content = (Path(__file__).parent / "data" / f"python2-protocol{protocol}.pkl").read_bytes()
    wanted = {"café": "naïve", "名": 2**70, "row": np.array([200, 1, 255], np.uint8), "set": {1}}
    np.testing.assert_equal(dict(through_cache(tmp_path, content)), wanted)


class Attributes(dict):
    __getattr__ = dict.get  # as in many configuration classes

    def __reduce_ex__(self, protocol):
        return Attributes, (list(self.items()),)


@pytest.mark.parametrize(
    "kind", [collections.OrderedDict, collections.Counter, collections.UserDict, Attributes]
)
def test_dict_subclasses_keep_their_own_order(tmp_path, kind):
    data = kind({"a": 1, "b": 2})
    if kind is collections.OrderedDict:
        data.move_to_end("a")
    assert list(through_cache(tmp_path, data).items()) == list(data.items())


@pytest.mark.parametrize("name", ["protocol 4", "joblib 0", "torch", "old torch"])
def test_tensors_saved_on_a_gpu_load_on_the_cpu(tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        content = SAVERS[name]({"a": np.ones(2), "b": torch.arange(3)})
    assert b"cuda:7" in content
    tensor = through_cache(tmp_path, content)["b"]
    assert (tensor.device.type, tensor.tolist()) == ("cpu", [0, 1, 2])


def with_wrong_checksum(content):
    return content[:-8] + bytes(4) + content[-4:]


BAD_FILES = {
    "it is empty": b"",
    "of type list, not a dict": pickle.dumps([1]),
    "of type int, not a dict": pickle.dumps(7),
    "a NumPy .npy file": bytes_of(lambda data, file: np.save(file, data), {"a": 1}),
    "a NumPy .npz file": bytes_of(lambda data, file: np.savez(file, **data), {"a": 1}),
    "JSON": b'{"a": 1}',
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "not a pickle": b"image,label\n1,cat\n",
    "CRC check failed": with_wrong_checksum(gzip.compress(pickle.dumps(DATA))),
}


@pytest.mark.parametrize(("reason", "content"), BAD_FILES.items(), ids=BAD_FILES)
def test_bad_file_is_named_with_the_reason_and_leaves_nothing(tmp_path, reason, content):
    with pytest.raises(ValueError, match=rf"labels\.pkl: .*{reason}"):
        through_cache(tmp_path, content)
    assert cached_files(tmp_path) == []
    assert (tmp_path / "labels.pkl").read_bytes() == content


def test_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pkl"):
        len(Labels(tmp_path / "absent.pkl").labels)


@pytest.mark.parametrize("where", [b"their_project\nBox", b"collections\nBox"])
def test_missing_class_is_named_with_the_childs_traceback(tmp_path, where):
    with pytest.raises(lazyres.ResourceError, match=r"labels\.pkl.*(their_project|Box)") as caught:
        through_cache(tmp_path, b"}K\x00c" + where + b"\ns.")
    assert "in find_class" in shown(caught.value)


@pytest.mark.parametrize(
    ("package", "content"), [("joblib", SAVERS["joblib 0"](DATA)), ("lz4", b"\x04\x22\x4d\x18")]
)
def test_missing_package_is_named_with_what_to_install(tmp_path, monkeypatch, package, content):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"labels\.pkl.*pip install {package}"):
        through_cache(tmp_path, content)


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_further_pickles_are_an_error(tmp_path, save):
    for rest in (save(DATA), save({})):
        with pytest.raises(ValueError, match=r"labels\.pkl: it goes on after its first pickle"):
            through_cache(tmp_path, save(DATA) + rest)
    assert cached_files(tmp_path) == []


@pytest.mark.parametrize("name", ["protocol 4", "torch", "old torch"])
def test_padding_is_no_further_pickle_and_hides_none(tmp_path, name):
    padded = SAVERS[name](DATA) + bytes(5000)
    assert list(through_cache(tmp_path, padded)) == list(DATA)
    with pytest.raises(ValueError, match="goes on after its first pickle"):
        through_cache(tmp_path, padded + pickle.dumps({"more": 1}))


def archive_of(open_archive, add):
    buffer = io.BytesIO()
    with open_archive(buffer) as archive:
        add(archive)
    return buffer.getvalue()


OTHER_KINDS = {
    "JSON list": b'[{"id": 1}]',
    "CSV": b"class,file\ncat,1\ndog,2\n",
    "CSV that starts like zlib": b"x,y\n1,2\n",
    "gzipped text": gzip.compress(b"The cat sat.\n"),
    "parquet": b"PAR1\x15\x04" + bytes(50) + b"PAR1",
    "sqlite": b"SQLite format 3\0" + bytes(100),
    "safetensors": (640).to_bytes(8, "little") + b"{}".ljust(640),
    "zip": archive_of(
        lambda file: zipfile.ZipFile(file, "w"), lambda z: z.writestr("a.pkl", pickle.dumps({}))
    ),
    "tar": archive_of(
        lambda file: tarfile.TarFile(fileobj=file, mode="w"),
        lambda tar: tar.addfile(tarfile.TarInfo("dict.pkl")),
    ),
    "pickle whose code fails": pickle.dumps({"a": OnLoad(int, "one")}),
    "old pickle whose code fails": pickle.dumps({"a": OnLoad(int, "one")}, 2),
}


@pytest.mark.parametrize("content", OTHER_KINDS.values(), ids=OTHER_KINDS)
def test_intact_file_is_not_called_cut_off(tmp_path, content):
    with pytest.raises(ValueError, match=r"pkl: it is .*\. (Load|Unpack|Check) ") as caught:
        through_cache(tmp_path, content)
    assert "cut off" not in str(caught.value)


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_lack_of_memory_is_named(tmp_path, allocate):
    with pytest.raises(MemoryError, match=r"labels\.pkl: memory has run out"):
        through_cache(tmp_path, {"a": OnLoad(allocate, 1 << 58)})


def test_lack_of_descriptors_is_never_blamed_on_the_file_or_the_folder(tmp_path):
    def errors():
        import resource

        seen, kept = set(), []
        # The first build would release inherited files, and the collector earlier tests' garbage.
        through_cache(tmp_path, {})
        gc.disable()
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20,) * 2)
        with contextlib.suppress(OSError):
            while True:
                kept.append(os.dup(0))
        while True:
            try:
                return seen, len(Labels(path).labels)
            except OSError as error:
                seen.add((error.errno, "another folder" in str(error)))
                os.close(kept.pop())

    (tmp_path / "data").mkdir()
    path = saved(tmp_path / "data", DATA)
    assert in_forked_child(errors) == ({(errno.EMFILE, False)}, 30)
