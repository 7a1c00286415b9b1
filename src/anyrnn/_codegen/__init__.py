"""Backends: a sweep goes in, and something that runs it over a layout comes out."""
