"""Evaluation metrics, significance tests and MERT. This package does not import torch."""
