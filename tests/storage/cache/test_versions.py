"""A dataset confirms an entry once, and gets no version that is older than itself."""

import io
import os
import shutil
import socket
import time
import uuid
from email.utils import formatdate, parsedate_to_datetime
from operator import itemgetter

import fsspec
import h5py
import pytest

import lazyres
from lazyres._storage.s3.backend import RequestTemplate
from tests.support import epoch, in_forked_child, loader, run_script
from tests.support.cache import content, disk_use, files_of, in_another_job, once
from tests.support.servers import hub, owner_of
from tests.support.storage import cache_new_files_for_all_jobs, serve_folder


def test_a_subprocess_is_another_job_and_confirms_without_the_bodies(bucket, tmp_path):
    dataset = bucket.fill(8, 5000).dataset("1GB")
    bucket.epoch_cost(dataset)
    bucket.write("3", b"new")
    source = """
        import sys, lazyres
        url, endpoint, folder = sys.argv[1:]
        class Data:
            store = lazyres.object_store(url, cache="1 gb", cache_dir=folder, endpoint_url=endpoint)
        data = Data()
        print([[len(data.store[str(i)]) for i in range(8)] for _ in range(2)])
    """
    with bucket.traffic() as counts:
        printed = run_script(tmp_path, source, bucket.url, bucket.server.url, bucket.cache_dir)
    assert printed.strip() == str([[5000, 5000, 5000, 3, 5000, 5000, 5000, 5000]] * 2)
    assert counts["requests"] == 8 + 1
    assert counts["bytes"] == 1 + 3  # of the changed object alone
    bucket.objects[3] = b"new"
    assert bucket.epoch_cost(dataset) == 0  # what a later job has confirmed is new enough


@pytest.mark.parametrize("way", ["direct", "boto3", "http"])
def test_confirming_moves_no_body_and_keeps_its_connection(bucket, way):
    url, options = bucket.fill(8, 5000).url, {"endpoint_url": bucket.server.url}
    if way == "http":
        url, options = f"{bucket.server.url}/{bucket.folder.name}", {}
    bucket.objects[8] = bucket.write("8", b"")
    field = lazyres.object_store(url, cache="1MB", cache_dir=bucket.cache_dir, **options)

    def read():
        if way == "boto3":  # in the job, which may be spawned
            RequestTemplate.of = lambda *_: None
        return once(field, lambda store: {i: store[str(i)] for i in range(9)})

    in_another_job(read)
    before = bucket.server.stats()
    assert in_another_job(read) == bucket.objects
    counts = bucket.server.stats() - before
    assert (counts["requests"], counts["bytes"], counts["connections"]) == (9, 0, 2)
    assert counts["direct"] == (0 if way == "boto3" else 9)


class Conditional:
    """One file, whose server knows conditions. A 304 has only the headers that it `repeats`."""

    def __init__(self, etag, repeats):
        self.etag, self.repeats, self.data, self.time, self.bodies = etag, repeats, b"", 1000, 0

    def __call__(self, request):
        headers = {"Last-Modified": formatdate(self.time, usegmt=True)}
        headers |= {"ETag": self.etag} if self.etag else {}
        since = request.headers["If-Modified-Since"]
        if request.headers.get("If-None-Match", 0) == self.etag or (
            since and self.time <= parsedate_to_datetime(since).timestamp()
        ):
            lines = "".join(f"{name}: {headers[name]}\r\n" for name in self.repeats)
            head = f"HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n{lines}\r\n"
            return request.wfile.write(head.encode())
        self.bodies += 1
        return request.send_file(self.data, headers)


@pytest.mark.parametrize("etag", [None, 'W/"1"'])
@pytest.mark.parametrize("repeats", [[], ["Last-Modified"]])
def test_an_older_file_is_read_anew_although_it_gets_a_304(serve, tmp_path, etag, repeats):
    server = serve(file := Conditional(etag, repeats))
    owner = owner_of(lazyres.object_store(server.url, cache="1MB", cache_dir=tmp_path))
    for file.data, file.time in [(b"one", 2000), (b"two", 1000), (b"six", 3000), (b"six", 3000)]:
        file.bodies = 0
        assert owner.value["a"] == file.data
        lazyres.close(owner)
    assert file.bodies == (0 if repeats else 1)


def test_a_file_that_was_uploaded_again_unchanged_can_be_read_on(serve, tmp_path):
    server = serve(file := Conditional('"1"', ["ETag"]))
    with h5py.File(path := tmp_path / "a.h5", "w") as h5:
        h5["x"] = range(9000)
    file.data = path.read_bytes()
    owner = owner_of(lazyres.h5_array(server.url, "x", cache="1MB", cache_dir=tmp_path))
    for file.time in (3000, 6000):
        assert owner.value[file.time] == file.time
        lazyres.close(owner)


@pytest.mark.parametrize("way", ["per_worker", "per thread", "adopt"])
def test_close_reaches_a_field_that_was_rebuilt_and_never_opened_here(bucket, way):
    options = {"cache": "1MB", "cache_dir": bucket.cache_dir, "endpoint_url": bucket.server.url}
    field, owner = lazyres.object_store(bucket.url, **options), owner_of(None)
    if way == "adopt":
        lazyres.adopt(owner, store=field)
    else:
        owner.store = lazyres.per_worker(field, per="thread" if way == "per thread" else "worker")
    for data in (b"old", b"new"):
        assert bucket.write("a", data) == in_forked_child(lambda: owner.store["a"])
        lazyres.close(owner)


def test_a_listing_confirms_all_that_it_shows_unchanged(bucket):
    in_another_job(bucket.fill(8, 5000).dataset().shuffled)
    bucket.objects[3] = bucket.write("3", content("other", 5000))
    dataset = bucket.dataset()
    assert len(dataset.store.list()) == 8
    assert bucket.epoch_cost(dataset) == 2  # the changed object's confirmation, and its body


def test_jobs_that_run_side_by_side_confirm_for_each_other(bucket):
    dataset = bucket.fill(8, 100).dataset()
    assert "none" not in dataset.store  # this job is the first, and reads nothing yet
    in_another_job(bucket.dataset().shuffled)
    assert bucket.epoch_cost(dataset) == 0


def test_close_confirms_anew_also_where_the_parent_never_opened_the_field(
    new_bucket, quick_start_method
):
    closed, other = new_bucket().fill(8, 100), new_bucket().fill(8, 100)
    dataset, untouched = closed.dataset(), other.dataset()
    other.epoch_cost(untouched)
    batches = loader(dataset, quick_start_method, workers=1)
    epoch(batches)
    closed.fill(4, 100, version=1)
    lazyres.close(dataset)
    assert dict(epoch(batches)) == closed.objects
    assert closed.epoch_cost(dataset) == other.epoch_cost(untouched) == 0


def test_close_reaches_a_new_dataset_of_the_source_and_leaves_few_marks(bucket):
    field = lazyres.object_store(bucket.folder, cache="1MB", cache_dir=bucket.cache_dir)
    for version in range(80):
        owner = owner_of(field)
        assert bucket.write("a", content("a", 100, version)) == owner.value["a"]
        lazyres.close(owner)
    assert files_of(bucket.cache_dir, ".jobs")[0].stat().st_size < 4096


def test_a_clock_that_is_set_back_makes_nothing_stale(bucket, monkeypatch):
    in_another_job(bucket.fill(3, 100).dataset().shuffled)
    bucket.fill(3, 100, version=1)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() - 300)
    assert bucket.dataset().shuffled() == bucket.objects


def test_lost_marks_make_nothing_stale(bucket):
    first = bucket.fill(3, 100).dataset()
    first.shuffled()
    files_of(bucket.cache_dir, ".jobs")[0].unlink()
    bucket.fill(3, 100, version=1)
    assert in_another_job(bucket.dataset().shuffled) == bucket.objects


def test_a_deleted_object_and_a_new_one_are_seen(bucket):
    in_another_job(bucket.fill(2, 100).dataset().shuffled)
    (bucket.folder / "1").unlink()
    store = (dataset := bucket.dataset()).store
    for key in ("1", "2"):
        assert key not in store
        with pytest.raises(KeyError):
            store[key]
    assert bucket.write("2", b"here") == dataset.store["2"]


def test_an_outage_is_no_missing_key_and_no_reason_to_give_unconfirmed_bytes(bucket, no_backoff):
    bucket.fill(3, 100)
    in_another_job(lambda: bucket.dataset()[0])
    dataset = bucket.fill(3, 100, version=1).dataset()
    dataset[1]
    with bucket.server.outage("503"):
        assert dataset[1] == (1, bucket.objects[1])
        for number in (0, 2):
            with pytest.raises(Exception, match="SlowDown"):
                dataset[number]
    assert dataset.shuffled() == bucket.objects


def test_a_read_of_a_replaced_object_is_all_of_one_version(bucket):
    old = bucket.write("big", content("big", 600_000))
    store = (dataset := bucket.dataset()).store
    assert store.read("big", 0, 300_000) == old[:300_000]
    new = bucket.write("big", content("big", 600_000, version=1))
    assert store["big"] == new
    with bucket.traffic() as counts:
        assert dataset.store.read("big", 0, 300_000) == new[:300_000]
    assert counts["requests"] == 0


def test_a_full_cache_of_replaced_objects_fills_with_the_new_ones(bucket):
    in_another_job(bucket.fill(50, 10_000).dataset("550KB").shuffled)
    dataset = bucket.fill(50, 10_000, version=1).dataset("550KB")
    assert [bucket.epoch_cost(dataset, seed) for seed in range(3)][-1] == 0
    assert disk_use(bucket.cache_dir) <= 1.05 * 550_000


def test_one_key_on_two_endpoints_is_two_entries(bucket, serve_s3, tmp_path):
    (elsewhere := tmp_path / "other" / bucket.folder.name).mkdir(parents=True)
    (elsewhere / "0").write_bytes(b"elsewhere")
    here, there = bucket.fill(1, 9).dataset(), bucket.dataset()
    there.endpoint = serve_s3(elsewhere.parent).url
    assert [here[0][1], there[0][1]] * 2 == [bucket.objects[0], b"elsewhere"] * 2


@pytest.mark.parametrize("way", ["path", "relative path", "chain", "OpenFile", "BytesIO"])
def test_fsspec_options_that_name_the_place_tell_sources_apart(tmp_path, monkeypatch, way):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "key").write_text(name)
        os.rename(
            shutil.make_archive(tmp_path / name, "zip", tmp_path / name), tmp_path / name / "z.zip"
        )
    for name in "abab":
        monkeypatch.chdir((path := tmp_path / name / "z.zip").parent)
        url, options = "zip://::z.zip", {"cache": "1MB", "cache_dir": tmp_path}
        if way != "chain":
            url, options["fo"] = (
                "zip://",
                {
                    "path": str(path),
                    "relative path": "z.zip",
                    "OpenFile": fsspec.open(str(path)),
                    "BytesIO": io.BytesIO(path.read_bytes()),
                }[way],
            )
        assert once(lazyres.object_store(url, **options), itemgetter("key")) == name.encode()


def test_jobs_with_one_memory_url_keep_their_objects_apart(tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    field = lazyres.object_store(url, cache="1MB", cache_dir=tmp_path)

    def write_and_read(data):
        fsspec.filesystem("memory").pipe_file(f"{url}/a", data)
        return once(field, itemgetter("a"))

    mine = owner_of(field)
    assert mine.value.url == url  # which opens it, so it would trust the next job
    assert in_another_job(lambda: write_and_read(b"theirs")) == b"theirs"
    fsspec.filesystem("memory").pipe_file(f"{url}/a", b"mine")
    assert mine.value["a"] == b"mine"


def test_an_option_that_cannot_be_told_from_another_is_refused(tmp_path):
    with open(shutil.make_archive(tmp_path / "a", "zip", tmp_path), "rb") as file:
        field = lazyres.object_store("zip://", fo=file, cache="1MB", cache_dir=tmp_path)
        with pytest.raises(Exception, match="BufferedReader among the options"):
            once(field, len)


@pytest.mark.parametrize("kind", ["http", "hub", "fsspec http", "served", "folder", "memory"])
def test_every_kind_of_url_is_cached_and_confirmed(kind, bucket, serve, request, monkeypatch):
    cache_new_files_for_all_jobs(monkeypatch)
    web, options = f"{bucket.server.url}/{bucket.folder.name}", {}
    if kind == "hub":
        url = "hf://datasets/u/d"
        options = {"endpoint": serve(hub(bucket.folder, web)).url, "token": False}
    elif kind == "served":
        key = uuid.uuid4().hex
        server = serve_folder(bucket.folder, authkey=key)
        request.addfinalizer(server.close)
        url, options = f"lazyres://{server.address}", {"authkey": key}
    else:
        url = {"folder": bucket.folder, "memory": f"memory://{bucket.folder.name}"}.get(kind, web)
        options = {"client_kwargs": {}} if kind == "fsspec http" else {}

    def write(version, *keys):
        for key in keys:
            objects[key] = bucket.write(key, content(key, sizes[key], version))
            if kind == "memory":
                fsspec.filesystem("memory").pipe_file(f"{url}/{key}", objects[key])

    objects, sizes = {}, {"small": 100, "kept": 100, "large": 300_000, "part": 9000, "empty": 0}
    write(0, *sizes)
    owner = owner_of(lazyres.object_store(url, cache="9MB", cache_dir=bucket.cache_dir, **options))

    def read():
        return {k: owner.value.read(k, 5, 999) if k == "part" else owner.value[k] for k in sizes}

    assert (first := read()) == {**objects, "part": objects["part"][5:999]}
    write(1, "small", "large", "part")
    assert read() == first  # so they came from the cache
    size = files_of(bucket.cache_dir, ".data")[0].stat().st_size
    lazyres.close(owner)
    assert owner.value["kept"] == objects["kept"]
    assert files_of(bucket.cache_dir, ".data")[0].stat().st_size == size  # it was only confirmed
    assert read() == {**objects, "part": objects["part"][5:999]}
    lazyres.close(owner)


@pytest.mark.parametrize("headers", ["none", "this second"])
def test_a_version_that_may_miss_a_change_lasts_for_one_job(headers, serve, tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    stated = {} if headers == "none" else {"Last-Modified": formatdate(time.time(), usegmt=True)}
    bodies = [b"old" * 1000]
    server = serve(lambda request: request.send_file(bodies[-1], stated))
    owner = owner_of(lazyres.object_store(server.url, cache="1MB", cache_dir=tmp_path))

    def read():
        return owner.value["whole"][:3], owner.value.read("part", 3, 6)

    assert read() == (b"old", b"old")
    bodies.append(b"new" * 1000)
    assert read() == (b"old", b"old")
    lazyres.close(owner)
    assert read() == (b"new", b"new")


def test_a_file_in_a_folder_that_is_rewritten_with_its_old_time_is_read_anew(bucket):
    owner = owner_of(lazyres.object_store(bucket.folder, cache="1MB", cache_dir=bucket.cache_dir))
    for data in (b"first", b"later", b"third"):
        (bucket.folder / "a").write_bytes(data)
        os.utime(bucket.folder / "a", (1, 1))
        assert owner.value["a"] == data
        lazyres.close(owner)


def as_node(name, function):
    def job():
        socket.gethostname = lambda: name
        return function()

    return in_another_job(job)


def test_nodes_that_share_a_home_keep_their_own_copies_of_a_path_apart(tmp_path):
    def read():
        field = lazyres.object_store(tmp_path / "data", cache="1MB", cache_dir=tmp_path / "home")
        return once(field, itemgetter("key")).decode()

    for node in "ab":
        (tmp_path / node).mkdir()
        (tmp_path / node / "key").write_text(node)
    time.sleep(0.05)  # a file that has only just changed is cached for one job
    sizes = []
    for node in "abab":
        (tmp_path / node).rename(tmp_path / "data")
        assert as_node(node, read) == node
        (tmp_path / "data").rename(tmp_path / node)
        sizes.append(sum(file.stat().st_size for file in files_of(tmp_path / "home", ".data")))
    assert sizes[0] < sizes[1] == sizes[3]


def test_another_nodes_word_counts_for_nothing_on_a_path(bucket):
    """Both nodes have a folder of one path and inode, with other content."""
    owner = owner_of(lazyres.object_store(bucket.folder, cache="1MB", cache_dir=bucket.cache_dir))
    bucket.write("a", b"theirs")
    assert "b" not in owner.value
    assert as_node("other", lambda: once(type(owner).value, itemgetter("a"))) == b"theirs"
    assert bucket.write("a", b"mine") == owner.value["a"]


def test_a_source_that_another_node_has_just_used_is_kept_for_an_hour(new_bucket):
    theirs, mine = new_bucket().fill(10, 20_000), new_bucket().fill(10, 20_000)
    as_node("other", theirs.dataset("260KB").shuffled)
    (marks,) = files_of(mine.cache_dir, ".jobs")
    data = marks.with_suffix(".data")
    in_another_job(mine.dataset("260KB").shuffled)
    assert data.stat().st_size > 200_000
    os.utime(marks, (time.time() - 3700,) * 2)
    in_another_job(mine.dataset("260KB").shuffled)
    assert data.stat().st_size < 60_000


def test_a_time_of_change_that_is_no_date_is_cached_too(serve, tmp_path):
    headers = {"ETag": '"a-b"', "Last-Modified": "Mon, 01 Jan 99999 00:00:00 GMT"}
    server = serve(lambda request: request.send_file(b"data", headers))
    owner = owner_of(lazyres.object_store(server.url, cache="1MB", cache_dir=tmp_path))
    assert [owner.value["a"], owner.value["a"], len(server.requests)] == [b"data", b"data", 1]
