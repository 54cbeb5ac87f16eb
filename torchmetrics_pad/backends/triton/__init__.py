"""The GPU backend, which generates Triton kernels as text and compiles them on first use.

A launch runs a grid of program instances, which is Triton's term for thread blocks. A tile is the
two-dimensional array that an instance processes at once, and a lane is one element of it.
"""
