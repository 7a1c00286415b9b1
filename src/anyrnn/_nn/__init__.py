"""Layers: cells stacked in depth and in two directions, over `scan`."""
