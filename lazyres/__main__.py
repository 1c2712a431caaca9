"""`python -m lazyres`: the same as the `lazyres` command."""

import sys

from lazyres._cli import main

if __name__ == "__main__":
    sys.exit(main())
