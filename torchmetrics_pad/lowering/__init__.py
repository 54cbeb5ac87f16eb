"""Lowers expression graphs to a state layout and to the programs that backends render as kernels.

A program consists of graphs only. It encodes every rule about labels, masks, weights and undefined
values, so a backend implements none of them.
"""
