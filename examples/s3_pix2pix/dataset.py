"""Image pairs in a bucket, one folder a pair: `Pair_71/input.png` and `Pair_71/target.png`."""

from __future__ import annotations

import io
import random
from collections import defaultdict

import numpy as np
import torch
from PIL import Image

import lazyres

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")


class Pairs(lazyres.LazyDataset):
    # Built once in each worker. `cache` is None, or a size such as "20GB".
    store = lazyres.object_store(lambda self: self.url, cache=lambda self: self.cache)

    def __init__(self, url: str, size: int = 64, cache: str | None = None) -> None:
        self.url, self.size, self.cache = url, size, cache
        self.pairs = find_pairs(self.store.list(), url)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        # One crop and one flip serve both images.
        margin = self.size // 8
        left, top = random.randint(0, margin), random.randint(0, margin)
        flip = random.random() < 0.5

        def load(key: str) -> torch.Tensor:
            try:
                image = Image.open(io.BytesIO(data[key])).convert("RGB")
            except OSError as error:
                raise OSError(f"{self.store.url}/{key} is not a readable image") from error
            image = image.resize((self.size + margin, self.size + margin))
            image = image.crop((left, top, left + self.size, top + self.size))
            pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1
            return pixels.flip(2) if flip else pixels

        source, target = keys = self.pairs[index]
        data = dict(zip(keys, self.store.read_many(keys), strict=True))
        return load(source), load(target)


def find_pairs(keys: list[str], url: str) -> list[tuple[str, str]]:
    """Each folder's input and target: by those words in their names, or else in name order."""
    folders = defaultdict(list)
    for key in keys:
        folder, _, name = key.rpartition("/")
        if folder and not name.startswith("."):
            folders[folder] += [name] if name.lower().endswith(SUFFIXES) else []
    pairs, wrong = [], []
    for folder, names in folders.items():
        roles = {name: ("target" in name.lower()) - ("input" in name.lower()) for name in names}
        if len(names) == 2 and abs(sum(roles.values())) < 2:
            source, target = sorted(names, key=lambda name: (roles[name], name))
            pairs.append((f"{folder}/{source}", f"{folder}/{target}"))
        else:
            wrong.append(f"  {folder}/ holds {', '.join(names) or 'no image'}")
    if wrong:
        raise ValueError(
            "\n".join([f"Each folder in {url} needs one input and one target:", *wrong])
        )
    if not pairs:
        raise ValueError(f"{url} has no folders of images, such as Pair_1/input.png.")
    return pairs
