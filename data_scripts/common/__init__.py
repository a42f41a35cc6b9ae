"""Shared code of the data scripts: downloading archives, parsing them, and writing a corpus."""
