"""Which confirmations a dataset trusts: those since it was built, and with its own credentials."""

import copy
import pickle
from operator import itemgetter
from pathlib import Path

import aiohttp
import h5py
import pytest

import lazyres
from testbed.clouds import Azure, Google, Hub
from tests.support import QUICKEST, epoch, loader, run_script
from tests.support.cache import files_of, once
from tests.support.servers import owner_of


def test_a_new_dataset_sees_a_change_and_an_old_one_still_makes_no_request(bucket):
    old = bucket.fill(8, 100).dataset()
    assert bucket.epoch_cost(old) == 8
    unused = bucket.dataset()
    assert unused[0] == (0, bucket.objects[0])
    assert bucket.epoch_cost(old) == 0
    for version, build in enumerate([bucket.dataset, lambda: pickle.loads(pickle.dumps(old))], 1):
        bucket.fill(4, 100, version)
        assert build().shuffled() == bucket.objects
    assert bucket.epoch_cost(old) == 0


def test_workers_of_a_new_dataset_see_a_change(bucket, quick_start_method):
    for version in range(2):
        dataset = bucket.fill(8, 100, version).dataset()
        batches = loader(dataset, quick_start_method, workers=1)
        assert dict(epoch(batches)) == bucket.objects
    with bucket.traffic() as counts:
        assert dict(epoch(batches)) == bucket.objects
    assert (counts["requests"], lazyres.stats(dataset)["store"].builds) == (0, 0)


def test_a_new_array_sees_a_change(bucket):
    options = {"storage_options": {"endpoint_url": bucket.server.url}, "cache": "1MB"}
    field = lazyres.h5_array(f"{bucket.url}/a.h5", "x", cache_dir=bucket.cache_dir, **options)
    owners = []
    for version in range(2):
        with h5py.File(path := bucket.folder / "a.h5", "w") as file:
            file["x"] = [version]
        bucket.write("a.h5", path.read_bytes())
        owners.append(owner_of(field))
        assert owners[-1].value[0] == version


def test_many_datasets_of_one_source_leave_few_marks_and_do_not_distrust_each_other(bucket):
    bucket.fill(60, 100)
    datasets = []
    for i in range(60):
        datasets.append(bucket.dataset())
        datasets[i][i]
    for _ in range(2):
        with bucket.traffic() as counts:
            assert dict(dataset[i] for i, dataset in enumerate(datasets)) == bucket.objects
    assert counts["requests"] == 0
    assert files_of(bucket.cache_dir, ".jobs")[0].stat().st_size < 4096


@pytest.fixture
def accounts(serve):
    """A server that gives each login the object that is that login."""

    def answer(request):
        if request.path == "/":
            return request.send(200, b'<a href="me">')
        login = (request.headers["Authorization"] or request.headers["Cookie"]).encode()
        return request.send_file(login, {"ETag": f'"{login.hex()}"'})

    return serve(answer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # newer aiohttp's, of `auth`
@pytest.mark.parametrize("way", ["Authorization", "Cookie", "url", "auth"])
def test_each_account_gets_its_own_object(accounts, tmp_path, way):
    def field(password, **cache):
        if way == "url":
            return lazyres.object_store(accounts.url.replace("//", f"//me:{password}@"), **cache)
        if way == "auth":
            return lazyres.object_store(
                accounts.url, auth=aiohttp.BasicAuth("me", password), **cache
            )
        return lazyres.object_store(accounts.url, headers={way: password}, **cache)

    passwords = ["made-up-one", "made-up-two"]
    expected = [once(field(password), itemgetter("me")) for password in passwords]
    owners = [owner_of(field(password, cache="1MB", cache_dir=tmp_path)) for password in passwords]
    stores = [owner.value for owner in owners]
    assert [store["me"] for store in stores * 2] == expected * 2
    assert expected[0] != expected[1]
    assert b"made-up" not in files_of(tmp_path, ".jobs")[0].read_bytes()


class Private(lazyres.LazyMixin):
    store = lazyres.object_store(
        lambda self: self.url, headers=lambda self: {"Cookie": self.cookie}, cache="1MB"
    )

    def __len__(self):
        return 1

    def __getitem__(self, i):
        return self.store["me"]


def test_a_copy_with_other_credentials_gets_its_own_object(accounts):
    train = Private()
    train.url, train.cookie = accounts.url, "train"
    test = copy.copy(train)
    test.cookie = "test"
    samples = [epoch(loader(dataset, QUICKEST, workers=1)) for dataset in (train, test)]
    assert samples == [[b"train"], [b"test"]]


def test_mounts_of_two_accounts_are_two_folders(accounts):
    roots = [lazyres.mount(accounts.url, headers={"Cookie": name}) for name in "abab"]
    assert [Path(root, "me").read_text() for root in roots] == list("abab")
    assert roots[:2] == roots[2:]


def cost_for_second(bucket, first, second, between=dict):
    """What it costs one store to read an object that another has read since both were built."""
    cache = {"cache": "1MB", "cache_dir": bucket.cache_dir, "endpoint_url": bucket.server.url}
    data = bucket.write("a", b"x" * 1000)
    owners = [owner_of(lazyres.object_store(bucket.url, **cache, **own)) for own in (first, second)]
    assert owners[0].value["a"] == data
    between()
    with bucket.traffic() as counts:
        assert owners[1].value["a"] == data
    return counts["requests"], counts["bytes"]


@pytest.mark.parametrize(
    ("first", "second", "requests"),
    [
        ({"key": "a", "secret": "s"}, {"aws_access_key_id": "a", "aws_secret_access_key": "s"}, 0),
        ({"key": "a", "secret": "s"}, {"key": "b", "secret": "t"}, 1),
        ({}, {"anonymous": True}, 1),
        ({"key": "a", "secret": "s", "token": "1"}, {"key": "b", "secret": "t", "token": "2"}, 0),
    ],
)
def test_other_s3_keys_confirm_for_themselves_and_renewed_ones_do_not(
    bucket, first, second, requests
):
    assert cost_for_second(bucket, first, second) == (requests, 0)


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_PROFILE"])
def test_other_s3_credentials_of_the_environment_confirm_too(
    bucket, tmp_path, monkeypatch, variable
):
    (tmp_path / "config").write_text("[profile other]\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert cost_for_second(bucket, {}, {}, lambda: monkeypatch.setenv(variable, "other")) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "variable"),
    [(Google, "GOOGLE_APPLICATION_CREDENTIALS"), (Azure, "AZURE_CLIENT_ID"), (Hub, "HF_TOKEN")],
)
def test_other_credentials_of_a_cloud_confirm_for_themselves(tmp_path, monkeypatch, kind, variable):
    with kind() as cloud:
        field = lazyres.object_store(cloud.url, cache="1MB", cache_dir=tmp_path, **cloud.options)
        first, same, other = (owner_of(field) for _ in range(3))
        cloud.put("a", b"old")
        assert first.value["a"] == b"old"
        cloud.put("a", b"new")
        assert same.value["a"] == b"old"
        monkeypatch.setenv(variable, "other")
        assert other.value["a"] == b"new"
        for owner in (first, same, other):
            lazyres.close(owner)


@pytest.mark.parametrize(
    "use",
    [
        lambda folder: lazyres.object_store(folder, cache_dir=folder),
        lambda folder: lazyres.h5_array(folder, "x", cache_dir=folder),
        lambda folder: lazyres.mount(folder, cache_dir=folder),
        lambda folder: once(lazyres.object_store(folder, cache_dir=lambda self: folder), len),
        lambda folder: once(
            lazyres.h5_file(folder, cache=lambda self: None, cache_dir=folder), len
        ),
    ],
)
def test_cache_dir_without_cache_says_what_is_missing(tmp_path, use):
    with pytest.raises(ValueError, match=r'cache_dir has no effect without cache.*cache="20GB"'):
        use(tmp_path)


def test_spawned_workers_of_a_later_epoch_trust_a_global_that_they_make_again(bucket, tmp_path):
    source = """
        import multiprocessing, os, lazyres
        url, folder = os.environ["URL"], os.environ["FOLDER"]
        store = lazyres.per_worker(lazyres.object_store(url, cache="1MB", cache_dir=folder))

        class Slotted:
            __slots__ = ()
            store = lazyres.object_store(url, cache="1MB", cache_dir=folder)

        def read(slotted):
            print(len(store["0"]), len(slotted.store["1"]))

        if __name__ == "__main__":
            slotted, context = Slotted(), multiprocessing.get_context("spawn")
            for epoch in range(2):
                worker = context.Process(target=read, args=[slotted])
                worker.start()
                worker.join()
    """
    url = f"{bucket.server.url}/{bucket.fill(2, 100).folder.name}"
    with bucket.traffic() as counts:
        printed = run_script(tmp_path, source, env={"URL": url, "FOLDER": str(bucket.cache_dir)})
    assert (printed.split(), counts["requests"]) == (["100"] * 4, 2)
