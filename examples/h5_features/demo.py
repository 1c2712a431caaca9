"""Made-up data, and servers on loopback that stand in for S3 and for a machine at home."""

import contextlib
import http.server
import os
import pickle
import re
import secrets
import subprocess
import sys
import threading
import time

import h5py
import numpy as np

REGIONS, WIDTH, CLASSES = 36, 2048, 10
LATENCY_SECONDS = 0.02


def make_data(folder, images, name):
    """Noise, except that three regions of each image carry the pattern of its class."""
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((CLASSES, WIDTH), "float32")
    features_path, index_path = folder / "features.h5", folder / "index.pkl"
    index = {}
    with h5py.File(features_path, "w") as file:
        features = file.create_dataset(name, (images, REGIONS, WIDTH), "float32")
        for image, row in enumerate(rng.permutation(images).tolist()):
            label = image % CLASSES
            regions = rng.standard_normal((REGIONS, WIDTH), "float32")
            regions[rng.choice(REGIONS, 3, replace=False)] += patterns[label]
            features[row] = regions
            index[f"image_{image:06}"] = row, label
    index_path.write_bytes(pickle.dumps(index))
    return features_path, index_path


class BucketHandler(http.server.BaseHTTPRequestHandler):
    """S3's ranged GET, as slow as the real one. moto would load the whole file for each range."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(LATENCY_SECONDS)
        path = self.server.files.get(self.path)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if path is None or span is None:
            self.send_error(404 if path is None else 400)
            return
        start, size = int(span[1]), path.stat().st_size
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(int(span[2]) + 1 - start)
        self.send_response(206)
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{size}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # lazyres hangs up on a request that it resent
            super().handle()

    def log_message(self, *_):
        pass


class BucketServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256  # every sample of a batch connects at once


@contextlib.contextmanager
def on_s3(*paths):
    """Serve the files as the bucket "demo", and yield their URLs."""
    server = BucketServer(("127.0.0.1", 0), BucketHandler)
    server.files = {f"/demo/{path.name}": path for path in paths}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # Workers inherit these. None of your own AWS settings may send a request elsewhere.
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        del os.environ[variable]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}",
        AWS_ACCESS_KEY_ID="demo",
        AWS_SECRET_ACCESS_KEY="demo",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    with server:
        try:
            yield [f"s3://demo/{path.name}" for path in paths]
        finally:
            server.shutdown()


@contextlib.contextmanager
def served(path):
    """Run `lazyres serve` on the file, and yield its address."""
    os.environ.setdefault("LAZYRES_AUTHKEY", secrets.token_hex(32))
    command = [sys.executable, "-m", "lazyres", "serve", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            announcement = server.stdout.readline()  # Listening on HOST:PORT
            if not announcement:
                sys.exit("lazyres serve did not start. Its error is above.")
            yield announcement.split()[-1]
        finally:
            server.terminate()
