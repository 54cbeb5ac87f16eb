"""Registration of the built-in scores, so that suites and saved state can find them by name."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchmetrics_pad.core.definition import BUILT_IN_SCORES, Formula, ScoreDefinition
from torchmetrics_pad.core.score import Score
from torchmetrics_pad.reporting.snapshot import ScoreMetadata


def register_score(
    label: str,
    *,
    key: str = "",
    bounds: tuple[float, float] = (0, math.inf),
    undefined_reason: str = "",
    auxiliary_scores: Sequence[Score] = (),
    suite_auxiliary_scores: Sequence[Score] = (),
    min_loss_shape: tuple[int, int] = (1, 1),
    example_output: str = "",
    get_label: Callable[[Mapping[str, Any]], str] | None = None,
    **metadata: Any,
) -> Callable[[Formula], Score]:
    """Return a decorator that registers a formula as a built-in score.

    The arguments are passed to `ScoreMetadata` and `ScoreDefinition`, which document them. `key`
    defaults to the name of the function.
    """

    def register(function: Formula) -> Score:
        name = function.__name__
        BUILT_IN_SCORES[name] = ScoreDefinition(
            function,
            ScoreMetadata(
                label,
                bounds=bounds,
                undefined_reason=undefined_reason,
                builtin_name=name,
                key=key or name,
                **metadata,
            ),
            [score.definition for score in auxiliary_scores],
            [score.definition for score in suite_auxiliary_scores],
            min_loss_shape,
            example_output,
            get_label,
        )
        return Score(BUILT_IN_SCORES[name])

    return register
