"""`python -m engine.run ARGS` is `gemmscope run ARGS`."""

import sys

from engine.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
