"""The `nmt` command: argument parsing and printing only."""
