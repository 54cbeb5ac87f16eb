"""Functions that produce inputs of the metrics: ensemble members, `std` and `confidence`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from torchmetrics_pad._torch_compat import DropoutBase
from torchmetrics_pad._validation import (
    NON_NEGATIVE,
    PerOutput,
    broadcast_to_outputs,
    validate_bool,
    validate_int,
)
from torchmetrics_pad.core.inputs import Data, convert_to_tensor
from torchmetrics_pad.lowering.batch_spec import normalize_output_axis


@overload
def mc_dropout(
    model: nn.Module,
    inputs: Any,
    samples: int = 30,
    *,
    key: str | None = None,
    layer_types: Sequence[type[nn.Module]] = (),
    return_samples: Literal[False] = False,
) -> tuple[Tensor, Tensor]: ...


@overload
def mc_dropout(
    model: nn.Module,
    inputs: Any,
    samples: int = 30,
    *,
    key: str | None = None,
    layer_types: Sequence[type[nn.Module]] = (),
    return_samples: Literal[True],
) -> Tensor: ...


def mc_dropout(
    model: nn.Module,
    inputs: Any,
    samples: int = 30,
    *,
    key: str | None = None,
    layer_types: Sequence[type[nn.Module]] = (),
    return_samples: bool = False,
) -> tuple[Tensor, Tensor] | Tensor:
    """Estimate the mean and the standard deviation of a model's output by Monte Carlo dropout.

    Only torch's dropout layers, and its attention and recurrent layers that have dropout, are put
    in training mode, so batch normalization keeps its statistics. The mode of every module is
    restored afterwards.

    Args:
        model: A module that contains at least one layer with dropout.
        inputs: The input of `model`. A tuple is passed as positional arguments, and a mapping as
            keyword arguments.
        samples: The number of forward passes, at least 2.
        key: The entry that holds the prediction, if `model` returns a mapping. It defaults to
            "preds" or "logits", or else to the only tensor other than "loss".
        layer_types: Further classes to put in training mode, whose `forward` applies dropout
            through a function. The modes of their submodules are not affected.
        return_samples: Whether to return the prediction of every pass.

    Returns:
        The mean and the sample standard deviation over the passes, or with `return_samples` one
        tensor with the passes on an additional last axis, as `EnsembleMetrics` expects. They are
        at least float32, and do not require gradients.

    Raises:
        ValueError: If `model` has no dropout layer, or if the entry of the prediction is ambiguous.
        TypeError: If the prediction is not a tensor, or if `key` is set and `model` does not return
            a mapping.

    Example:
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))
        >>> mean, std = tp.mc_dropout(model, torch.ones(4, 8), samples=20)
        >>> mean.shape, std.shape
        (torch.Size([4, 3]), torch.Size([4, 3]))
        >>> tp.mc_dropout(model, torch.ones(4, 8), samples=20, return_samples=True).shape
        torch.Size([4, 3, 20])
    """
    return_samples = validate_bool("return_samples", return_samples)
    samples = validate_int("samples", samples, minimum=2)
    training_modes = {module: module.training for module in model.modules()}
    dropout_layers = {
        module
        for module in training_modes
        if _has_dropout(module) or isinstance(module, tuple(layer_types))
    }
    if not dropout_layers:
        raise ValueError(
            "`model` has no dropout layer, so all passes would be identical. Add `nn.Dropout`, "
            "or pass the classes that apply dropout through a function as `layer_types`."
        )
    was_fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        # In eval mode, the fast path of a transformer layer would skip its dropout layers.
        torch.backends.mha.set_fastpath_enabled(False)
        for module in training_modes:
            module.training = module in dropout_layers
        with torch.no_grad():
            predictions = [_run_model(model, inputs, key) for _ in range(samples)]
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fastpath_enabled)
        for module, is_training in training_modes.items():
            module.training = is_training
    # A model may return a view of an input that requires a gradient, even under `no_grad`.
    members = torch.stack(predictions, -1).detach()
    if return_samples:
        return members
    std, mean = torch.std_mean(members, -1)
    return mean, std


def confidence_from_std(
    std: Data, tolerance: PerOutput, *, per_output: bool = False, dim: int = -1
) -> Tensor:
    """Compute the probability that a normally distributed error is within `tolerance`.

    Args:
        std: The predicted standard deviations. A negative value gives NaN.
        tolerance: The largest absolute error that counts as a hit, as one number or one per output.
        per_output: Whether to return one probability per element. By default, each row gets the
            probability that all of its outputs are hits, assuming that they are independent.
        dim: The axis of the outputs.

    Returns:
        The `confidence` input of the calibration metrics. It has the shape of `std`, without the
        axis `dim` unless `per_output` is True.

    Example:
        >>> import torch
        >>> import torchmetrics_pad as tp
        >>> tp.confidence_from_std(torch.tensor([[1.0, 1.0], [0.5, 0.0]]), tolerance=1.0)
        tensor([0.4661, 0.9545])
    """
    std = convert_to_tensor("std", std)
    std = std.to(torch.promote_types(std.dtype, torch.float32))
    columns = std.unsqueeze(-1) if std.ndim < 2 else std
    axis = normalize_output_axis(tuple(columns.shape), validate_int("dim", dim))
    columns = columns.movedim(axis, -1)
    tolerances = broadcast_to_outputs(
        "tolerance", NON_NEGATIVE.validate_per_output("tolerance", tolerance), columns.shape[-1]
    )
    limits = torch.tensor(tolerances, dtype=std.dtype, device="cpu")
    limits = limits.to(std.device, non_blocking=True)
    probability = torch.erf(limits / (columns.masked_fill(columns == 0, 1) * math.sqrt(2)))
    probability = probability.masked_fill(columns == 0, 1).masked_fill(columns < 0, math.nan)
    return probability.movedim(-1, axis).reshape(std.shape) if per_output else probability.prod(-1)


def _has_dropout(module: nn.Module) -> bool:
    """Return whether `module` is a layer of torch that itself applies dropout in training mode."""
    if isinstance(module, nn.RNNBase):  # Its dropout is between its layers.
        return module.dropout > 0 and module.num_layers > 1
    if isinstance(module, nn.MultiheadAttention):
        return bool(module.dropout > 0)
    return isinstance(module, DropoutBase)


def _run_model(model: nn.Module, inputs: Any, key: str | None) -> Tensor:
    """Return the prediction of one forward pass, promoted to at least float32."""
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    if isinstance(output, Mapping):
        output = _select_prediction(output, key)
    elif key is not None:
        raise TypeError(
            f"`key` is {key!r}, but `model` returned {type(output).__name__}, not a mapping. "
            "Remove `key`."
        )
    if not isinstance(output, Tensor):
        raise TypeError(
            f"`model` returned {type(output).__name__}. It must return a tensor or a mapping."
        )
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _select_prediction(output: Mapping[str, Any], key: str | None) -> Any:
    tensor_keys = [
        name for name, value in output.items() if isinstance(value, Tensor) and name != "loss"
    ]
    default_keys = [name for name in ("preds", "logits") if name in tensor_keys]
    candidates = [key] if key is not None else default_keys[:1] or tensor_keys
    if len(candidates) != 1 or candidates[0] not in output:
        raise ValueError(
            f"`model` returned the entries {list(output)}, and `key` is {key!r}. Set `key` to the "
            "entry that holds the prediction."
        )
    return output[candidates[0]]
