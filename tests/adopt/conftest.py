import pytest

from tests.support.shapes import write_files


@pytest.fixture
def data(tmp_path):
    """A folder with the same rows in every format."""
    write_files(tmp_path)
    return tmp_path
