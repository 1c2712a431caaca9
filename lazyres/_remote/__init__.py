"""Calls on an object in another process. docs/remote-objects.md describes the protocol.

client, server         calls and their retries; `admission` bounds a server's connections
replies                what a server keeps, so that a repeated request does not run twice
handshake              proof of the key, which makes a `Channel`
tls, sockets           encryption, which `fork_guard` protects; a socket with a deadline
codec, arrays          plain data as bytes
errors                 a served object's exception as plain data, and back
"""
