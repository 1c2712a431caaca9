"""Keys that are renewed, and keys that cost an exchange."""

import datetime
import pickle
import sys

import pytest
from botocore.exceptions import ClientError

import lazyres
from tests.support import epoch, loader
from tests.support.buckets import ByClient, ByStore


@pytest.fixture
def bucket(serve):
    """Accepts only the key `bucket.valid`, and answers as STS too."""

    def answer(request):
        if request.command == "POST":
            server.exchanges += 1
            ends = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=1)
            values = {"AccessKeyId": server.valid, "SecretAccessKey": "role-secret"}
            values |= {"SessionToken": "t", "Expiration": ends.isoformat()}
            keys = "".join(f"<{name}>{value}</{name}>" for name, value in values.items())
            result = f"<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>"
            request.send(200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode())
        elif f"Credential={server.valid}/" in request.headers["Authorization"]:
            request.send_file(b"data")
        else:
            request.send_s3_error(400, "ExpiredToken")

    server = serve(answer)
    server.valid = "OLD"
    server.exchanges = 0
    return server


@pytest.fixture
def write_keys(tmp_path, monkeypatch):
    def write(key):
        (tmp_path / "new").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n"
        )
        (tmp_path / "new").replace(tmp_path / "credentials")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    write("OLD")
    return write


@pytest.mark.parametrize("kind", [ByStore, ByClient])
def test_renewed_file_is_read_when_the_old_keys_are_refused(kind, bucket, write_keys, caplog):
    batches = loader(lazyres.Concurrent(kind(bucket.url, "a" * 16)), workers=0, batch_size=16)
    assert epoch(batches) == [b"data"] * 16
    bucket.valid = "NEWER"
    with pytest.raises(ClientError, match="ExpiredToken"):
        epoch(batches)
    write_keys("NEWER")
    assert epoch(batches) == [b"data"] * 16
    bucket.requests.clear()
    assert epoch(batches) == [b"data"] * 16
    direct = [seen.headers["User-Agent"] == "lazyres" for seen in bucket.requests]
    assert (direct, caplog.text) == ([kind is ByStore] * 16, "")


def test_close_gives_a_new_client_while_another_dataset_keeps_the_old(bucket):
    bucket.valid = "dummy-key-id"
    train, val = ByClient(bucket.url, "a"), ByClient(bucket.url, "a")
    old = train.s3
    assert val.s3 is old
    lazyres.close(train)
    assert train.s3 is not old is val.s3
    assert (train[0], val[0]) == (b"data", b"data")


@pytest.fixture
def role(bucket, write_keys, tmp_path, monkeypatch):
    settings = {
        "AWS_PROFILE": "role",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_ENDPOINT_URL": bucket.url,
    }
    (tmp_path / "config").write_text(
        "[profile role]\nrole_arn=arn:aws:iam::123456789012:role/any\nsource_profile=default\n"
    )
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    bucket.valid = "ROLE"
    return ByStore(bucket.url, "abcd")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_use_the_parents_exchange_and_a_pickle_does_not(role, bucket, method):
    assert role[0] == b"data"
    for _ in range(2 if method == "fork" else 1):
        assert epoch(loader(role, method, batch_size=2)) == [b"data"] * 4
    assert bucket.exchanges == 1
    assert b"role-secret" not in pickle.dumps(role)


def test_worker_makes_its_own_exchange_when_the_parents_keys_are_refused(role, bucket):
    assert role[0] == b"data"
    bucket.valid = "ROLE2"
    assert epoch(loader(lazyres.Concurrent(role), workers=1)) == [b"data"] * 4
    assert bucket.exchanges == 2


@pytest.mark.parametrize(("minutes", "runs"), [(60, 1), (1, 2)])
def test_workers_run_a_credential_process_only_if_the_parents_keys_are_about_to_expire(
    bucket, tmp_path, monkeypatch, minutes, runs
):
    ends = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=minutes)
    (tmp_path / "keys.py").write_text(
        f"import json, os; open({str(tmp_path)!r} + f'/ran-{{os.getppid()}}', 'w')\n"
        "print(json.dumps(dict(Version=1, AccessKeyId='OLD', SecretAccessKey='s', "
        f"Expiration={ends.isoformat()!r})))"
    )
    command = f"{sys.executable} -S {tmp_path}/keys.py"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    dataset = ByStore(bucket.url, "a")
    assert [dataset[0]] == epoch(loader(dataset, workers=1)) == [b"data"]
    assert len(list(tmp_path.glob("ran-*"))) == runs


def test_not_found_from_the_source_of_credentials_is_no_missing_key(role, bucket):
    error = b"<ErrorResponse><Error><Code>NotFound</Code></Error></ErrorResponse>"
    bucket.answer = lambda request: request.send(404, error)
    with pytest.raises(ClientError, match="AssumeRole"):
        role.s3.get("a")
