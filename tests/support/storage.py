"""What tests of storage need and no public name gives. A `conftest.py` imports the fixtures."""

import time
import types

import pytest

import lazyres
from lazyres._runtime.sample import Traffic, traffic
from lazyres._storage import retry
from lazyres._storage.backend import Backend
from lazyres._storage.location import Location, open_file, open_reader
from lazyres._storage.served import ServedFolder


def file_at(url, options=None, *, hedge=True):
    """Open the file that HDF5 fields read. Unlike `store.open`, it has no buffer."""
    return open_file(Location.of(url, options, hedge=hedge))


def reader_at(url, options):
    """Open the reader behind an object store. Its listings give each key's version too."""
    return open_reader(Location.of(url, options), is_folder=True)


def serve_folder(folder, *args, **options):
    """Do what `lazyres serve FOLDER` does, in this process."""
    return lazyres.serve(ServedFolder(folder), *args, **options)


@pytest.fixture
def no_backoff(monkeypatch):
    """Attempts follow each other at once, and a throttled one counts like any other."""
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.0001)
    _bear_no_throttling(monkeypatch)


def _bear_no_throttling(monkeypatch):
    """Throttling is borne for minutes on the clock, however short the waits between attempts."""
    monkeypatch.setattr(retry, "_PATIENCE", 0)
    monkeypatch.setattr(retry, "_FIRST_PATIENCE", 0)


@pytest.fixture
def counts():
    """The requests, bytes, retries and cache hits of the test's reads so far."""
    token = traffic.set(Traffic())
    yield traffic.get()
    traffic.reset(token)


def set_retry_policy(monkeypatch, **limits):
    """Change the `attempts` or the `timeout` of reads from S3 and from web servers."""
    policy = retry.RetryPolicy(**limits)
    monkeypatch.setattr(Backend, "policy", policy)
    monkeypatch.setattr("lazyres._storage.s3.retries.RetryPolicy", lambda: policy)


def replace_backoff(monkeypatch, function):
    """Call `function(seconds)` between two attempts, in the place of waiting that long."""
    monkeypatch.setattr(retry, "cancellable_sleep", function)
    _bear_no_throttling(monkeypatch)


def skip_waits(monkeypatch):
    """Let the retries' clock jump over each wait. Return it: `now` is the seconds waited so far."""
    clock = types.SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = lambda: clock.now

    def wait(seconds):
        clock.now += seconds

    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "_last_served", {}, raising=False)  # an earlier test had this port
    monkeypatch.setattr(retry, "cancellable_sleep", wait)
    return clock


def use_proxy(monkeypatch, url):
    monkeypatch.setenv("http_proxy", url)
    monkeypatch.setenv("no_proxy", "none")


def renew_attempts_at_any_progress(monkeypatch):
    """Let one more byte of a body earn new attempts, which otherwise takes megabytes."""
    monkeypatch.setattr(retry, "_PROGRESS_BYTES", 1)


def cache_new_files_for_all_jobs(monkeypatch):
    """A local file that has only just changed is otherwise cached for one job alone."""
    monkeypatch.setattr("lazyres._storage.cache.reader._TICK_SECONDS", 0)
