"""Lazy per-worker resources and concurrent reads for PyTorch datasets.

`__init__.pyi` lists the public names. Each is imported at its first use, so that `import lazyres`
needs neither torch nor any backend.
"""

import sys

import lazy_loader

from lazyres._stored import FormerModules

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

sys.meta_path.append(FormerModules())
