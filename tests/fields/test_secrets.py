"""Secrets reach workers and copies, and no ordinary pickle."""

import argparse
import copy
import dataclasses
import functools
import os
import pickle
from collections import OrderedDict, namedtuple

import cloudpickle
import fsspec
import pytest

import lazyres
from tests.support import PICKLING, epoch, loader, run_script

pytestmark = [pytest.mark.versions, pytest.mark.quick]

SECRET = "made-up-secret"
KEYS = {"aws_access_key_id": "test", "aws_secret_access_key": SECRET}
ENDPOINT = "http://127.0.0.1:9"  # never contacted


class Holds:
    def __init__(self, value=None):
        self.value = value


def log_in(user, password):
    return password


def captures(password):
    return lambda self: log_in("me", password)


@dataclasses.dataclass
class Login:
    password: str


LoginTuple = namedtuple("LoginTuple", ["user", "password"])


def captures_settings(settings):
    return lambda self: log_in("me", settings)


def logged_in(function, password):
    @functools.wraps(function)
    def wrapper(self):
        log_in("me", password)
        return function(self)

    return wrapper


def web_store(**client_options):
    return lazyres.object_store(ENDPOINT, client_kwargs=client_options)


FIELDS = {
    "slash": lambda: lazyres.h5_file(f"s3://ID:{SECRET}/more@bucket/a.h5"),
    "slash on the web": lambda: lazyres.h5_file(f"http://me:a/{SECRET}@127.0.0.1:9/a.h5"),
    "capitals": lambda: lazyres.pickle_dict(f"HTTP://127.0.0.1:9/a.pkl?sig={SECRET}"),
    "dataclass": lambda: lazyres.LazyResource(captures_settings(Login(SECRET))),
    "ordered": lambda: lazyres.LazyResource(captures_settings(OrderedDict(password=SECRET))),
    "named tuple": lambda: lazyres.LazyResource(captures_settings(LoginTuple("me", SECRET))),
    "decorator": lambda: lazyres.LazyResource(logged_in(lambda self: 1, SECRET)),
    "s3_client": lambda: lazyres.s3_client(endpoint_url=ENDPOINT, **KEYS),
    "nested": lambda: lazyres.filesystem("s3", client_kwargs={"endpoint_url": ENDPOINT, **KEYS}),
    "header": lambda: lazyres.object_store(ENDPOINT, headers={"X-Pass": SECRET}),
    "header pairs": lambda: web_store(headers=[("X-Pass", SECRET)]),
    "proxy's header": lambda: lazyres.filesystem("http", proxy_headers={"X-Pass": SECRET}),
    "proxy's login": lambda: web_store(proxy_auth=LoginTuple("me", SECRET)),
    "login": lambda: lazyres.h5_file(f"http://me:{SECRET}@127.0.0.1:9/a.h5"),
    "signed": lambda: lazyres.pickle_dict(f"{ENDPOINT}/a.pkl?X-Amz-Signature={SECRET}"),
    "options": lambda: lazyres.h5_array("s3://b/a", "x", storage_options=KEYS, hedge=False),
    "rpc_ref": lambda: lazyres.rpc_ref("127.0.0.1:9", authkey=SECRET),
    "argument": lambda: lazyres.pickle_dict("s3://b/a", storage_options=lambda self: KEYS),
    "literal": lambda: lazyres.LazyResource(lambda self: log_in("me", password="made-up-secret")),
    "global": lambda: lazyres.LazyResource(lambda self: log_in("me", SECRET)),
    "closure": lambda: lazyres.LazyResource(captures(SECRET)),
    "partial": lambda: lazyres.LazyResource(functools.partial(log_in, password=SECRET)),
}


@pytest.mark.parametrize("name", FIELDS)
def test_no_ordinary_pickle_holds_a_fields_secret(name):
    class InBody:
        value = FIELDS[name]()

    declared = lazyres.declare(type("Declared", (Holds,), {}), value=FIELDS[name]())
    datasets = [lazyres.adopt(Holds(), value=FIELDS[name]()), InBody(), declared()]
    datasets.append(Holds(lazyres.per_worker(FIELDS[name]())))
    assert [SECRET.encode() in cloudpickle.dumps(each) for each in datasets] == [False] * 4


@pytest.mark.parametrize("rest", ["127.0.0.1:9?by=a@b", "127.0.0.1?at=1:2@b", "127.0.0.1:9/a:b@c"])
def test_an_at_sign_after_the_server_stays_in_a_pickle(rest):
    dataset = lazyres.adopt(Holds(), value=lazyres.h5_file(f"http://{rest}"))
    assert f"http://{rest}".encode() in cloudpickle.dumps(dataset)


class Secrets:
    """Sample i is the secret that a client of one kind has."""

    def __init__(self):
        options = {"password": SECRET, "skip_instance_cache": True}
        self.found = fsspec.filesystem("memory", **options)
        self.stand_in = lazyres.per_worker(FIELDS["s3_client"]())
        lazyres.adopt(self, client=FIELDS["s3_client"](), own=FIELDS["literal"]())

    def __len__(self):
        return 1

    def __getitem__(self, i):
        clients = self.client, self.stand_in
        keys = [client._request_signer._credentials.secret_key for client in clients]
        return [*keys, self.own, self.found.storage_options["password"]]


def test_workers_and_copies_have_the_secrets():
    dataset = Secrets()
    assert SECRET.encode() not in pickle.dumps(dataset)
    assert copy.copy(dataset)[0] == copy.deepcopy(dataset)[0] == [SECRET] * 4
    assert epoch(loader(dataset, PICKLING, workers=1)) == [[SECRET] * 4]


def test_a_stored_dataset_uses_the_environment_or_says_what_is_missing(tmp_path):
    dataset = Secrets()
    dataset.fetched = lazyres.per_worker(lambda: log_in("me", password=os.environ["WORD"]))
    (tmp_path / "saved").write_bytes(pickle.dumps(dataset))
    script = """
        import logging, pickle, sys, lazyres

        logging.basicConfig(stream=sys.stdout)
        with open("saved", "rb") as file:
            dataset = pickle.load(file)
        print(dataset.client._request_signer._credentials.secret_key, dataset.fetched)
        try:
            dataset.own
        except lazyres.ResourceError as error:
            print(error)
    """
    environment = {"AWS_SECRET_ACCESS_KEY": "from-outside", "WORD": "too"}
    said, used, missing = run_script(tmp_path, script, env=environment).splitlines()
    assert "aws_secret_access_key" in said
    assert used == "from-outside too"
    assert "holds a secret (password)" in missing


def test_a_decorator_around_a_builtin_without_a_signature_is_stored():
    factory = functools.wraps(functools.partial(dict, a=1))(lambda self: "connected")
    assert pickle.loads(stored(factory)).value == "connected"


def test_a_function_that_only_speaks_of_tokens_is_stored():
    rows = [{"token": "cat"}]
    words = Holds(lazyres.per_worker(lambda: [row["token"] for row in rows]))
    assert b"cat" in pickle.dumps(words)


def connect(*arguments, **options):
    return "connected"


def spelt_out_in_a_local(self):
    word = "made-up-secret"
    return connect(password=word, port=1 if self else 2)


def stored(factory):
    factory.__qualname__ = "<by value>"
    return cloudpickle.dumps(type("Stored", (), {"value": lazyres.LazyResource(factory)})())


def with_variable(value):
    return lambda self: connect(value)


@pytest.mark.parametrize(
    "factory",
    [
        lambda self: connect("host=db password=made-up-secret"),
        lambda self: connect("host=db password='made-up-secret'"),
        lambda self: connect("AccountName=a;AccountKey=made-up-secret"),
        lambda self: connect(os.environ["HOST"], password="made-up-secret"),
        lambda self: connect(token="made-up-secret", streaming=True),
        lambda self: connect(headers={"X-Api-Key": "made-up-secret"}),
        lambda self: connect(headers={"X-Api-Key": "made-up-secret", "Accept": self.kind}),
        lambda self: connect(auth=("me", "made-up-secret")).read(),
        lambda self: [connect(host, password="made-up-secret") for host in self.hosts],
        lambda self: [connect(host, SECRET) for host in self.hosts],
        spelt_out_in_a_local,
        with_variable(argparse.Namespace(db_password=SECRET)),
        with_variable({"headers": {"X-Pass": SECRET}}),
        with_variable({"headers": [("X-Pass", SECRET)]}),
    ],
)
def test_a_factory_that_holds_a_secret_is_left_out(factory):
    assert SECRET.encode() not in stored(factory)


@pytest.mark.parametrize(
    "factory",
    [
        lambda self: connect("db", password=str(self)),
        lambda self: connect(f"host=db password={self}"),
        lambda self: connect(f"host=db password='{self}' user=me"),
        lambda self: connect("host=db password='' user=me"),
        lambda self: connect("psql \"password='$PGPASSWORD'\""),
        with_variable({"headers": ["id", "label"]}),
        with_variable({"headers": [("id", int), ("label", str)]}),
        with_variable({"secret_var": "DB_PASSWORD"}),
        lambda self: connect(token=connect(), auth=None),
        lambda self: connect(token="<|endoftext|>", key="image"),
        lambda self: connect("secretion", password_file="/run/db"),
        lambda self: connect(credentials="account.json"),
        with_variable({"password": 7, "secretary bird": 8, "token": "cat"}),
    ],
)
def test_a_factory_that_holds_no_secret_is_stored(factory):
    assert pickle.loads(stored(factory)).value == "connected"
