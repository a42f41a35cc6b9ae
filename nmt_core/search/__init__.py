"""Decoding algorithms: from a model's next-token distributions to hypotheses."""
