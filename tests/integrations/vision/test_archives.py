"""torchvision's datasets, unchanged, on archives that are laid out as COCO and ImageNet are."""

import io
import itertools
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

import lazyres
from tests.support.mount import data, server  # noqa: F401

# ruff: noqa: F811
AUGMENT = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
PICTURES = 30


def write_picture(path, number):
    side = 700 if number == 7 else 40  # the large one is more than a file's first request
    pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype="u1")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "JPEG", quality=98)


def coco(root):
    return datasets.CocoDetection(f"{root}/train2017", f"{root}/annotations/train.json", AUGMENT)


def coco_in_zip(folder, data, server):
    """The dataset on the unpacked folder, and on the zip."""
    images = [{"id": number, "file_name": f"{number:012}.jpg"} for number in range(PICTURES)]
    for image in images:
        write_picture(folder / "train2017" / image["file_name"], image["id"])
    boxes = [{"id": i, "image_id": i % 23, "bbox": [i, 1, 2, 3]} for i in range(50)]
    (folder / "annotations").mkdir()
    (folder / "annotations/train.json").write_text(
        json.dumps({"images": images, "annotations": boxes})
    )
    shutil.make_archive(data / "coco", "zip", folder)
    return coco(folder), coco(lazyres.mount("s3://bucket/data/coco.zip", endpoint_url=server.url))


def imagenet_in_tars(folder, data, server):
    """The dataset on the unpacked folder, and on a tar that holds a tar for each class."""
    for number in range(PICTURES):
        name = f"n0144076{number % 3}"
        write_picture(folder / name / f"{name}_{number}.JPEG", number)
    with tarfile.open(data / "train.tar", "w") as outer:
        for class_folder in sorted(folder.iterdir(), reverse=True):
            packed = io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w") as inner:
                for picture in class_folder.iterdir():
                    inner.add(picture, picture.name)
            member = tarfile.TarInfo(f"{class_folder.name}.tar")
            member.size = packed.tell()
            outer.addfile(member, io.BytesIO(packed.getvalue()))
    root = lazyres.mount("s3://bucket/data/train.tar", endpoint_url=server.url, archives=True)
    return datasets.ImageFolder(folder, AUGMENT), datasets.ImageFolder(root, AUGMENT)


def plain(samples):
    return [(image.tolist(), target) for image, target in samples]


def make_loader(dataset, method, **options):
    options |= {"multiprocessing_context": method, "collate_fn": plain, "seed": 3}
    return lazyres.DataLoader(dataset, 4, shuffle=True, num_workers=2, **options)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("make", [coco_in_zip, imagenet_in_tars])
def test_batches_equal_those_of_the_unpacked_folder_also_after_resuming(
    data, server, tmp_path, make, method
):
    unpacked, packed = make(tmp_path / "unpacked", data, server)
    assert len(unpacked) == len(packed) == PICTURES
    reference = make_loader(unpacked, "fork")
    expected = [*reference, *reference]

    # Persistent workers start once for two epochs, which takes seconds under spawn.
    options = {"concurrency": "auto", "persistent_workers": True}
    first = make_loader(packed, method, **options)
    batches = [*first, *itertools.islice(first, 3)]
    torch.save(first.state_dict(), tmp_path / "state.pt")
    resumed = make_loader(packed, method, **options)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert [*batches, *resumed] == expected
