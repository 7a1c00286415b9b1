"""Kernels for the step of one slice of a state, with independent channels or rows in the lanes of each vector.

A *tile* is as many slices as one such vector has lanes. It stays in the first-level cache, or in registers, for a
*chunk* of steps. Forward keeps a checkpoint of it for each chunk, from which backward runs that chunk again.
"""
