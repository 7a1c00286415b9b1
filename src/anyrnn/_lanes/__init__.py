"""Sequences laid end to end in the rows of a batch, and cut into chunks of time."""
