"""Runs the command line, as in `python -m nncov`."""

import sys

from nncov.cli.app import main

sys.exit(main())
