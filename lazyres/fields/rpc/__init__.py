"""Remote objects: `serve` with `rpc_ref`, and `torch_rref` for an existing torch RPC group.

fields, proxy          the two fields, and their value
client, server         calls and their retries; `admission` bounds a server's connections
relay, parcels         a server that passes workers' calls on to torch RPC
hdf5                   the object behind `lazyres serve file.h5`
handshake, channel     proof of the key; a socket with a deadline
codec, arrays          plain data as bytes
"""

from lazyres.fields.rpc.errors import RemoteError
from lazyres.fields.rpc.fields import rpc_ref, torch_rref
from lazyres.fields.rpc.server import serve

__all__ = ["RemoteError", "rpc_ref", "serve", "torch_rref"]
