"""Runs a cell for real without leaving a trace, to learn what its step does."""
