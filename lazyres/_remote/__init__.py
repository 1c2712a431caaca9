"""Calls on an object in another process. Each module imports only those that are listed below it.

fields         `rpc_ref` and `torch_rref`, and the proxy that is their value
rref_relay     a server through which workers reach a torch `RRef`
server         `serve`: a thread for each connection, and each call run at most once
connections    a server's bounded records: which connections it keeps, and their latest replies
client         a connection for each call in flight, and retries
codec          plain data as bytes
protocol       the handshake, the ids of calls, and a served object's exceptions
sockets        a socket with a deadline, and TLS on top of it
"""
