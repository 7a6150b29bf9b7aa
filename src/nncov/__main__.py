import sys

from nncov.cli.app import main

sys.exit(main())
