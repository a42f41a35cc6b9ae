"""The training loop and lifecycle, with their optimizers, schedules and hooks."""
