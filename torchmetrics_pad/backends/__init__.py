"""The backends that run a metric's programs: LLVM on CPU, Triton on GPU, and torch anywhere.

A backend only renders the lowered graphs and reduces them. The scores' logic is in the graphs.
"""

from torchmetrics_pad.backends import fork  # noqa: F401 (It must record the process ID on import.)
