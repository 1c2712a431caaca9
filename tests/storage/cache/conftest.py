import os
import uuid

import pytest

from testbed import slow_s3
from tests.support.cache import Bucket


@pytest.fixture(scope="package")
def s3_root(tmp_path_factory):
    return tmp_path_factory.mktemp("s3")


@pytest.fixture(scope="package")
def s3(s3_root):
    with slow_s3.running(s3_root, indexes=True) as endpoint:
        yield endpoint


@pytest.fixture
def new_bucket(s3, s3_root, tmp_path):
    """Makes empty buckets, whose fields all have the cache folder `tmp_path / "cache"`."""

    def make():
        os.mkdir(folder := s3_root / uuid.uuid4().hex)
        return Bucket(s3, folder, tmp_path / "cache")

    return make


@pytest.fixture
def bucket(new_bucket):
    return new_bucket()
