"""Type aliases that the statistics and the reports have in common."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, Any]
