"""What is particular to `az://`: its kinds of credentials, and its URLs."""

import ssl
import time

import pytest

import lazyres
from testbed.clouds import Azure
from testbed.clouds.azure import KEY, SAS
from tests.support import shown

pytestmark = pytest.mark.versions


class Tokens:
    """A source of tokens, whose own tenant is not the account's."""

    def __init__(self):
        self.seconds = 3600
        self.calls = 0

    async def get_token(self, scope, tenant_id="another-tenant"):
        from azure.core.credentials import AccessToken

        assert scope == "https://storage.azure.com/.default"
        self.calls += 1
        return AccessToken(f"token for {tenant_id}", int(time.time()) + self.seconds)

    async def close(self):
        pass


@pytest.fixture
def cloud(certificates, monkeypatch):
    """adlfs speaks only HTTPS to an account that is not given by a connection string."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "public.crt", certificates / "private.key")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates / "ca.crt"))
    with Azure(tls) as cloud:
        cloud.put("a b/c+d", b"data")
        yield cloud


@pytest.fixture
def store_with(cloud, value_of):
    account = {"account_name": "account", "account_host": f"127.0.0.1:{cloud.server_port}/account"}
    return lambda url=cloud.url, **login: value_of(lazyres.object_store(url, **account, **login))


def credential_object(name, *arguments):
    from azure.core import credentials

    return {"credential": getattr(credentials, name)(*arguments)}


LOGINS = {
    "key": lambda: {"account_key": KEY},
    "named key": lambda: credential_object("AzureNamedKeyCredential", "account", KEY),
    "SAS": lambda: {"sas_token": SAS},
    "SAS as credential": lambda: {"credential": SAS},
    "SAS object": lambda: credential_object("AzureSasCredential", SAS),
    "token": lambda: {"credential": Tokens()},
}


@pytest.mark.parametrize("login", LOGINS.values(), ids=LOGINS)
def test_each_kind_of_credentials_reads_and_lists(store_with, no_backoff, login):
    store = store_with(**login())
    assert store.list("a b/") == ["a b/c+d"]
    assert (store["a b/c+d"], store.read("a b/c+d", 1, 3)) == (b"data", b"at")


def test_a_token_serves_until_it_is_about_to_expire(store_with, monkeypatch, no_backoff):
    tokens = Tokens()
    store = store_with(credential=tokens)
    assert store.read_many(["a b/c+d"] * 8) == [b"data"] * 8
    assert tokens.calls == 2  # for its own tenant, and then for the account's
    later = time.time() + tokens.seconds - 100
    monkeypatch.setattr(time, "time", lambda: later)
    assert store["a b/c+d"] == b"data"
    assert tokens.calls == 3


def test_an_anonymous_reader_is_told_that_a_container_may_be_private(cloud, store_with):
    store = store_with(anon=True)
    for ask in (store.list, lambda: store["a b/c+d"]):
        with pytest.raises(FileNotFoundError, match=r"az://bucket/.*give its credentials"):
            ask()
    cloud.public_access = "blob"
    assert store.get("none") is None
    assert store["a b/c+d"] == b"data"
    cloud.public_access = "container"
    assert store.list() == ["a b/c+d"]
    cloud.answer = lambda request, *_: cloud.refuse(request, 409, "PublicAccessNotPermitted")
    with pytest.raises(PermissionError, match="no anonymous reads"):
        store["a b/c+d"]


def test_no_key_leads_out_by_a_backslash(cloud, store_with):
    assert "..\\other" not in store_with(f"{cloud.url}/a b", account_key=KEY)
    assert not any("other" in request for request in cloud.requests)


@pytest.mark.parametrize("login", [{"account_key": "c2VjcmV0"}, {"sas_token": "sig=c2VjcmV0"}])
def test_wrong_credentials_are_a_permission_error_that_shows_none(store_with, login):
    with pytest.raises(PermissionError, match=r"AuthenticationFailed.*az://bucket/a") as caught:
        store_with(**login)["a b/c+d"]
    assert "c2VjcmV0" not in shown(caught.value)


def test_the_url_of_a_data_lake(store_with):
    store = store_with("abfss://bucket@account.dfs.core.windows.net/a b", account_key=KEY)
    assert dict(store) == {"c+d": b"data"}


def test_a_folders_blob_is_no_key_and_an_encoded_name_is(cloud, store_with):
    cloud.put("a b", b"", hdi_isfolder="true")
    cloud.put("odd\uffff%20", b"odd", Blob="an element of the listing has this name too")
    store = store_with(account_key=KEY)
    assert dict(store) == {"a b/c+d": b"data", "odd\uffff%20": b"odd"}
    assert "a b" not in store
    assert store.get("a b") is None


def test_a_version_id_is_sent_only_where_it_is_asked_for(cloud, store_with):
    assert "a b/c+d?versionid=1" not in store_with(account_key=KEY)
    assert store_with(account_key=KEY, version_aware=True)["a b/c+d?versionid=1%3A2"] == b"data"
    assert cloud.requests[-1].endswith("/c%2Bd?versionid=1%3A2")
