"""Bytes from anywhere.

A `Backend` makes one attempt at one request. A `Reader` wraps any backend with what they all need:
waits, retries and checks. A `File` is one version of one of a reader's objects. `opening` picks the
backend for a URL.
"""
