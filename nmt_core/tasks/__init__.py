"""The tasks that `run_training` runs: their inputs, models, validation and results."""
