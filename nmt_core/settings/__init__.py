"""Frozen dataclasses that describe a run, and the presets that fill them in. No torch."""
