"""A stand-in for each service. The clients take its address from the environment."""

import io
import os

import h5py
import numpy as np

from testbed.clouds import Azure, Google, Hub, isolate_clouds

isolate_clouds()
google, azure, hub = Google(), Azure(), Hub()
os.environ.update(
    STORAGE_EMULATOR_HOST=google.endpoint,
    AZURE_STORAGE_CONNECTION_STRING=azure.options["connection_string"],
    HF_ENDPOINT=hub.endpoint,
)
with h5py.File(features := io.BytesIO(), "w") as file:
    file["features"] = np.zeros((64, 128), "float32")
for cloud in (google, azure, hub):
    cloud.put("train/cats/1.jpg", b"a cat")
    cloud.put("features.h5", features.getvalue())
