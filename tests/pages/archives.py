import io
import tarfile

import boto3

client = boto3.client("s3")
client.create_bucket(Bucket="my-bucket")
for shard in range(3):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name in (f"{shard}{number}.{kind}" for number in range(4) for kind in ("jpg", "txt")):
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    client.put_object(Bucket="my-bucket", Key=f"shards/{shard}.tar", Body=data.getvalue())
    client.put_object(Bucket="my-bucket", Key=f"shards/{shard}.parquet", Body=b"index")
