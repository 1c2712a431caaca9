"""Remote objects as fields: `rpc_ref` over `lazyres.rpc`, and `torch_rref` over torch's RPC."""
