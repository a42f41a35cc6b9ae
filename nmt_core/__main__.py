"""`python -m nmt_core` is the `nmt` command."""

from nmt_core.cli.main import main

raise SystemExit(main())
