import shutil

import boto3
import h5py
import numpy as np

with h5py.File("features.h5", "w") as file:
    # Compressed, because moto loads the whole object for each range.
    rows = np.zeros((64, 36, 2048), "float32")
    file.create_dataset("features", data=rows, chunks=(1, 36, 2048), compression="gzip")
    file["labels"] = np.arange(64)
    file["captions"] = [f"caption {i}" for i in range(64)]
for shard in range(3):
    shutil.copy("features.h5", f"shard-{shard}.h5")
client = boto3.client("s3")
client.create_bucket(Bucket="my-bucket")
client.upload_file("features.h5", "my-bucket", "features.h5")
