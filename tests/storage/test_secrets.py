"""No value and no error of a field takes its secrets into a pickle or a log."""

import contextlib
import io
import itertools
import pickle

import h5py
import pytest

import lazyres
from lazyres._storage.urls import is_web, without_secrets
from testbed.clouds import Hub
from tests.support import shown
from tests.support.servers import owner_of

SECRET = "made-up-secret"
HEADERS = {"headers": {"X-Key": SECRET}}


def exposed(value):
    """All that its `repr` and its pickle, if it has one, give away."""
    text = repr(value)
    with contextlib.suppress(Exception):
        text += str(pickle.dumps(value))
    return text


def error_of(field, ask):
    owner = owner_of(field)
    with pytest.raises(Exception) as caught:  # noqa: PT011 (each client has its own classes)
        ask(owner.value)
    return caught.value


def test_values(serve):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["group/x"] = range(9)
    server = serve(lambda request: request.send_file(buffer.getvalue()))
    url = f"{server.url}/a.h5?signature={SECRET}"
    owners = [
        owner_of(lazyres.object_store(server.url, **HEADERS)),
        owner_of(lazyres.h5_array(url, "group/x", storage_options=HEADERS)),
        owner_of(lazyres.h5_file(url, storage_options=HEADERS)),
    ]
    store, array, file = (owner.value for owner in owners)
    values = [store, store.keys(), store.read, store.open("a.h5"), array, array.attrs, iter(array)]
    values += [file, file.keys(), file.attrs, file["group"], file["group/x"], file["group/x"][:]]
    assert [type(value) for value in values if SECRET in exposed(value)] == []
    attributes = array.attrs
    array.close()  # so that no open connection keeps them from being pickled
    assert SECRET not in exposed(attributes)


@pytest.mark.parametrize("way", ["own client", "fsspec", "s3", "unsendable header"])
def test_errors(serve, way):
    refusal = f"<Error><Code>InvalidToken</Code><Token-0>{SECRET}</Token-0></Error>".encode()
    url = serve(lambda request: request.send(400, refusal)).url
    keys = {"key": "a", "secret": SECRET, "token": SECRET}
    field = {
        "own client": lazyres.object_store(url, **HEADERS),
        "fsspec": lazyres.object_store(url, client_kwargs={}, **HEADERS),
        "s3": lazyres.object_store("s3://bucket", endpoint_url=url, **keys),
        "unsendable header": lazyres.object_store(url, headers={"X-Key": f"{SECRET}€"}),
    }[way]
    for ask in (list, lambda store: store["a"]):
        error = error_of(field, ask)
        assert any(sign in str(error) for sign in ("400", "InvalidToken", "Latin-1"))
        assert SECRET not in exposed(error)


def test_errors_of_the_hub():
    with Hub() as hub:
        hub.faults = itertools.repeat(403)
        error = error_of(lazyres.object_store(hub.url, **{**hub.options, "token": SECRET}), list)
    assert "403" in str(error)
    assert SECRET not in exposed(error)


@pytest.mark.parametrize(
    ("url", "shown_url"),
    [
        ("http://me:pa/ss@host/a", "http://host/a"),
        ("https://me:/p?a#s@s@host:8/a@b?s=1", "https://host:8/a@b"),
        *(
            (f"ftp://me:{secret}@host/a", "ftp://host/a")
            for secret in ["p@s#s", "1#2", "1?x", "a b#c"]
        ),
        ("zip://a:b::https://host/a@b.zip", "zip://a:b::https://host/a@b.zip"),
        ("http://host:8?mail=me@example.org", "http://host:8"),
        ("https://me:pw@host?mail=a@b&sig=1", "https://host"),
        ("https://me:p/w@host?mail=a@b&sig=1", "https://host"),
        ("https://host:8?X-Amz-Credential=a@b&sig=1", "https://host:8"),
        ("HTTP://token@host?s=1", "HTTP://host"),
        ("http://host?mail=me@example.org", "http://host"),
        ("zip://a::http://me:p/w@host/a@b.zip", "zip://a::http://host/a@b.zip"),
        *((url, url) for url in ["http://host:8/a@b", "http://[::1]:8/a@b", "file://C:/a@b"]),
        *((url, url) for url in ["hf://datasets/u/d@v1", "s3://arn:aws:s3:r:1:accesspoint/a/@b"]),
    ],
)
def test_url_in_a_message_loses_its_login_and_query_and_nothing_else(url, shown_url):
    assert without_secrets(url) == shown_url


def test_scheme_in_capitals_is_of_the_web():
    assert is_web("HTTPS://host/a")


def test_password_with_a_slash_is_refused_and_not_shown(serve):
    server = serve(lambda request: request.send(200))
    field = lazyres.object_store(server.url.replace("//", f"//me:{SECRET}/{SECRET}@"))
    error = error_of(field, lambda store: store["a"])
    assert "percent-encode" in str(error)
    assert SECRET not in shown(error)
