import compileall
import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

from lazyres._os.private.multiprocessing import _passed_values
from testbed import isolate_aws, slow_s3
from testbed.clouds import isolate_clouds
from tests.support import ROOT, WINDOWS

pytest_plugins = ["tests.support.stray_output"]

isolate_aws()
isolate_clouds()
# A shell's background job ignores Ctrl-C, and so would these tests and their children.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Only the libraries: a forkserver worker still gets its dataset by pickle, but starts at once.
if not WINDOWS:
    multiprocessing.set_forkserver_preload(
        ["torch", "boto3", "h5py", "pytest", "hypothesis", "tests.support.frozen_heap"]
    )
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LAZYRES_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Or each collection, in a forked worker too, would walk all that earlier modules have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def unmounted():
    """The patches of a test's mount stay, but later tests' workers are handed no mounts."""
    yield
    if _passed_values().pop("lazyres._mount.install", None):
        sys.modules["lazyres._mount.folder"].mounts.clear()


@pytest.fixture(params=["spawn"] if WINDOWS else ["fork", "spawn", "forkserver"])
def start_method(request):
    return request.param


@pytest.fixture(params=["spawn"] if WINDOWS else ["fork", "forkserver"])
def quick_start_method(request):
    """One method that inherits and one that pickles, without spawn's seconds of imports."""
    return request.param


@pytest.fixture
def serve_s3():
    """Starts `slow_s3` on a folder, whose subfolders are the buckets, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda root, **options: stack.enter_context(slow_s3.running(root, **options))


@pytest.fixture(scope="session")
def moto_url():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def moto_bucket(moto_url):
    """A boto3 client, and the name of a new bucket on moto's server."""
    import boto3

    client, name = boto3.Session().client("s3", endpoint_url=moto_url), f"b-{uuid.uuid4().hex}"
    client.create_bucket(Bucket=name)
    yield client, name
    client.close()


def pytest_sessionstart():
    # Under PYTHONDONTWRITEBYTECODE, each of several hundred children would compile these anew.
    if sys.dont_write_bytecode and "PYTEST_XDIST_WORKER" not in os.environ:
        for folder in ("lazyres", "testbed", "tests"):
            compileall.compile_dir(ROOT / folder, quiet=2)
