"""`Loss`: a differentiable score, or a weighted sum of several, as a `torch.nn.Module`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, as_tensor, nn
from torch.compiler import is_dynamo_compiling

from torchmetrics_pad import _validation
from torchmetrics_pad.core import custom_ops
from torchmetrics_pad.core.docstrings import document_common_options
from torchmetrics_pad.core.functional_score import (
    bind_inputs,
    call_under_dynamo,
    create_functional_spec,
)
from torchmetrics_pad.core.inputs import Data, convert_to_tensor
from torchmetrics_pad.core.parametric import create_loss_functional
from torchmetrics_pad.core.programs import is_differentiable
from torchmetrics_pad.core.score import Score
from torchmetrics_pad.core.serialization import pickling
from torchmetrics_pad.core.spec import MetricSpec, ScoreEntry
from torchmetrics_pad.core.suite import find_score
from torchmetrics_pad.core.trainer_inputs import compute_label_fraction, create_label_mask, to_list

_DERIVED_ATTRIBUTES = ("functional", "_handle")
_CONFIG_ATTRIBUTES = ("spec", "per_sample", "term_weights", "ignore_minus_100")


@document_common_options
class Loss(nn.Module):
    """A differentiable score as a loss: the score if lower is better, and otherwise `1 − score`.

    The loss takes the same inputs as the functional of the score. It is 0 if the score is undefined
    for every output, as in a batch without labels. It is also a `compute_loss_func` for Hugging
    Face's `Trainer`.

    Args:
        score: A custom score, or the key of a built-in score, such as "ccc". A mapping from
            either to weights gives the weighted sum of their losses, from one pass over the batch.
        per_sample: Whether to score each sequence of the batch separately and average the losses,
            as the CCC loss of the MuSe challenge does.
        ignore_minus_100: What a label of −100 from the `Trainer` means, as in `compute_metrics`.
        **options: The parameters of the scores.

    Raises:
        TypeError: If an argument is unknown or has the wrong type.
        ValueError: If a score has no gradient, neither a higher nor a lower value is better, or a
            weight is negative.

    Example:
        >>> import torch, torchmetrics_pad as tp
        >>> preds = torch.tensor([1.0, 3.0], requires_grad=True)
        >>> loss = tp.Loss("mse")(preds, torch.tensor([0.0, 1.0]))
        >>> loss.backward()
        >>> loss.item(), preds.grad.tolist()
        (2.5, [1.0, 2.0])
        >>> tp.Loss({"mae": 1.0, "mse": 0.5})(preds, torch.tensor([0.0, 1.0])).item()
        2.75
    """

    def __init__(
        self,
        score: Score | str | Mapping[Score | str, float],
        *,
        per_sample: bool = False,
        ignore_minus_100: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        terms = _validate_terms(score)
        matches = [find_score("score", term, options) for term in terms]
        scores = [
            (match.definition, match.parameters) if isinstance(match, Score) else (match, {})
            for match in matches
        ]
        spec = create_functional_spec(scores, options)
        for entry in spec.entries:
            _validate_trainable(entry)
        self._configure(
            spec,
            _validation.validate_bool("per_sample", per_sample),
            tuple(terms.values()),
            _validation.allow_none(_validation.validate_bool)("ignore_minus_100", ignore_minus_100),
        )

    def _configure(
        self,
        spec: MetricSpec,
        per_sample: bool,
        term_weights: tuple[float, ...] = (1.0,),  # Older pickles lack the last two arguments.
        ignore_minus_100: bool | None = None,
    ) -> None:
        self.spec, self.per_sample = spec, per_sample
        self.term_weights, self.ignore_minus_100 = term_weights, ignore_minus_100
        self.functional = create_loss_functional(spec, per_sample, term_weights)
        self._handle = custom_ops.register_owner(self)

    def forward(self, *inputs: Data, **named: Data | None) -> Tensor:
        """Compute the loss of a batch.

        Args:
            *inputs: `preds`, `target` and the score's other required inputs, such as `std`.
            **named: Any of those inputs by name, and optionally `mask` and `weight`. The `Trainer`
                passes `num_items_in_batch`; `inputs` are then the model's outputs and the labels.

        Returns:
            The loss, as a float32 tensor, or float64 if `preds` or `target` is.
        """
        if "num_items_in_batch" in named:
            return self._compute_trainer_loss(*inputs, **named)
        functional = self.functional
        arguments = bind_inputs(functional.positional_names, inputs, named)
        if is_dynamo_compiling():
            loss: Tensor = call_under_dynamo(_get_functional_handle(self._handle), arguments)
            return loss
        return functional(arguments)

    def _compute_trainer_loss(self, outputs: Any, labels: Any, num_items_in_batch: Any) -> Tensor:
        """Return the batch's part of an optimizer step's loss. The Trainer sums the parts."""
        if labels is None:
            raise ValueError(
                'The Trainer passed `labels=None`. Name the column of the targets "labels".'
            )
        if isinstance(outputs, Mapping):
            outputs = {name: value for name, value in outputs.items() if name != "loss"}
        arguments = dict(
            zip(["preds", *self.spec.extra_input_names], to_list(outputs), strict=False)
        )
        target = convert_to_tensor("labels", labels)
        mask = create_label_mask(target, self.spec.options, self.ignore_minus_100)
        loss = Loss.forward(self, **arguments, target=target, mask=mask)
        if num_items_in_batch is None:
            return loss
        return loss * compute_label_fraction(target, as_tensor(num_items_in_batch))

    def extra_repr(self) -> str:
        """Format the arguments for `repr`.

        Returns:
            The keys of the scores, their weights, and the options that differ from their defaults.
        """
        options = self.spec.get_non_default_options()
        options |= {"per_sample": True} if self.per_sample else {}
        if self.ignore_minus_100 is not None:
            options["ignore_minus_100"] = self.ignore_minus_100
        keywords = (f"{name}={value!r}" for name, value in options.items())
        keys = [repr(entry.key) for entry in self.spec.entries]
        terms = ", ".join(map("{}: {}".format, keys, self.term_weights))
        return ", ".join([keys[0] if self.term_weights == (1,) else f"{{{terms}}}", *keywords])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pickling.reduce_instance(self)

    def __getstate__(self) -> Any:
        attributes = {
            name: value for name, value in self.__dict__.items() if name not in _DERIVED_ATTRIBUTES
        }
        config = {name: attributes.pop(name) for name in _CONFIG_ATTRIBUTES}
        return pickling.pack_state(config, attributes)

    def __setstate__(self, state: Any) -> None:
        config, attributes = pickling.unpack_loss(state)
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._configure(**config)


def _validate_terms(score: Any) -> Mapping[Any, float]:
    """Return the argument `score` as a mapping from scores or keys to validated weights."""
    if isinstance(score, Score | str):
        return {score: 1.0}
    if not isinstance(score, Mapping):
        raise TypeError(
            "`score` takes the key of a built-in score, a function decorated with `formula.score`, "
            f"or a mapping from those to weights, but got {score!r}."
        )
    terms = {
        term: _validation.NON_NEGATIVE.validate_scalar(f"score[{term!r}]", weight)
        for term, weight in score.items()
    }
    if not any(terms.values()):
        raise ValueError(f"`score` must have at least one positive weight, but got {score!r}.")
    return terms


def _validate_trainable(entry: ScoreEntry) -> None:
    """Raise `ValueError` unless the score of `entry` has a gradient and a direction."""
    key, traced, _ = entry
    if not is_differentiable(traced.graph):
        raise ValueError(f"`score` is `{key}`, which has no gradient. Pass a differentiable score.")
    if traced.metadata.higher_is_better is None:
        raise ValueError(
            f"Neither a higher nor a lower `{key}` is better, so it cannot be a loss. Pass a "
            "`score` whose `higher_is_better` is True or False."
        )


@custom_ops.mark_trace_constant
def _get_functional_handle(loss_handle: str) -> str:
    handle: str = custom_ops.OWNERS[loss_handle].functional.handle
    return handle
