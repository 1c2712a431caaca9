import io

import boto3
from PIL import Image

client = boto3.client("s3")
client.create_bucket(Bucket="my-bucket")
for number in range(8):
    Image.new("L", (4, 4), number).save(png := io.BytesIO(), "png")
    key = f"photos/train/{number % 2}/{number}.png"
    client.put_object(Bucket="my-bucket", Key=key, Body=png.getvalue())
