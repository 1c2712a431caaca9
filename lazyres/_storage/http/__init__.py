"""An HTTP client for GETs, under the S3 and HTTP backends.

It is written by hand because a request costs 98 µs of CPU here and 398 µs in urllib3, which on a
fast network is what limits a worker. What is rare is left to libraries: unusual responses to
`http.client`, and proxies to urllib3.
"""
