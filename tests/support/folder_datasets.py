"""Datasets that were written for a folder, and know nothing of lazyres."""

import os
from pathlib import Path

import h5py
import numpy as np
from cv2 import imread
from PIL import Image


def write_files(folder, count=8, side=24):
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype="u1")
        (folder / f"class{number % 2}").mkdir(exist_ok=True)
        stem = folder / f"class{number % 2}" / f"{number:03}"
        Image.fromarray(pixels).save(f"{stem}.png")
        np.save(f"{stem}.npy", pixels)
        with h5py.File(f"{stem}.h5", "w") as file:
            file.create_dataset("group/pixels", data=pixels, compression="gzip")


class Folder:
    suffix = ".png"

    def __init__(self, root):
        self.paths = sorted(map(str, Path(root).rglob(f"*{self.suffix}")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if not os.path.isfile(self.paths[index]):
            return "missing"
        return np.asarray(self.load(self.paths[index])).tobytes()


class ByPil(Folder):
    def load(self, path):
        return Image.open(path)


class ByPilInWith(Folder):
    def load(self, path):
        with Path(path).open("rb") as file:
            return Image.open(file).convert("RGB")


class ByCv2(Folder):
    def __init__(self, root, load=imread):
        super().__init__(root)
        self.load = load


class ByNumpy(Folder):
    suffix, load = ".npy", staticmethod(np.load)


class ByH5py(Folder):
    suffix = ".h5"

    def load(self, path):
        with h5py.File(path, "r", swmr=True) as file:
            return file["group"]["pixels"][...]


class All:
    KINDS = (ByPil, ByPilInWith, ByCv2, ByNumpy, ByH5py)

    def __init__(self, root):
        self.parts = [kind(root) for kind in self.KINDS]

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, index):
        return [part[index] for part in self.parts]
