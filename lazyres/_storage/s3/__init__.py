"""S3, and whatever speaks its protocol.

- `backend` has `S3Backend`, which signs and sends most GETs itself.
- `listing` lists a bucket for it, in ranges of keys that are fetched side by side.
- `session` sets up a boto3 client, for the backend and for the `s3_client` field.
- `transport` sends that client's GETs on lazyres's connections, and resumes their bodies.
- `retries` puts lazyres's retries in the place of botocore's, for boto3 and s3fs.
"""
