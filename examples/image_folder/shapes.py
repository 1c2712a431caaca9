"""Pictures of four shapes, served on loopback by `lazyres serve`, for a run with no `--data`."""

from __future__ import annotations

import contextlib
import os
import random
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw

CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "circle": 60}
PICTURES = {"train": 200, "val": 40}  # of each shape
SIZE = 48


def draw_shapes(folder: Path) -> None:
    """As `ImageFolder` wants them, such as train/square/7.png. They are the same in every run."""
    draws = random.Random(0)
    for split, count in PICTURES.items():
        for name, corners in CORNERS.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                dark, light = (
                    tuple(draws.randrange(low, low + 100) for _ in "rgb") for low in (0, 156)
                )
                image = Image.new("RGB", (SIZE, SIZE), dark)
                circle = draws.uniform(20, 28), draws.uniform(20, 28), draws.uniform(14, 19)
                ImageDraw.Draw(image).regular_polygon(circle, corners, draws.uniform(0, 360), light)
                image.save(folder / split / name / f"{number}.png")


@contextlib.contextmanager
def served_shapes() -> Iterator[str]:
    """The URL of the pictures. Neither they nor their cached copies outlive the block."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        draw_shapes(folder := Path(scratch, "shapes"))
        os.environ.update(LAZYRES_AUTHKEY=secrets.token_hex(32), LAZYRES_CACHE_DIR=scratch)
        command = [sys.executable, "-m", "lazyres", "serve", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (line := server.stdout.readline()):  # "Listening on HOST:PORT"
                    sys.exit("The server of the pictures did not start. Its error is above.")
                yield f"lazyres://{line.split()[-1]}/"
            finally:
                server.terminate()
