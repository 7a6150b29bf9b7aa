"""Runs the command line, as in `python -m nncov`."""

import sys

from nncov.cli.app import main

if __name__ == "__main__":
    sys.exit(main())
