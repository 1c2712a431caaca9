"""From a URL to bytes. Start at `location`, which opens a URL.

A `Backend` makes one attempt at one request. A `Reader` adds what every backend needs: waits,
retries and checks. A `File` is one version of one of a reader's objects.
"""
