from pathlib import Path

import boto3
import numpy as np
import safetensors.torch
import torch

Path("bucket").mkdir()
latents = torch.zeros(16, 4, 32, 32, dtype=torch.bfloat16)
safetensors.torch.save_file({"latents": latents}, "bucket/train.safetensors")
np.save("bucket/labels.npy", np.arange(16))
np.arange(20_000, dtype="uint16").tofile("bucket/train.bin")

client = boto3.client("s3")
client.create_bucket(Bucket="my-bucket")
for path in Path("bucket").iterdir():
    client.upload_file(str(path), "my-bucket", path.name)
