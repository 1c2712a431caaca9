"""An embedded S3 server (moto) with edges-to-photo pairs, for a run with no `--data`."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import subprocess
import sys
from collections.abc import Iterator

import boto3
import numpy as np
from PIL import Image

BUCKET, PAIRS, SIZE = "demo", 198, 72


@contextlib.contextmanager
def demo_bucket() -> Iterator[str]:
    """Point AWS's settings at a new server on loopback, and yield the URL of its pairs."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="demo",
        AWS_SECRET_ACCESS_KEY="demo",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    # A process of its own, so that serving does not hold the training loop's GIL.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], text=True, **pipes) as server:
        try:
            if not (endpoint := server.stdout.readline().strip()):
                sys.exit("The embedded S3 server did not start. Install lazyres[examples].")
            os.environ["AWS_ENDPOINT_URL"] = endpoint
            yield f"s3://{BUCKET}/pairs"
        finally:
            server.kill()


def make_pairs() -> Iterator[dict[str, Image.Image]]:
    """Random crops of four photographs that ship with scikit-image, and their edges."""
    from skimage import color, data, feature

    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    generator = np.random.default_rng(0)
    for number in range(PAIRS):
        photo = photos[number % len(photos)]
        side = int(min(photo.shape[:2]) * generator.uniform(0.75, 1))
        top, left = (generator.integers(length - side + 1) for length in photo.shape[:2])
        target = Image.fromarray(photo[top : top + side, left : left + side]).resize((SIZE, SIZE))
        edges = feature.canny(color.rgb2gray(np.array(target)), sigma=1, mode="nearest")
        yield {"input": Image.fromarray(~edges), "target": target}


def serve() -> None:
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    s3 = boto3.client("s3", endpoint_url=endpoint)
    s3.create_bucket(Bucket=BUCKET)
    for number, pair in enumerate(make_pairs()):
        for role, image in pair.items():
            image.save(file := io.BytesIO(), "PNG")
            s3.put_object(
                Bucket=BUCKET, Key=f"pairs/Pair_{number}/{role}.png", Body=file.getvalue()
            )
    print(endpoint, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        sys.stdin.read()  # until the training process is gone


if __name__ == "__main__":
    serve()
