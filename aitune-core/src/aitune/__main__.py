"""`python -m aitune`."""

import sys

from aitune._builtin.cli import main

if __name__ == "__main__":
    sys.exit(main())
