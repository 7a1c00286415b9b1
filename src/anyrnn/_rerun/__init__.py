"""Runs a module again in backward, as it was at an earlier time."""
