import pickle
from pathlib import Path

import boto3

client = boto3.client("s3")
client.create_bucket(Bucket="my-bucket")
labels = {f"{number}.jpg": number for number in range(8)}
for key in labels:
    client.put_object(Bucket="my-bucket", Key=f"train/{key}", Body=key.encode())
Path("labels.pkl").write_bytes(pickle.dumps(labels))
