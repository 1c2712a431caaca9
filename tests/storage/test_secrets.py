"""No value and no error of a field takes its secrets into a pickle or a log."""

import contextlib
import io
import itertools
import pickle

import h5py
import pytest

import lazyres
from testbed.clouds import Hub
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
