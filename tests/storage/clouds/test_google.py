"""What is particular to `gs://`: generations, tokens, gcsfs's options, and listing by offsets."""

import hashlib
import itertools
import json
import os
import random

import fsspec
import pytest

import lazyres
from lazyres._storage.clouds import google
from testbed.clouds import Google
from tests.support import epoch, loader, shown

pytestmark = pytest.mark.versions

DATA = random.Random(0).randbytes(600_000)


@pytest.fixture
def cloud():
    with Google() as cloud:
        cloud.put("a", DATA)
        yield cloud


def logins(cloud):
    return cloud.requests.count("POST /token")


def test_a_bucket_with_versioning_goes_on_serving_an_open_file(cloud, store_on):
    cloud.has_versioning = True
    store = store_on(cloud)
    with store.open("a") as file:
        cloud.put("a", DATA[::-1])
        assert file.read() == DATA
    assert store["a"] == DATA[::-1]


@pytest.mark.parametrize("spelling", ["#", "?generation="])
def test_a_generation_can_be_named(cloud, store_on, value_of, spelling):
    cloud.has_versioning = True
    cloud.put("dict", b"(dp0\nVold\np1\nI1\ns.")
    key = f"dict{spelling}{cloud.blobs['dict'].generation}"
    cloud.put("dict", b"newer")
    field = lazyres.pickle_dict(f"{cloud.url}/{key}", storage_options=cloud.options)
    assert dict(value_of(field)) == {"old": 1}
    assert store_on(cloud, version_aware=True).read(key, 6, 9) == b"old"
    assert key not in store_on(cloud)


def test_fields_share_one_token(cloud, value_of):
    cloud.is_private = True
    options = cloud.options
    for number in range(20):
        cloud.put(f"{number}/a", b"private")
        assert value_of(lazyres.object_store(f"{cloud.url}/{number}", **options))["a"] == b"private"
    assert logins(cloud) == 1


def test_a_token_is_renewed_before_it_expires(cloud, store_on, monkeypatch):
    monkeypatch.setattr(google, "_SECONDS_BETWEEN_LOGINS", 0)
    cloud.is_private = True
    cloud.token_seconds = 60
    store = store_on(cloud)
    assert store["a"] == DATA
    cloud.tokens.clear()
    assert store["a"] == DATA
    assert len(cloud.requests) == 4


def test_a_service_accounts_file_serves_workers(cloud, tmp_path, quick_start_method):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"client_email": "a@example.invalid", "token_uri": f"{cloud.endpoint}/token"}
    (tmp_path / "key.json").write_text(json.dumps({**account, "private_key": key.decode()}))
    cloud.is_private = True
    dataset = Bytes({"endpoint_url": cloud.endpoint, "token": str(tmp_path / "key.json")})
    assert dataset[0] == DATA[:1]
    assert b"".join(epoch(loader(lazyres.Concurrent(dataset), quick_start_method))) == DATA[:16]


class Bytes(lazyres.LazyDataset):
    store = lazyres.object_store("gs://bucket", storage_options=lambda self: self.options)

    def __init__(self, options):
        self.options = options

    def __len__(self):
        return 16

    def __getitem__(self, i):
        return self.store.read("a", i, i + 1)


def test_a_refused_login_is_a_permission_error_without_the_token(cloud, store_on, no_backoff):
    anonymous = store_on(cloud)
    cloud.is_private = True
    with pytest.raises(PermissionError, match=r"Anonymous caller.*gs://bucket/a"):
        anonymous["a"]
    store = store_on(cloud)
    assert store["a"] == DATA
    token = cloud.tokens.pop()
    with pytest.raises(PermissionError, match="gs://bucket/a") as caught:
        store["a"]
    assert token not in shown(caught.value)
    cloud.faults = itertools.repeat(400)  # also from the source of tokens
    with pytest.raises(PermissionError, match="gs://bucket/a"):
        store_on(cloud)["a"]


def test_an_outage_of_the_source_of_tokens_is_borne(cloud, store_on, no_backoff):
    cloud.is_private = True
    cloud.faults = iter([400] * 3)  # Google's library would sleep after a 503, and then fail alike
    assert store_on(cloud)["a"] == DATA
    assert logins(cloud) == 4


def test_requester_pays(cloud, store_on):
    cloud.payer = "my project"
    with pytest.raises(OSError, match="requester pays"):
        store_on(cloud)["a"]
    for options in (
        {"requester_pays": cloud.payer},
        {"requester_pays": True, "project": cloud.payer},
    ):
        store = store_on(cloud, **options)
        assert (store.list(), store["a"], store.size("a")) == (["a"], DATA, len(DATA))


def test_the_endpoint_may_come_from_the_environment(cloud, value_of, monkeypatch):
    with Google() as other:
        other.put("a", b"other")
        for server in (cloud, other):
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
            store = value_of(lazyres.object_store("gcs://bucket", token="anon"))
            assert store["a"] == server.blobs["a"].data


def test_options_of_aiohttp_are_left_to_gcsfs_without_its_own_listing(cloud, store_on, monkeypatch):
    """gcsfs's `find` ends after ten million objects. Its class with gRPC would hang in a worker."""
    from gcsfs.core import GCSFileSystem

    monkeypatch.delattr(GCSFileSystem, "_find")
    cloud.put("b/c", b"second page")
    cloud.page_size = 1
    seen = set()
    answer = cloud.answer
    cloud.answer = lambda r, *rest: seen.add(r.headers["X-Mine"]) or answer(r, *rest)
    store = store_on(cloud, session_kwargs={"headers": {"X-Mine": "1"}})
    assert dict(store) == {"a": DATA, "b/c": b"second page"}
    assert seen == {"1"}
    assert fsspec.get_filesystem_class("gs") is GCSFileSystem


NAMES = {
    "numbers": lambda number: f"img/{number:06}.jpg",
    "hashes": lambda number: hashlib.md5(b"%d" % number).hexdigest(),
    "short": str,  # each guess at a cut is a key
    "accents": lambda number: f"{'aé雪 '[number % 4]}/{number}",
}


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_a_listing_in_ranges_has_each_key_once(cloud, store_on, name):
    cloud.page_size = 40
    keys = sorted(map(name, range(3000)))
    for key in keys:
        cloud.put(f"data/{key}", b"")
    cloud.put("data0", b"")
    assert store_on(cloud).list("data/") == [f"data/{key}" for key in keys]
    assert any("endOffset" in request for request in cloud.requests)
    assert len(cloud.requests) < 2 * len(keys) / cloud.page_size


@pytest.mark.parametrize("ignored", ["startOffset", "endOffset"])
def test_an_emulator_that_ignores_offsets_is_listed_page_by_page(cloud, ignored):
    cloud.page_size = 20
    for number in range(600):
        cloud.put(f"{number:04}", b"")
    answer = cloud.answer
    cloud.answer = lambda request, path, query: answer(request, path, {**query, ignored: ""})
    root = lazyres.mount(cloud.url, **cloud.options)
    assert os.listdir(root) == sorted(cloud.blobs)
