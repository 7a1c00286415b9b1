"""Generated SIMD kernels. This folder is the only importer of llvmlite.

Each thread takes its own rows through all of time, so threads never wait for each other. It works in blocks
of consecutive steps, small enough to stay in cache: the stage before the loop on the whole block, the loop
stage step by step, then the stage after it on the whole block. A *token* is one step that one row takes;
steps that are not taken have no token and cost no arithmetic.
"""
