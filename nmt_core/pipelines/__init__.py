"""Whole jobs, each one Python call and one command."""
