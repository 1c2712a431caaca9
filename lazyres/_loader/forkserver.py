"""The loader's own forkserver, which has imported torch, so that its workers need not.

multiprocessing's server is left alone. It may be running already, and the rest of the program may
need one without torch.
"""

import os
import ssl
import sys
from multiprocessing.process import BaseProcess

from lazyres._os.private.forkserver import ForkServer, users_preloads
from lazyres._runtime.scopes import process_local

# These are slow to import and known to be safe in a fork: their import starts no CUDA, and leaves
# no thread or random generator that a child could not renew. Any other library might.
_SAFE_LIBRARIES = (
    "torch",
    "boto3",
    "h5py",
    "pandas",
    "PIL.Image",
    "scipy.ndimage",
    "scipy.signal",
    "scipy.sparse",
    "torchvision",
)


def start(process: BaseProcess) -> None:
    try:
        _server().start(process)
    except (EOFError, ConnectionError) as error:
        raise RuntimeError(
            "A DataLoader worker exited unexpectedly, because the forkserver did. It imports your "
            "script or the modules of set_forkserver_preload, and has printed its own error."
        ) from error


@process_local
def _server() -> ForkServer:
    imported = list(sys.modules)
    if ssl.SSLContext.__module__ != "ssl":
        # The script has patched it, as truststore does. A boto3 from before that would fail.
        imported = ["torch"]
    libraries = [name for name in _SAFE_LIBRARIES if name in imported]
    own_modules = [name for name in imported if name.startswith("lazyres._") and "__" not in name]
    # The user's come first, since they may set a library up before its import.
    server = ForkServer([*users_preloads(), *libraries, *own_modules, "lazyres._loader.preloaded"])
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=server.release)
    return server
