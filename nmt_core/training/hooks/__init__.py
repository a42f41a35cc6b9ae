"""Callbacks that the `Trainer` runs between updates."""
