"""Remote objects as fields: `rpc_ref` over `lazyres.rpc`, and `torch_rref` over torch's RPC."""

from lazyres.fields.rpc.fields import rpc_ref, torch_rref

__all__ = ["rpc_ref", "torch_rref"]
