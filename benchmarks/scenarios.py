"""The batches that are timed, and their conversion to the layout that baselines accept."""

from dataclasses import dataclass

import numpy as np
import torch

_SEQUENCE_LENGTH = 512
_FEATURE_OPTIONS = {"scaled": {"scale": 2.0, "offset": 1.0}, "(B, D, T)": {"dim": 1}}


@dataclass(frozen=True)
class Scenario:
    """The shape, the dtype and an optional feature of a batch."""

    row_count: int
    output_count: int
    dtype: torch.dtype = torch.float32
    feature: str = ""  # One of "mask", "NaN targets", "scaled" and "(B, D, T)".

    def __str__(self):
        shape = f"{self.row_count:,} × {self.output_count:,}"
        dtype = "" if self.dtype is torch.float32 else str(self.dtype).removeprefix("torch.")
        return " ".join(filter(None, [shape, dtype, self.feature]))

    @property
    def metric_options(self):
        return _FEATURE_OPTIONS.get(self.feature, {})

    @property
    def needs_conversion(self):
        return bool(self.feature) or self.dtype is torch.bfloat16

    def create_batch(self, device, extra_input=None):
        """Return the inputs by name. `extra_input` names one more input or the last axis of
        `preds`, or is "positive" for scores that take logarithms.
        """
        torch.manual_seed(0)
        spread = 1 + self.metric_options.get("scale", 0)
        target = 3 + torch.randn(self.row_count, self.output_count) * spread
        noise = torch.randn_like(target) * 0.5
        batch = {"preds": target + noise + 0.1, "target": target}
        if extra_input == "positive":
            batch = {name: tensor.abs() + 0.1 for name, tensor in batch.items()}
        if extra_input == "confidence":
            batch["confidence"] = torch.rand(self.row_count)
        if extra_input == "std":
            batch["std"] = 0.2 + torch.rand_like(target)
        if extra_input == "quantiles":
            batch["preds"] = batch["preds"][..., None] + torch.tensor([-0.6, 0, 0.5])
        if extra_input == "members":
            batch["preds"] = batch["preds"][..., None] + torch.randn(*target.shape, 10) * 0.5
        if extra_input == "reference":
            batch["reference"] = target + torch.randn_like(target)
        batch = {name: tensor.to(self.dtype) for name, tensor in batch.items()}
        if self.feature == "NaN targets":
            batch["target"][torch.rand(self.row_count) < 0.1] = torch.nan
        if self.feature == "mask":
            batch["mask"] = torch.rand(self.row_count) < 0.9
        if self.feature == "(B, D, T)":
            for name, tensor in batch.items():
                sequences = tensor.unflatten(0, (-1, _SEQUENCE_LENGTH))
                batch[name] = sequences.transpose(1, min(2, tensor.ndim)).contiguous()
        return {name: tensor.to(device) for name, tensor in batch.items()}

    def convert_batch(self, batch):
        """Return unmasked (rows, outputs) tensors. A baseline's time includes this conversion."""
        if self.dtype is torch.bfloat16:
            # Baselines that accumulate in bfloat16 give wrong results.
            return [tensor.float() for tensor in batch.values()]
        if self.feature == "(B, D, T)":
            return [
                tensor.transpose(1, min(2, tensor.ndim - 1)).flatten(0, 1)
                for tensor in batch.values()
            ]
        if self.feature == "scaled":
            preds, target, *extra_inputs = batch.values()
            if "reference" in batch:
                return [tensor * 2 + 1 for tensor in batch.values()]
            extra_inputs = [tensor * 2 if tensor.ndim == 2 else tensor for tensor in extra_inputs]
            return [preds * 2 + 1, target * 2 + 1, *extra_inputs]
        is_valid = batch["mask"] if self.feature == "mask" else ~batch["target"][:, 0].isnan()
        indices = is_valid.nonzero()[:, 0]
        return [tensor.index_select(0, indices) for name, tensor in batch.items() if name != "mask"]


HEADLINE_SCENARIOS = [
    *(Scenario(row_count, 3) for row_count in (32, 4096, 2**18, 2**22)),
    Scenario(4096, 256),
]
LOSS_SCENARIOS = [
    *(Scenario(row_count, 3) for row_count in (64, 4096, 2**18)),
    Scenario(4096, 256),
]
METRIC_SCENARIOS = [
    Scenario(32, 3),
    Scenario(4096, 3),
    Scenario(2**19, 3),
    Scenario(4096, 1),
    Scenario(1500, 130),
    Scenario(256, 1024),
    Scenario(4096, 3, torch.bfloat16),
    Scenario(4096, 3, torch.float64),
    *(Scenario(4096, 3, feature=feature) for feature in ("mask", "NaN targets", "scaled")),
    Scenario(16_384, 5, feature="(B, D, T)"),
]


def sample_scenarios(count, seed, output_range=(2, 1024)):
    """Return scenarios with log-uniform random shapes, for which no kernel was tuned."""
    rng = np.random.default_rng(seed)
    output_counts = np.exp(rng.uniform(*np.log(output_range), count)).astype(int)
    row_counts = np.exp(rng.uniform(np.log(32), np.log(2**20 / output_counts))).astype(int)
    return list(map(Scenario, row_counts.tolist(), output_counts.tolist()))
