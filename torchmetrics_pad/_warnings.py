"""Issues warnings that are attributed to the calling line of user code."""

import os
import warnings
from pathlib import Path

import torch
import torchmetrics

_LIBRARY_DIRECTORIES = tuple(
    f"{Path(file).parent}{os.sep}" for file in (__file__, torch.__file__, torchmetrics.__file__)
)


def warn_user(message: str) -> None:
    """Issue a `UserWarning` at the first frame outside this package, TorchMetrics and torch."""
    warnings.warn(message, skip_file_prefixes=_LIBRARY_DIRECTORIES)
