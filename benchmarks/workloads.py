"""Samples as real jobs make them, and a training loop, for `batches` and `pipelines`.

Both run in the environment that has torchvision, which `make bench` creates.
"""

from __future__ import annotations

import functools
import io
import json
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

VISION = Path(__file__).parent.parent / ".tools/vision/bin/python"


def run_with_torchvision(module: str) -> Any:
    """Run a module in that environment, and return the JSON that it prints."""
    done = subprocess.run([VISION, "-m", module], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


class Kind(NamedTuple):
    """A kind of sample."""

    #: Makes the stored bytes of the sample with this number.
    encode: Callable[[int], bytes]
    #: Makes a sample of them, which it may not keep or change.
    decode: Callable[[Any], Any]


def _random_floats(shape: tuple[int, ...], number: int) -> bytes:
    return np.random.default_rng(number).random(shape, np.float32).tobytes()


def _as_array(shape: tuple[int, ...], data: Any) -> Any:
    return np.frombuffer(data, np.float32).reshape(shape).copy()


def _as_tensor(shape: tuple[int, ...], data: Any) -> torch.Tensor:
    return torch.from_numpy(_as_array(shape, data))


def floats(*shape: int) -> Kind:
    return Kind(functools.partial(_random_floats, shape), functools.partial(_as_tensor, shape))


_CLIP_SHAPE = (16, 3, 224, 224)


def _random_frames(number: int) -> bytes:
    return np.random.default_rng(number).integers(256, size=_CLIP_SHAPE, dtype=np.uint8).tobytes()


def _as_clip(data: Any) -> torch.Tensor:
    frames = np.frombuffer(data, np.uint8).reshape(_CLIP_SHAPE)
    return torch.tensor(frames, dtype=torch.float32).div_(255)


def _random_jpeg(number: int) -> bytes:
    """500 x 375, ImageNet's usual size, with enough detail to come to about 100 KB."""
    pixels = np.random.default_rng(number).integers(256, size=(150, 200, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((500, 375)).save(file, "JPEG", quality=85)
    return file.getvalue()


@functools.cache
def imagenet_transform() -> Any:
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def _as_picture(data: Any) -> Any:
    return imagenet_transform()(Image.open(io.BytesIO(data)).convert("RGB"))


#: Features of 36 regions, as for visual question answering.
FEATURES = floats(36, 2048)
FEATURE_ARRAYS = FEATURES._replace(decode=functools.partial(_as_array, (36, 2048)))
#: Frames that were extracted beforehand, so no codec is timed.
CLIPS = Kind(_random_frames, _as_clip)
JPEGS = Kind(_random_jpeg, _as_picture)


class Trained(NamedTuple):
    per_second: float
    #: The sum of each sample's values, by its index.
    sums: list[float]


def train(batches: Iterable[Any], count: int, step_seconds: float) -> Trained:
    """Read each batch of samples and indices once, as a copy to a GPU does, and wait for a step.

    The clock starts at `iter`.
    """
    torch.set_num_threads(1)
    sums = torch.full((count,), torch.nan)
    started = time.perf_counter()
    for samples, indices in batches:
        sums[torch.as_tensor(indices)] = torch.as_tensor(samples).flatten(1).sum(1)
        if step_seconds:
            time.sleep(step_seconds)
    seconds = time.perf_counter() - started
    if sums.isnan().any():
        raise AssertionError("the epoch left out a sample")
    return Trained(count / seconds, sums.tolist())


def check_sums(kind: Kind, sums: list[float], distinct: int) -> None:
    """Compare with samples that are made here. Sample `i` is the stored one `i % distinct`."""
    if kind == JPEGS:  # their crops are random
        return
    known = [float(torch.as_tensor(kind.decode(kind.encode(n))).sum()) for n in range(distinct)]
    np.testing.assert_allclose(sums, np.resize(known, len(sums)), rtol=1e-5)
