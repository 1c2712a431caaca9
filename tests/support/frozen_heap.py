"""The last module that the tests' forkserver imports."""

import gc

gc.freeze()  # or a worker's first collection would copy the pages of all that is imported
