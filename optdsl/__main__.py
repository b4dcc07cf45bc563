"""`python -m optdsl` is the `optdsl` command."""

import sys

from optdsl.cli import main

sys.exit(main())
