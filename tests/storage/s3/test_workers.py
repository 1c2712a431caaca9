"""Semantics against moto's server, with real workers."""

import gc
import io
import os
import sys

import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from torch.utils.data import Dataset

import lazyres
from tests.support import epoch, loader, run_script, shown
from tests.support.buckets import ODD_KEYS, ByClient, ByFilesystem, ByStore, content, fill
from tests.support.servers import WORKERS


class Everything(lazyres.LazyDataset):
    def __init__(self, *args):
        self.parts = [kind(*args) for kind in (ByStore, ByClient, ByFilesystem)]

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, index):
        data = [part[index] for part in self.parts]
        return data, [lazyres.stats(part)["s3"].builds for part in self.parts], os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_one_build_a_worker_and_the_right_bytes_after_use_in_the_parent(
    moto_url, moto_bucket, start_method, persistent
):
    client, bucket = moto_bucket
    keys = [key for key in ODD_KEYS if key != "q?x=1"]  # s3fs reads `?` as a version
    for key in keys:
        client.put_object(Bucket=bucket, Key=f"data/{key}", Body=content(key))
    dataset = Everything(moto_url, keys, bucket)
    dataset[0]
    batches = loader(lazyres.Concurrent(dataset), start_method, persistent_workers=persistent)
    for _ in range(2 if persistent or start_method == "fork" else 1):
        data, builds, pids = zip(*epoch(batches), strict=True)
        assert list(data) == [[content(key)] * 3 for key in keys]
        assert list(builds) == [[1, 1, 1]] * len(keys)
        assert len(set(pids) - {os.getpid()}) == 2
    assert dataset[1][0] == [content(keys[1])] * 3


class Bare(Dataset):
    s3 = ByClient.s3
    read = ByClient.read

    def __getitem__(self, key):
        return self.read(key)


def test_missing_key_reaches_the_loop_even_from_a_plain_dataset(moto_url, moto_bucket):
    dataset = Bare()
    dataset.url = moto_url
    _, dataset.bucket = moto_bucket
    with pytest.raises(ClientError) as arrived:
        epoch(loader(dataset, workers=WORKERS, sampler=["gone"]))
    assert arrived.value.response["Error"]["Code"] == "NoSuchKey"
    assert f"s3://{dataset.bucket}/data/gone" in shown(arrived.value)
    with pytest.raises(dataset.s3.exceptions.NoSuchKey):
        dataset["gone"]


def test_missing_key_is_a_key_error_and_a_missing_bucket_is_not(moto_url, moto_bucket):
    client, bucket = moto_bucket
    client.put_object(Bucket=bucket, Key="data/there", Body=b"x")
    with pytest.raises(KeyError, match=f"s3://{bucket}/data/gone"):
        epoch(loader(ByStore(moto_url, ["gone"], bucket), workers=WORKERS))
    with pytest.raises(ClientError, match=r"s3://nowhere/data/gone: .*NoSuchBucket"):
        epoch(loader(ByStore(moto_url, ["gone"], "nowhere"), workers=WORKERS))
    nowhere = ByStore(moto_url, bucket="nowhere")
    for ask in (nowhere.s3.get, nowhere.s3.__contains__, nowhere.s3.list):
        with pytest.raises(ClientError, match="NoSuchBucket"):
            ask("key")


def test_equal_arguments_share_a_client_until_its_last_user_is_gone(moto_url, moto_bucket):
    class Configured:
        s3 = lazyres.s3_client(endpoint_url=moto_url, config=lambda self: Config(read_timeout=9))

    first, second, other = Configured(), Configured(), ByClient(moto_url)
    client = first.s3
    assert client is second.s3 is not other.s3
    del first
    gc.collect()
    assert Configured().s3 is client
    del second
    gc.collect()
    assert Configured().s3 is not client


def test_client_is_a_whole_boto3_client(moto_url, moto_bucket, tmp_path):
    plain, bucket = moto_bucket
    dataset = ByClient(moto_url)
    (tmp_path / "f").write_bytes(b"one\ntwo\n")
    dataset.s3.upload_file(str(tmp_path / "f"), bucket, "f")
    dataset.s3.put_object(Bucket=bucket, Key="empty", Body=b"")

    def body(key="f", **options):
        return dataset.s3.get_object(Bucket=bucket, Key=key, **options)["Body"]

    assert list(body().iter_lines()) == [b"one", b"two"]
    assert (body("empty").read(), body(Range="bytes=4-").read()) == (b"", b"two\n")
    partly = body()
    partly.set_socket_timeout(3)
    assert (partly.read(2), partly.tell()) == (b"on", 2)
    assert (partly.read(), partly.read()) == (b"e\ntwo\n", b"")
    ours, theirs = (c.list_objects_v2(Bucket=bucket)["Contents"] for c in (dataset.s3, plain))
    assert ours == theirs
    ours, theirs = (c.head_object(Bucket=bucket, Key="f") for c in (dataset.s3, plain))
    assert ours["LastModified"] == theirs["LastModified"]
    assert dataset.s3.meta.config.retries == {"mode": "standard", "total_max_attempts": 10}


def test_unknown_option_is_named_without_its_value():
    class Wrong:
        s3 = lazyres.s3_client(endpoint_url="http://127.0.0.1:1", secret_key="hunter2")

    with pytest.raises(TypeError, match="'secret_key' is not an S3 option") as caught:
        Wrong().s3  # noqa: B018
    assert "hunter2" not in str(caught.value) + repr(Wrong.s3)


def test_large_body_from_motos_mock_in_the_process_is_read_to_its_end(monkeypatch):
    import moto  # not at the top, where each worker that is not forked would import it too

    url = "http://127.0.0.1:9"
    monkeypatch.setenv("MOTO_S3_CUSTOM_ENDPOINTS", url)
    data = content("large", 600_000)
    file = io.BytesIO()
    with moto.mock_aws():
        dataset = ByClient(url)
        dataset.s3.create_bucket(Bucket="bucket")
        dataset.s3.put_object(Bucket="bucket", Key="data/a", Body=data)
        dataset.s3.download_fileobj("bucket", "data/a", file)
        assert file.getvalue() == dataset.read("a") == ByStore(dataset.url).read("a") == data


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
def test_workers_of_later_epochs_inherit_boto3_though_the_parent_reads_nothing(tmp_path, serve_s3):
    fill(tmp_path, 1)
    script = """
        import sys, lazyres

        class Objects(lazyres.LazyDataset):
            store = lazyres.object_store("s3://bucket/data", endpoint_url=sys.argv[1])

            def __len__(self):
                return 1

            def __getitem__(self, index):
                return "boto3" in sys.modules, len(self.store["0000"])

        loader = lazyres.DataLoader(Objects(), None, num_workers=1, multiprocessing_context="fork")
        print(*loader, *loader)
    """
    server = serve_s3(tmp_path)
    assert run_script(tmp_path, script, server.url).strip() == "[False, 3000] [True, 3000]"
    assert server.stats()["requests"] == 2
