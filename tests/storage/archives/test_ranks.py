"""Eight jobs that open one tar at once, as the ranks of a run do."""

import re

import psutil
import pytest

from tests.support import eventually, linux_only
from tests.support.archives import Place, archive_of
from tests.support.cache import disk_use, start_job

pytestmark = linux_only("eight jobs that start quickly")

FILES = {f"{i:03}.bin": b"%-100000d" % i for i in range(640)}


class Answer:
    """Sends one file and counts its bytes. Requests for what lies past `limit` are left open."""

    def __init__(self, data):
        self.data = data
        self.limit = len(data)
        self.sizes = []
        self.ports_left_open = []

    def __call__(self, request):
        if "If-None-Match" in request.headers:
            return request.send(304, b"", {"ETag": '"1"'})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-"))
        start = int(span[1])
        stop = min(int(span[2] or len(self.data)) + 1, len(self.data))
        if start >= self.limit:
            self.ports_left_open.append(request.client_address[1])
            request.hold()
            return request.hang_up()
        if request.command == "GET":
            self.sizes.append(stop - start)
        return request.send_file(self.data)


@pytest.fixture
def start_jobs(serve, tmp_path):
    """Starts eight jobs, whose first requests are answered together."""
    jobs = []

    def start(answer, name, cache):
        def together(request):
            eventually(lambda: len(request.server.requests) >= 8)
            answer(request)

        place = Place(tmp_path, serve(together).url, {"hedge": False})
        jobs.extend(start_job(read_some, place, name, cache) for _ in range(8))
        return jobs

    yield start
    for job in jobs:
        job.kill()
        job.join()


def read_some(place, name, cache):
    with place.store(name, cache=cache) as store:
        assert list(store) == list(FILES)
        assert store["639.bin"] == FILES["639.bin"]


def exit_codes(jobs):
    for job in jobs:
        job.join(60)
    return [job.exitcode for job in jobs]


def ports_of(job):
    return {connection.laddr.port for connection in psutil.Process(job.pid).net_connections()}


@pytest.mark.parametrize("cache", [None, "200MB"])
def test_jobs_read_a_tar_about_once_between_them(start_jobs, cache):
    answer = Answer(archive_of("tar", FILES))
    assert exit_codes(start_jobs(answer, "data.tar", cache)) == [0] * 8
    assert sum(answer.sizes) / len(answer.data) < 1.1


@pytest.mark.parametrize("cache", [None, "200MB"])
def test_jobs_take_over_from_one_that_is_killed_half_way(start_jobs, cache_dir, cache):
    answer = Answer(archive_of("tar", FILES))
    answer.limit = len(answer.data) // 2
    jobs = start_jobs(answer, "data.tar", cache)
    eventually(lambda: answer.ports_left_open)
    if cache:
        eventually(lambda: disk_use(cache_dir) > 0.9 * answer.limit)

    (reading,) = [job for job in jobs if ports_of(job) & set(answer.ports_left_open)]
    waiting = [job for job in jobs if job is not reading]
    for job in waiting[:2]:
        job.kill()
    psutil.Process(reading.pid).suspend()  # so that it makes no use of the lifted limit
    answer.limit = len(answer.data)
    reading.kill()

    assert exit_codes(waiting[2:]) == [0] * 5
    assert sum(answer.sizes) / len(answer.data) < 1.3
    assert len(list((cache_dir / "archives-1").iterdir())) == 1
