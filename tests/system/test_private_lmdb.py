import lmdb
import pytest

from lazyres._os.private import data_libraries as private


@pytest.fixture
def env(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as env:
        yield env


def test_a_transaction_leads_to_its_environment(env):
    message = f"lmdb {lmdb.__version__} is not known, or has changed the C layout of Transaction"
    assert private.environment_of(env.begin()) is env, message


def test_no_pointer_is_read_in_an_unknown_version(env, monkeypatch):
    monkeypatch.setattr(lmdb, "__version__", "4.0.0")
    assert private.environment_of(env.begin()) is None


def test_no_pointer_is_read_if_it_holds_no_reference(env, monkeypatch):
    monkeypatch.setattr(private, "_pointer_offset", private._pointer_offset.__wrapped__)
    monkeypatch.setattr(private.sys, "getrefcount", lambda value: 2)
    assert private.environment_of(env.begin()) is None


def test_named_databases_have_their_class_and_their_records(env):
    kind = getattr(lmdb, private.DATABASE_CLASS, None)
    assert type(env.open_db(b"rows")) is kind, "lmdb has moved _Database"
    size = len(env.begin().get(b"rows"))
    assert size == private.DATABASE_RECORD_BYTES, "lmdb has changed the record of a database"
