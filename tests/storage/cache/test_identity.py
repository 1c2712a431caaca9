"""A source's identity names its files in the cache and its mount's root, so it never changes."""

import types

import pytest

from lazyres._storage.cache.identity import source_identity

pytestmark = pytest.mark.quick

URL = "https://example.invalid/data/"


def identity_of(url, options):
    return source_identity(types.SimpleNamespace(identity=url, is_on_disk=False), url, options)


@pytest.mark.parametrize(
    ("url", "options", "text"),
    [
        (URL, {}, URL + "{}"),
        (URL, {"headers": {"Authorization": "a", "X-Hedge": "b"}}, URL + "{}"),
        (URL, {"headers": {"X-Tenant": "a"}}, URL + '{"headers": {"X-Tenant": "a"}}'),
        ("gs://bucket/", {"project": "a", "token": "b"}, 'gs://bucket/{"project": "a"}'),
        ("https://me:secret@example.invalid/", {}, "https://me@example.invalid/{}"),
        (URL + "a?X-Amz-Signature=1&v=2", {}, URL + "a?&v=2{}"),
        ("s3://bucket/", {"region_name": "a"}, "s3://bucket/"),
    ],
)
def test_identity_holds_what_chooses_the_data_and_no_credentials(url, options, text):
    assert identity_of(url, options) == (text, True)


def test_identity_of_a_local_archive_holds_its_real_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive = tmp_path / "data.zip"
    archive.touch()
    text = f"zip://::data.zip{{}} {archive.resolve()}"
    assert identity_of("zip://::data.zip", {}) == (text, False)
