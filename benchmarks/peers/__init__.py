"""Code that runs in a peer's environment, where nmt_core is not installed."""
