"""Each kind of file gives its writer's values, or an error that names it and the cure."""

import ast
import bz2
import gzip
import io
import json
import lzma
import random
import re
import tarfile
import tracemalloc

import numpy as np
import pytest
import torch

import lazyres
from tests.support.arrays import numbers, opened, options_of, saved, url_of

pytestmark = pytest.mark.versions

DATA = numbers(6, 4)


def npy_with_header(text, data=b""):
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode() + data


def safetensors_with_header(header, data=b""):
    text = json.dumps(header).encode() if isinstance(header, dict) else header
    return len(text).to_bytes(8, "little") + text + data


def tensor_entry(dtype="I32", shape=(6, 4), offsets=(0, 96)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def written(function, *args, **kwargs):
    file = io.BytesIO()
    function(file, *args, **kwargs)
    return file.getvalue()


NPY = written(np.save, DATA)
NPZ = written(np.savez, x=DATA, y=DATA + 1)
COMPRESSED_NPZ = written(np.savez_compressed, x=DATA, y=DATA + 1)
SAFETENSORS = safetensors_with_header(
    {"y": tensor_entry(), "x": tensor_entry(offsets=(96, 192)), "__metadata__": {"a": "b"}},
    (DATA + 1).tobytes() + DATA.tobytes(),
)
NAMED = {"npz": NPZ, "compressed": COMPRESSED_NPZ, "safetensors": SAFETENSORS}


@pytest.fixture
def path(tmp_path):
    """Its name tells nothing of the format."""
    return tmp_path / "values.dat"


@pytest.fixture
def open_content(path):
    def open_content(content, *args, **kwargs):
        path.write_bytes(content)
        return opened(path, *args, **kwargs)

    return open_content


# .npy and .npz


@pytest.mark.quick
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_each_version_of_npy(path, version):
    names = ["é", "雪\\'😀"] if version == (3, 0) else ["é", "b"]
    if version == (2, 0):  # too many for version 1, and for the first request
        names = [f"field {number}" for number in range(4000)]
    data = np.ones(3, [(name, "u1") for name in names])
    array = opened(saved(path, data, version))
    assert array.dtype == data.dtype
    assert array[:].tobytes() == data.tobytes()


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_npy_from_python_2(open_content):
    header = "{'descr': '<i4', 'fortran_order': False, 'shape': (6L, 4L), }\n"
    assert open_content(npy_with_header(header, DATA.tobytes()))[5].tolist() == DATA[5].tolist()


@pytest.mark.parametrize("dtype", ["V0", []], ids=str)
def test_items_of_no_bytes(path, dtype):
    assert opened(saved(path, np.zeros((3, 2), dtype)))[[2, 0]].shape == (2, 2)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("dtype", [object, [("a", object)]], ids=str)
def test_objects_are_refused_and_never_unpickled(open_content, dtype):
    data = np.full(2, Trap(), object).astype(dtype)
    with pytest.raises(OSError, match=r"values\.dat holds pickled Python objects"):
        open_content(written(np.save, data))
    with pytest.raises(OSError, match=r"values\.dat.* holds pickled Python objects"):
        open_content(written(np.savez, x=data), "x")


@pytest.mark.parametrize(
    "data", [DATA, np.asfortranarray(DATA), DATA.view("i4,i4")], ids=["C", "Fortran", "records"]
)
def test_further_arrays_in_an_npy_are_not_left_out_in_silence(open_content, data):
    with pytest.raises(OSError, match=r"after its array.*np\.load") as caught:
        open_content(written(np.save, data) * 2)
    # Raw values have no Fortran order, and in an .npz the offset would be that within the member.
    assert "offset=" not in str(caught.value)


def test_raw_values_may_follow_an_npy_header(open_content):
    first = open_content(NPY + NPY, dtype="<i4", shape=(6, 4), offset=128)
    assert first[:].tolist() == DATA.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_entries_of_an_npz(server, bucket, save):
    entries = {"rows": DATA, "a/b": np.asfortranarray(DATA), "é": np.array(1.5), "none": DATA[:0]}
    save(bucket / "all.npz", **entries)
    for url, options in [
        (bucket / "all.npz", None),
        (url_of(bucket / "all.npz"), options_of(server)),
    ]:
        for name, data in {**entries, "rows.npy": DATA}.items():
            array = opened(url, name, storage_options=options)
            assert (array.shape, array.dtype) == (data.shape, data.dtype)
            assert array[...].tolist() == data.tolist()


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors", "raw"])
def test_a_row_of_a_large_remote_file_costs_one_request(server, bucket, kind):
    data = numbers(1000, 1000)
    content, arguments = {
        "npy": (written(np.save, data), {}),
        "npz": (written(np.savez, x=data), {"name": "x"}),
        "safetensors": (
            safetensors_with_header({"x": tensor_entry("I32", data.shape, (0, data.nbytes))})
            + data.tobytes(),
            {"name": "x"},
        ),
        "raw": (data.tobytes(), {"dtype": "i4", "shape": (-1, 1000)}),
    }[kind]
    (bucket / "x").write_bytes(content)
    at_start = server.stats()
    array = opened(url_of(bucket / "x"), storage_options=options_of(server), **arguments)
    assert array[1].tolist() == data[1].tolist()
    before = server.stats()
    assert (before - at_start)["bytes"] < 200_000
    assert array[700].tolist() == data[700].tolist()
    used = server.stats() - before
    assert (used["requests"], used["bytes"]) == (1, 4000)


@pytest.mark.parametrize("kind", NAMED)
def test_a_missing_or_wrong_name_lists_the_names(open_content, kind):
    with pytest.raises(KeyError, match=r"values\.dat needs a `name`\. It has: x, y\."):
        open_content(NAMED[kind])
    with pytest.raises(KeyError, match=r"values\.dat has no array 'z'\. It has: x, y\."):
        open_content(NAMED[kind], "z")


def test_a_long_list_of_names_is_shortened(open_content):
    header = {f"n{number:03}": tensor_entry("U8", [0], (0, 0)) for number in range(500)}
    with pytest.raises(KeyError, match=r"n029, and 470 more\."):
        open_content(safetensors_with_header(header), "x")


def test_an_npy_has_no_names(open_content):
    with pytest.raises(KeyError, match=r"values\.dat is a \.npy file, so it has no 'x'"):
        open_content(NPY, "x")


def test_a_file_of_torch_save_is_told_apart(path):
    torch.save({"x": torch.ones(2)}, path)
    with pytest.raises(OSError, match=r"values\.dat is a pickle from torch\.save"):
        opened(path, "x")


# safetensors

TORCH_TYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32
float64 complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


def bytes_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def test_every_type_reads_as_with_the_safetensors_library(path):
    library = pytest.importorskip("safetensors.torch", exc_type=ImportError)
    draws = np.random.default_rng(0)
    tensors = {"scalar": torch.tensor(1.5, dtype=torch.bfloat16), "empty": torch.ones(0, 3)}
    for name in filter(vars(torch).__contains__, TORCH_TYPES.split()):
        dtype = getattr(torch, name)
        noise = draws.integers(0, 2 if name == "bool" else 256, (5, 3, 4 * dtype.itemsize), "u1")
        tensors[name] = torch.from_numpy(noise).view(dtype)
    library.save_file(tensors, path, metadata={"format": "pt"})

    for name, tensor in library.load_file(path).items():
        array = opened(path, name)
        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
        indexes = [..., None]
        if tensor.ndim == 3:
            indexes += np.s_[2, -1, 1:4, (1, 2, 3), (..., 1), [4, 0], torch.tensor([3, 3])]
        # torch cannot index every type, but it can index integers of the same size.
        integers = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
        for index in indexes:
            value = array[index]
            assert (value.shape, value.dtype) == (integers[index].shape, tensor.dtype)
            assert bytes_of(value) == bytes_of(integers[index])


@pytest.mark.quick
def test_tensors_take_numpys_indexes_and_collate(open_content):
    array = open_content(SAFETENSORS, "x")
    assert array[::-1, 3:2:-1].tolist() == DATA[::-1, 3:2:-1].tolist()
    assert torch.utils.data.default_collate(list(array)).tolist() == DATA.tolist()
    assert np.asarray(array).tolist() == DATA.tolist()
    assert repr(array).endswith("values.dat: shape (6, 4), dtype torch.int32>")


def test_asarray_says_that_numpy_lacks_a_type(open_content):
    array = open_content(safetensors_with_header({"x": tensor_entry("BF16", [48])}, bytes(96)), "x")
    with pytest.raises(TypeError, match=r"NumPy has no bfloat16, the type of 'x' in .*values\.dat"):
        np.asarray(array)


# Raw values


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"dtype": "int32"}, DATA.ravel()),
        ({"dtype": np.int32, "shape": (-1, 4)}, DATA),
        ({"dtype": "i4", "shape": [-1, 2, 2], "offset": 16}, DATA[1:].reshape(5, 2, 2)),
        ({"dtype": "i4", "shape": 5, "offset": np.int64(4)}, DATA.ravel()[1:6]),
        ({"dtype": "i4", "shape": (), "offset": 8}, np.array(2, "i4")),
        ({"dtype": "i4", "offset": 96}, DATA.ravel()[:0]),
        ({"dtype": "(4,)i4"}, DATA),
        ({"dtype": ">u2"}, DATA.ravel().view(">u2")),
        ({"dtype": [("a", "i4"), ("b", "i4")]}, DATA.ravel().view([("a", "i4"), ("b", "i4")])),
    ],
)
def test_raw_values(open_content, arguments, expected):
    array = open_content(DATA.tobytes(), **arguments)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array[...].tolist() == expected.tolist()


def test_positions_beyond_32_bits(path):
    with open(path, "wb") as file:
        file.seek(5 << 30)
        file.write(bytes([1, 2, 3]))
    array = opened(path, dtype="u1")
    assert array[5 << 30 :].tolist() == [1, 2, 3]
    assert array[[-1, 0, 5 << 30]].tolist() == [3, 0, 1]
    path.unlink()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (-1, 5)}, r"no multiple of 20.*last 16 bytes, give shape=\(4, 5\)"),
        ({"offset": 1}, "no multiple of 4"),
        ({"offset": 100}, "is cut off"),
        ({"shape": (7, 4)}, "is cut off"),
    ],
)
def test_raw_values_that_do_not_fit_the_file(open_content, arguments, message):
    with pytest.raises(OSError, match=rf"values\.dat.*{message}"):
        open_content(DATA.tobytes(), dtype="i4", **arguments)


@pytest.mark.parametrize(
    ("content", "cure"),
    [
        *((content, "Leave out dtype") for content in (NPY, NPZ, SAFETENSORS)),
        (gzip.compress(bytes(100)), "Decompress it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (np.array([20240520, 1, 0] + [0] * 253, "<i4").tobytes(), "offset=1024"),
    ],
    ids=["npy", "npz", "safetensors", "gzip", "lfs", "llm.c"],
)
def test_a_header_is_never_taken_for_raw_values(open_content, content, cure):
    for shape in (None, 3):
        with pytest.raises((OSError, ValueError), match=rf"values\.dat.*{cure}"):
            open_content(content, dtype="u1", shape=shape)
    assert open_content(content, dtype="u1", shape=len(content))[:].tobytes() == content


TOKENS = np.random.default_rng(0).integers(0, 50257, 3000).astype("<u2")
LLM_C = np.array([20240520, 1, len(TOKENS)] + [0] * 253, "<i4").tobytes() + TOKENS.tobytes()


def write_tar(file, tar_format):
    member = tarfile.TarInfo("train.bin")
    member.size = len(LLM_C)
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as tar:
        tar.addfile(member, io.BytesIO(LLM_C))


PACKED = {
    "gzip": gzip.compress(LLM_C),
    "bzip2": bz2.compress(LLM_C),
    "xz": lzma.compress(LLM_C),
    "a tar": written(write_tar, tarfile.PAX_FORMAT),
    "tar": written(write_tar, tarfile.GNU_FORMAT),
    "zip": written(np.savez_compressed, x=TOKENS),
}


@pytest.mark.parametrize("offset", [0, 1024])
@pytest.mark.parametrize("kind", PACKED)
def test_a_packed_file_is_refused_at_any_offset(open_content, kind, offset):
    with pytest.raises((OSError, ValueError), match=rf"values\.dat is .*{kind}"):
        open_content(PACKED[kind], dtype="u1", offset=offset)


@pytest.mark.parametrize("magic", [20240520, 20240801])
def test_an_offset_within_an_llm_c_header_is_refused(open_content, magic):
    content = magic.to_bytes(4, "little") + LLM_C[4:]
    with pytest.raises(OSError, match="offset=1024"):
        open_content(content, dtype="<u2", offset=256)
    assert open_content(content, dtype="<u2", offset=1024)[:].tolist() == TOKENS.tolist()


@pytest.mark.parametrize(
    "start", [[35615, 8], [19280, 1027], [19280, 1541], [5, 6, 0, 0, 32123], [55432, 308]], ids=str
)
def test_tokens_that_begin_with_a_magic_number_are_read(open_content, start):
    tokens = np.append(start, TOKENS).astype("<u2")
    assert open_content(tokens.tobytes(), dtype="<u2")[:].tolist() == tokens.tolist()


@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("shape", [None, (-1, 4), (2, 7)], ids=str)
@pytest.mark.parametrize(
    "start", [NPZ, SAFETENSORS, LLM_C, PACKED["gzip"]], ids=["zip", "safetensors", "llm.c", "gzip"]
)
def test_a_refusal_states_the_shape_that_reads_the_values(open_content, start, shape, offset):
    content = start[:16] + TOKENS.tobytes()
    with pytest.raises((OSError, ValueError)) as caught:
        open_content(content, dtype="u2", shape=shape, offset=offset)
    exact = ast.literal_eval(re.search(r"give shape=(\(.*\))", str(caught.value))[1])
    array = open_content(content, dtype="u2", shape=exact, offset=offset)
    assert array[:].tobytes() == content[offset:]
    assert array.shape[1:] == ((4,) if shape == (-1, 4) else ())


def test_an_offset_within_an_npy_header_is_refused(open_content):
    with pytest.raises(ValueError, match="Leave out dtype"):
        open_content(NPY, dtype="i4", offset=64)


def test_raw_values_without_a_dtype_ask_for_one(open_content):
    with pytest.raises(OSError, match=r'values\.dat does not start as.*dtype="uint16"'):
        open_content(DATA.tobytes())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (-1, 4)}, "need a dtype"),
        ({"offset": 8}, "need a dtype"),
        ({"name": "x", "dtype": "u2"}, "have no name"),
        ({"name": np.uint16}, "must be a string"),
        ({"dtype": torch.bfloat16}, "one of NumPy's"),
        ({"dtype": object}, "fixed size"),
        ({"dtype": str}, "fixed size"),
        ({"dtype": "u2", "shape": (4, -1)}, "first length may be -1"),
        ({"dtype": "u2", "shape": (-1, 0)}, "first length may be -1"),
        ({"dtype": "u2", "shape": (1.5,)}, "take integers"),
        ({"dtype": "u2", "offset": -2}, "cannot be -2"),
        ({"cache_dir": "folder"}, "without cache"),
    ],
)
def test_a_mistake_is_raised_where_the_field_is_declared(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lazyres.array("x", **arguments)


# Damage


@pytest.fixture
def memory_cap():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 << 20


def npy_of(descr="'<i4'", shape="(6, 4)"):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"
    return npy_with_header(text, DATA.tobytes())


def safetensors_of(**changes):
    return safetensors_with_header({"x": tensor_entry(**changes)}, DATA.tobytes())


BAD_FILES = {
    "huge shape": npy_of(shape=(10**9, 10**9)),
    "shape beyond 64 bits": npy_of(shape=(0, 2**70)),
    "negative shape": npy_of(shape=(-6, -4)),
    "too many axes": npy_of(shape=(24,) + (1,) * 100),
    "huge item": npy_of(descr="'V2000000000'"),
    "unknown type": npy_of(descr="'q9'"),
    "type with a shape": npy_of(descr="('<i4', (4,))", shape="(6,)"),
    "code": npy_of(shape="__import__('os').abort()"),
    "deep nesting": npy_with_header("(" * 5000),
    "long header": npy_with_header(" " * 300_000),
    "header beyond the file": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{",
    "version": b"\x93NUMPY\x04\x00" + NPY[8:],
    "tensor: huge shape": safetensors_of(shape=(10**9, 10**9)),
    "tensor: negative shape": safetensors_of(shape=(-6, -4)),
    "tensor: shape of floats": safetensors_of(shape=(6.0, 4)),
    "tensor: wrong size": safetensors_of(dtype="I16"),
    "tensor: unknown type": safetensors_of(dtype="F6_E2M3"),
    "tensor: half a byte": safetensors_of(dtype="F4", shape=(64, 3)),
    "tensor: gap": safetensors_of(shape=[23], offsets=(4, 96)),
    "tensor: rest": safetensors_of(shape=[23], offsets=(0, 92)),
    "tensor: overlap": safetensors_with_header(dict.fromkeys("xy", tensor_entry()), bytes(96)),
    "tensor: no entry": safetensors_with_header({"x": "no entry"}),
    "tensor: deep nesting": safetensors_with_header(b'{"x": ' + b"[" * 100_000),
    "tensor: header beyond the file": b"\xff\xff\xff\xff" + SAFETENSORS[4:],
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_header_that_cannot_be_right_is_an_error(open_content, memory_cap, kind):
    with pytest.raises(OSError, match=r"values\.dat"):
        open_content(BAD_FILES[kind], "x" if kind.startswith("tensor") else None)


@pytest.mark.parametrize("kind", ["npy", *NAMED])
def test_a_file_that_is_cut_anywhere_is_an_error(open_content, kind):
    content = NAMED.get(kind, NPY)
    for size in range(len(content)):
        with pytest.raises(OSError, match=r"values\.dat"):
            open_content(content[:size], "x" if kind in NAMED else None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["npy", *NAMED])
def test_a_damaged_file_gives_the_right_bytes_or_an_error(open_content, memory_cap, kind):
    """Only a zip has checksums. In the other formats, damage to the values cannot be seen."""
    content = NAMED.get(kind, NPY)
    end_of_header = {"npy": 128, "safetensors": len(content) - 192}.get(kind, len(content))
    draws = random.Random(0)
    for _ in range(300):
        damaged = bytearray(content)
        damaged[draws.randrange(end_of_header)] ^= draws.choice([1, 2, 4, 16, 128, 255])
        try:
            array = open_content(damaged, "x" if kind in NAMED else None)
            outcome = np.asarray(array).tobytes()
            array.close()
        except (OSError, KeyError) as error:
            outcome = str(error)
        assert outcome == DATA.tobytes() or "values.dat" in str(outcome)
