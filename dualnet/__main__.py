"""`python -m dualnet`."""

from dualnet.cli import main

raise SystemExit(main())
