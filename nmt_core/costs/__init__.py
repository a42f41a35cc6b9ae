"""Estimates of the FLOPs, memory, time and money that a training run needs."""
