"""An HTTP client for GETs, and the backend for `http://` and `https://` URLs.

A read passes down through these modules, and its bytes come back through `parts`:

    backend     `HttpBackend.get` turns a key into a URL, and a status into an error.
    client      `WebClient.get` adds logins and follows redirects.
    pool        `ConnectionPool.send` picks a connection, and hedges a late request.
    connection  `Connection` writes to the socket, and `parse_response` reads the answer.
    parts       `part_of_response` turns the response into bytes with their version.
    compression `decompress` undoes a `Content-Encoding`.

`idle` bounds the connections that all pools keep, and `libraries` gives the same limits to
`http.client` and urllib3.

The S3 backend signs its own requests, and uses `pool`, `connection` and `parts`.

The client is written by hand because a request costs 98 µs of CPU here and 398 µs in urllib3, and
on a fast network CPU limits a worker. Rare cases are left to libraries: unusual responses to
`http.client`, and proxies to urllib3.
"""
