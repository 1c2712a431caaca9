"""A `Layout` is all that `DirectReader` needs to know of a format."""

import numpy as np
import pytest

from lazyres._formats.arrays.direct import DirectReader, Layout
from tests.support.storage import file_at

pytestmark = pytest.mark.quick

DATA = np.arange(120, dtype=">i4").reshape(6, 4, 5)
HEADER = b"a header of any format"


@pytest.fixture
def read(tmp_path):
    path = tmp_path / "array.bin"
    path.write_bytes(HEADER + DATA.tobytes())
    layout = Layout.contiguous(DATA.shape, DATA.dtype, offset=len(HEADER))
    reader = DirectReader(layout, is_remote=False, label="array.bin")
    with file_at(path) as file:
        yield lambda index: reader.read(file, index)


@pytest.mark.parametrize("index", np.s_[2, -1, 1:4, ::4, [0, 1, 5], (..., 3), (1, 2, 3)], ids=str)
def test_an_array_behind_a_header_reads_as_in_numpy(read, index):
    assert read(index).tolist() == DATA[index].tolist()


@pytest.mark.parametrize("index", np.s_[6, ::-1, [3, 1], "name", None], ids=str)
def test_any_other_index_is_left_to_the_format(read, index):
    assert read(index) is None
