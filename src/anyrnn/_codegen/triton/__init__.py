"""GPU kernels, generated as Triton source. Only `jit` and `interpreter` import triton, and only when a kernel is used.

In the order that data flows: `plan` cuts a sweep into library products and kernels; `passes` cuts a kernel's nodes
into loops over tiles; `body`, `values` and `products` write those; `frames` puts the walk over rows and time around
them; and `runner` and `launch` run them.
"""
