import pickle
from pathlib import Path

import h5py
import numpy as np
import torch

__all__ = ["TheirDataset"]

with h5py.File("features.h5", "w") as made:
    made["x"] = np.arange(8)
np.savez("arrays.npz", *np.eye(8))
Path("labels.pkl").write_bytes(pickle.dumps({"a": 0, "b": 1}))
Path("lines.txt").write_text("a\nb\nc\n")
for number in range(200):
    Path(f"shard-{number}.bin").write_bytes(bytes([number]))


class TheirDataset(torch.utils.data.Dataset):
    def __init__(self, path):
        self.rows = h5py.File(path)["x"]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i]
