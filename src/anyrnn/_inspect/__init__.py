"""Tools for looking at what anyrnn does with a cell."""
