"""Calls on an object in another process. docs/remote-objects.md describes the protocol.

client, server         calls and their retries; `admission` bounds a server's connections
handshake, channel     proof of the key; a socket with a deadline
codec, arrays          plain data as bytes
errors                 a served object's exception as plain data, and back
"""
