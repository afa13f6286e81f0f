"""Entry point of `python -m bundles.cli`."""

import sys

from bundles.cli import run_program

if __name__ == "__main__":
    sys.exit(run_program())
