"""The model families, their common interface, and how they are registered and saved."""
