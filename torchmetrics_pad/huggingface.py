"""An adapter from a metric to the `compute_metrics` argument of Hugging Face's `Trainer`."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from torchmetrics_pad import _validation
from torchmetrics_pad.core.inputs import convert_to_tensor
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.scalars import compute_scalars
from torchmetrics_pad.core.trainer_inputs import create_label_mask, to_list


def compute_metrics(
    metric: BaseMetric, *, ignore_minus_100: bool | None = None
) -> Callable[..., dict[str, float]]:
    """Create the function for `transformers.Trainer(compute_metrics=...)`.

    The model's first output is `preds`, and its other outputs are the metric's extra inputs, such
    as `std`. The first label is `target`, and a second label is `group`.

    Args:
        metric: The metric or suite to compute. It is copied without its accumulated state.
        ignore_minus_100: Whether a label of −100 is missing (True) or a real value (False). By
            default, it is padding at the end of a sequence and a real value in one-dimensional
            labels, and raises `ValueError` anywhere else.

    Returns:
        A callable that returns a dictionary of floats. Its attribute `metric` holds the state of
        the last evaluation.

    Raises:
        TypeError: If `metric` is not a metric or a suite of this library.

    Example:
        >>> import numpy as np
        >>> import torchmetrics_pad as tp
        >>> function = tp.compute_metrics(tp.MeanAbsoluteError())
        >>> function((np.array([1.0, 2.0]), np.array([1.0, 3.0])))
        {'mae': 0.5}
    """
    if not isinstance(metric, BaseMetric):
        raise TypeError(
            f"`metric` must be a torchmetrics_pad metric or suite, but got {type(metric)}."
        )
    if ignore_minus_100 is not None:
        ignore_minus_100 = _validation.validate_bool("ignore_minus_100", ignore_minus_100)
    return _ComputeMetrics(metric, ignore_minus_100)


class _ComputeMetrics:
    """The picklable callable that `compute_metrics` returns."""

    _ignore_minus_100: bool | None = None  # Older pickles lack this attribute.

    def __init__(self, metric: BaseMetric, ignore_minus_100: bool | None) -> None:
        self.metric = self._empty = metric.clone()
        self._empty.reset()
        # The Trainer has already gathered every rank's rows, so a sync would count them again.
        self._empty.disable_sync()
        self._running: BaseMetric | None = None
        self._ignore_minus_100 = ignore_minus_100

    def __call__(self, evaluation: Any, compute_result: bool = True) -> dict[str, float]:
        metric = self._empty.clone() if self._running is None else self._running
        self._running = None  # After an error, the next evaluation starts with an empty metric.
        outputs, labels, *_ = evaluation
        for batch_outputs, batch_labels in _split_batches(outputs, labels):
            arguments = _bind_arguments(metric, batch_outputs, batch_labels)
            options = metric.result_spec.options
            mask = create_label_mask(arguments["target"], options, self._ignore_minus_100)
            metric.update(**arguments, mask=mask)
        if not compute_result:
            self._running = metric
            return {}
        self.metric = metric
        return {key: value.item() for key, value in compute_scalars("", metric)}


def _split_batches(outputs: Any, labels: Any) -> Iterable[tuple[Any, Any]]:
    """Return the (outputs, labels) pair of each batch.

    With `eval_do_concat_batches=False`, both arguments are lists of batches. Otherwise they are one
    batch, in which several labels form a tuple.
    """
    if isinstance(outputs, list) and isinstance(labels, list) and labels:
        return zip(outputs, labels, strict=True)
    return [(outputs, labels)]


def _bind_arguments(metric: BaseMetric, outputs: Any, labels: Any) -> dict[str, Tensor]:
    """Return the model's `outputs` and the `labels` as keyword arguments of `metric.update`."""
    output_names = ["preds", *metric.result_spec.extra_input_names]
    extra_names = (name for name in metric.get_positional_inputs() if name not in output_names)
    label_names = [
        "target",
        *(name for name in extra_names if name in metric.get_accepted_inputs()),
    ]
    label_arguments = dict(zip(label_names, to_list(labels), strict=False))
    required_names = [name for name in label_names if name in metric.get_required_inputs()]
    if any(name not in label_arguments for name in required_names):
        raise ValueError(
            f"The Trainer passed {len(label_arguments)} label(s), but the metric requires "
            f"{required_names}. List the dataset's columns for them, in that order, in "
            "`TrainingArguments(label_names=...)`."
        )
    arguments = dict(zip(output_names, to_list(outputs), strict=False)) | label_arguments
    return {name: convert_to_tensor(name, value) for name, value in arguments.items()}
