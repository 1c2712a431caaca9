"""Which conversion a use gets: after a change, on another node, in a worker, after an upgrade."""

import contextlib
import hashlib
import http.server
import os
import pickle
import socket
import threading
import time

import pytest

import lazyres
from lazyres._formats.dicts.dict_file import write_dict_file
from tests.support import WINDOWS, epoch, eventually, loader
from tests.support.dicts import Labels, OnLoad, cached_files, log_pid, logged, saved
from tests.support.files import change_time


def after_a_tick(path):
    """File times come from a coarse clock. Wait until it is past this file's."""
    probe = path.with_name("probe")

    def has_ticked():
        probe.touch()
        return change_time(probe) > change_time(path)

    eventually(has_ticked)


def stage(folder, label):
    """New content with the old size, modification time and inode, as `tar` can leave it."""
    path = folder / "labels.pkl"
    if path.exists():
        after_a_tick(path)
    saved(folder, {"label": label, "spy": OnLoad(log_pid, folder / "log")})
    os.utime(path, (0, 0))
    return path


@pytest.fixture
def become(monkeypatch):
    return lambda node: monkeypatch.setattr(socket, "gethostname", lambda: node)


def test_source_rewritten_with_its_size_time_and_inode_leaves_one_new_conversion(tmp_path):
    for label in "abc":
        assert Labels(stage(tmp_path, label)).labels["label"] == label
    assert (len(cached_files(tmp_path)), len(os.listdir(tmp_path / "cache"))) == (1, 2)


@pytest.mark.parametrize(("labels", "conversions"), [("aa", 1), ("ab", 2)])
def test_nodes_keep_each_others_conversions_and_share_equal_ones(
    tmp_path, become, labels, conversions
):
    for node, label in zip("121212", labels * 3, strict=True):
        become(node)
        assert Labels(stage(tmp_path, label)).labels["label"] == label
    assert len(logged(tmp_path / "log")) == len(cached_files(tmp_path)) == conversions


def test_shared_file_is_converted_and_hashed_once_for_all_nodes(tmp_path, become, monkeypatch):
    path = stage(tmp_path, "a")
    for node in "0121":
        become(node)
        assert Labels(path).labels["label"] == "a"
        monkeypatch.setattr("lazyres._formats.dicts.convert._SourceContent.hash_some", None)
    assert len(logged(tmp_path / "log")) == 1


def test_conversion_goes_only_when_no_recent_node_uses_it(tmp_path, become):
    for node, label in ("1a", "2a", "2b"):
        become(node)
        len(Labels(stage(tmp_path, label)).labels)
    assert len(cached_files(tmp_path)) == 2
    for record in (tmp_path / "cache").glob("*.json"):
        os.utime(record, (0, time.time() - 31 * 86400))
    assert Labels(stage(tmp_path, "c")).labels["label"] == "c"
    assert len(cached_files(tmp_path)) == 1


def convert_as_released(folder, identity, size, version):
    """Leaves a conversion, named and stamped as by lazyres 0.1.0, that says who made it."""
    (folder / "cache").mkdir(0o700)
    path = folder / "cache" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.lazydict"
    path.touch()
    stamp = hashlib.sha256(f"{size} {size}:{version}".encode()).digest()
    write_dict_file(path, {"label": "released"}, stamp, lambda done: None)


def convert_file_as_released(path):
    after_a_tick(path)
    status = path.stat()
    version = f"{status.st_mtime_ns}:{status.st_ino}"
    convert_as_released(path.parent, os.path.realpath(path), status.st_size, version)


@pytest.mark.parametrize("was_used", [False, True])
def test_released_conversion_is_used_while_it_is_current(tmp_path, was_used):
    path = stage(tmp_path, "a")
    convert_file_as_released(path)
    if was_used:
        assert Labels(path).labels["label"] == Labels(path).labels["label"] == "released"
    assert Labels(stage(tmp_path, "b")).labels["label"] == "b"
    assert len(cached_files(tmp_path)) == 1


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_released_conversion_of_the_first_of_several_pickles_is_noticed(tmp_path, protocol):
    part = pickle.dumps({"label": "a", "large": bytes(100_000), "rest": [*range(50_000)]}, protocol)
    path = saved(tmp_path, part * 2)
    convert_file_as_released(path)
    with pytest.raises(ValueError, match="goes on after its first pickle"):
        len(Labels(path).labels)


@contextlib.contextmanager
def web_server(path, **headers):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            for name, value in {"Content-Length": path.stat().st_size, **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(path.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/labels.pkl"
        finally:
            server.shutdown()


def test_released_conversion_of_a_url_is_used(tmp_path):
    path = stage(tmp_path, "a")
    with web_server(path, ETag='"1"') as url:
        convert_as_released(tmp_path, url, path.stat().st_size, '"1"')
        assert Labels(url, tmp_path / "cache").labels["label"] == "released"


def test_server_that_states_no_version_is_judged_by_its_bytes(tmp_path):
    with web_server(tmp_path / "labels.pkl") as url:
        for label in "aab":
            stage(tmp_path, label)
            dataset = Labels(url, tmp_path / "cache", length=1, trusted=True)
            assert dataset.labels["label"] == label
        stage(tmp_path, "c")
        assert epoch(loader(dataset, "spawn" if WINDOWS else "fork", 1)) == [("label", "b")]
    assert (len(logged(tmp_path / "log")), len(cached_files(tmp_path))) == (2, 1)


class KeepsValues(Labels):
    def __getitem__(self, index):
        return next(iter(self.kept)) if index else self.labels["label"]


def test_workers_read_their_parents_version_until_close(tmp_path, start_method):
    dataset = KeepsValues(stage(tmp_path, "a"), length=2)
    dataset.kept = dataset.labels.values()
    stage(tmp_path, "b")
    assert epoch(loader(dataset, start_method, workers=1)) == ["a", "a"]
    lazyres.close(dataset)
    assert dataset.labels["label"] == "b"


@pytest.mark.parametrize(("method", "index"), [("fork", 0), ("spawn", 0), ("spawn", 1)])
def test_workers_refuse_a_newer_version_once_their_parents_is_gone(tmp_path, method, index):
    dataset = KeepsValues(stage(tmp_path, "a"))
    dataset.kept = dataset.labels.values()
    assert Labels(stage(tmp_path, "b")).labels["label"] == "b"
    with pytest.raises(lazyres.ChangedError, match=r"labels\.pkl changed"):
        epoch(loader(dataset, method, workers=1, sampler=[index]))
