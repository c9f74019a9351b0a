"""`python -m jaxfit`."""

from jaxfit.cli import main

raise SystemExit(main())
