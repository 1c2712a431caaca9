"""Other people's datasets, unchanged, give the same batches from a mount as from the folder."""

import json
import multiprocessing

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import datasets, io
from torchvision.transforms import v2

import lazyres
from tests.support import run_script
from tests.support.folder_datasets import ByCv2, ByH5py, write_files
from tests.support.mount import data, mount, server  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:.*image decoding and encoding")
AUGMENT = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])


def write_images(folder):
    (folder / "train").mkdir()
    write_files(folder / "train", 12)
    for number, side in enumerate([40, 700]):  # the second takes more than one request
        pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype="u1")
        Image.fromarray(pixels).save(folder / f"train/class1/photo {number}.JPG", quality=98)
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.png"))
    coco = {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(names)],
        "annotations": [{"id": i, "image_id": i % 9, "bbox": [i, 1, 2, 3]} for i in range(20)],
    }
    (folder / "coco.json").write_text(json.dumps(coco))


def parts(root):
    return [
        datasets.ImageFolder(f"{root}/train", AUGMENT),
        datasets.ImageFolder(f"{root}/train", AUGMENT, loader=io.decode_image),
        datasets.DatasetFolder(f"{root}/train", io.read_file, (".png", ".jpg")),
        datasets.CocoDetection(root, f"{root}/coco.json", AUGMENT),
        timm.data.create_dataset("", root, split="train", transform=AUGMENT),
        ByCv2(root),
        ByH5py(root),
    ]


def plain(samples):
    return [
        (sample[0].tolist(), sample[1]) if isinstance(sample, tuple) else sample
        for sample in samples
    ]


def batches(dataset, method):
    loader = lazyres.DataLoader(
        dataset, 8, True, num_workers=2, multiprocessing_context=method, collate_fn=plain, seed=3
    )
    return list(loader)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_batches_equal_those_of_the_folder(data, server, method):
    write_images(data)
    local, root = parts(str(data)), mount(server)
    assert [len(part) for part in local] == [14, 14, 14, 12, 14, 12, 12]
    expected = batches(torch.utils.data.ConcatDataset(local), "fork")
    dataset = lazyres.Concurrent(torch.utils.data.ConcatDataset(parts(root)), "auto")
    assert batches(dataset, method) == expected
    assert server.stats()["list"] == 1


def test_check_finds_nothing(data, server):
    write_images(data)
    dataset = torch.utils.data.ConcatDataset(parts(mount(server)))
    loader = lazyres.DataLoader(dataset, 2, num_workers=2, collate_fn=plain)
    loader.multiprocessing_context = multiprocessing.get_context("fork")
    assert lazyres.check(loader, samples=14) == lazyres.Report([], [], ["fork"])


def test_torchvision_may_be_imported_after_the_mount_and_still_compiles(data, server, tmp_path):
    write_files(data, 1)
    source = """
        import pickle, sys, lazyres

        root = lazyres.mount("s3://bucket/data", endpoint_url=sys.argv[1])
        import torch
        from torchvision.io import decode_image, read_file

        mounted, local = (f"{folder}/class0/000.png" for folder in (root, sys.argv[2]))
        assert read_file(path=mounted).equal(torch.jit.script(read_file)(local))
        assert decode_image(mounted).equal(torch.jit.script(decode_image)(read_file(local)))
        assert pickle.loads(pickle.dumps(read_file)) is read_file
    """
    run_script(tmp_path, source, server.url, data)
