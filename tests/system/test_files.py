"""The calls on files that differ between systems, and whether a process is running."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyres._os import files
from lazyres._os.processes import start_time
from tests.support import eventually
from tests.support.cache import in_another_job

pytestmark = [pytest.mark.versions, pytest.mark.quick]

TEXT_MODE_WOULD_CHANGE = b"a\r\nb\x1ac\n"


def opened(path, mode):
    return open(path, mode, buffering=0, opener=files.open_descriptor)


def test_positioned_reads_and_writes_are_exact(tmp_path):
    with opened(tmp_path / "雪", "ab"), opened(tmp_path / "雪", "rb+") as file:
        assert files.pwrite(file.fileno(), memoryview(TEXT_MODE_WOULD_CHANGE), 2) == 7
        assert files.pread(file.fileno(), 99, 0) == b"\0\0" + TEXT_MODE_WOULD_CHANGE
        for length, offset in [(0, 0), (5, 9), (5, 2**32 + 2)]:
            assert files.pread(file.fileno(), length, offset) == b""


def test_errors_of_opening_have_their_usual_types(tmp_path):
    with pytest.raises(FileNotFoundError, match="none"):
        opened(tmp_path / "none", "rb")
    with pytest.raises(IsADirectoryError):
        opened(tmp_path, "rb")


def test_appends_that_race_keep_apart_and_tell_their_offsets(tmp_path):
    def append_many(number):
        with opened(tmp_path / "file", "ab") as file:
            records = [b"%d:%d;" % (number, i) for i in range(100)]
            return {files.append(file.fileno(), r[:2], memoryview(r)[2:]): r for r in records}

    with ThreadPoolExecutor(4) as threads:
        records = sorted(pair for own in threads.map(append_many, range(4)) for pair in own.items())
    data = (tmp_path / "file").read_bytes()
    assert (len(records), data) == (400, b"".join(record for _, record in records))
    assert all(data.startswith(record, offset) for offset, record in records)


def test_locked_byte_is_refused_to_others_but_can_be_read_and_written(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"abc")

    def other():
        descriptor = files.open_descriptor(path, os.O_RDWR)
        files.pwrite(descriptor, b"B", 1)
        return [files.try_lock(descriptor, at) for at in range(3)], files.pread(descriptor, 3, 0)

    with opened(path, "rb+") as file:
        assert [files.try_lock(file.fileno(), at) for at in (1, 2)] == [True, True]
        files.unlock(file.fileno(), 2)
        assert in_another_job(other) == ([True, False, True], b"aBc")


def test_open_file_can_be_removed_and_its_name_used_again(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with opened(path, "rb") as file:
        files.remove(path)
        path.write_bytes(b"new")
        assert file.read() == b"old"
    assert os.listdir(tmp_path) == ["file"]


def test_time_of_change_moves_although_the_time_of_writing_is_set_back(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    before = files.stat(path)

    def rewrite():
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return files.stat(path).st_ctime_ns > before.st_ctime_ns

    eventually(rewrite)
    assert files.stat(path).st_mtime_ns == before.st_mtime_ns
    assert abs(before.st_ctime_ns - before.st_mtime_ns) < 10**9


@pytest.mark.parametrize("has_proc", [True, False])
def test_process_has_a_start_time_until_it_ends(monkeypatch, has_proc):
    if not has_proc:  # as on macOS
        exists = os.path.exists
        monkeypatch.setattr(os.path, "exists", lambda p: "/proc/" not in str(p) and exists(p))
    command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        assert start_time(process.pid) == start_time(process.pid) is not None
        assert process.poll() is None  # looking did it no harm
    assert start_time(process.pid) is start_time(10**30 + 2**30) is None
