"""boto3, set up for many reads at once. The S3 backend and the `s3_client` field rest on it."""
