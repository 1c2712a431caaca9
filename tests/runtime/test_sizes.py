import numpy as np
import pytest

import lazyres
from lazyres._runtime.sizes import format_size, parse_size

pytestmark = [pytest.mark.versions, pytest.mark.quick]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("20GB", 20 * 10**9),
        (" 20 gb\n", 20 * 10**9),
        ("20\N{NO-BREAK SPACE}GB", 20 * 10**9),
        ("1.5T", 15 * 10**11),
        ("512MiB", 512 << 20),
        ("2Gi", 2 << 30),
        (".5kB", 500),
        ("4096", 4096),
        ("10 B", 10),
        (2e10, 20 * 10**9),
        (np.int64(7), 7),
    ],
)
def test_a_size_is_read_as_people_type_it(size, expected):
    assert parse_size(size, "cache") == expected


@pytest.mark.parametrize(
    "size", ["", "GB", "1,5GB", "20GBs", "-1GB", "0", "50%", 0, -5, True, float("nan"), None, [1]]
)
def test_what_is_no_size_shows_the_accepted_forms(size):
    with pytest.raises(ValueError, match=r'cache=.* is not a size.*"512MiB"'):
        parse_size(size, "cache")


@pytest.mark.parametrize("size", [20, "20", 0.5e3])
def test_a_cache_size_that_lacks_its_unit_is_refused(size):
    with pytest.raises(ValueError, match=r"too few to hold an entry. Add a unit"):
        lazyres.object_store("s3://bucket", cache=size)


def test_a_size_is_shown_in_the_unit_that_suits_it():
    shown = [format_size(count) for count in (0, 999, 1000, 1_500_000_000)]
    assert shown == ["0 B", "999 B", "1.0 KB", "1.5 GB"]
