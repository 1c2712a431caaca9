import boto3

client = boto3.client("s3")
client.create_bucket(Bucket="photos")
for key in ["cats/1.jpg", "cats/2.jpg", "dogs/1.jpg"]:
    client.put_object(Bucket="photos", Key=f"train/{key}", Body=key.encode())
