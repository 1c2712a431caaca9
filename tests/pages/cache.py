import boto3

client = boto3.client("s3")
client.create_bucket(Bucket="pictures")
for number in range(8):
    client.put_object(Bucket="pictures", Key=f"train/{number}.jpg", Body=b"picture %d" % number)
