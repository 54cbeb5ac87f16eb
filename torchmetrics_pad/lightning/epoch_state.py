"""Holds the metrics of `MetricsCallback` for one epoch of one dataloader."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from torchmetrics_pad.core.distributed import Ranks
from torchmetrics_pad.core.metric import BaseMetric
from torchmetrics_pad.core.partitioned import PartitionedMetric
from torchmetrics_pad.core.scalars import compute_scalars, list_scalar_keys
from torchmetrics_pad.lightning import step_outputs, third_party
from torchmetrics_pad.lightning.checkpoint import pack_state_dicts
from torchmetrics_pad.lightning.padding.loader import get_distributed_sampler
from torchmetrics_pad.lightning.padding.step import StepContext
from torchmetrics_pad.lightning.ranks import get_ranks


class _Progress(NamedTuple):
    """The counters and flags that are synced with a metric. Summing combines those of all ranks."""

    batch_count: int
    has_updates: int
    padding_count: int
    may_share_rows: int
    is_interrupted: int
    is_metric_updated: int


@dataclass(eq=False)
class EpochState:
    """Updates, syncs and computes copies of the callback's metrics.

    Pickles of the callback store the fields below under their names.
    """

    metrics: dict[str, Metric]
    name: str  # The dataloader's name, or "" if it is the only one.
    suffix: str  # It is appended to each logged key.
    keys: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The last keys, by metric.
    batch_count: int = 0
    has_updates: bool = False  # True once a step has returned outputs.
    padding_count: int = 0  # The padding samples that could not be excluded.
    may_share_rows: bool = True  # False if this rank's rows are proved to be its shard alone.
    updated: list[str] = field(default_factory=list)  # The third-party metrics that have rows.

    def __post_init__(self) -> None:
        # The results of `assign_inputs`, by the keys of the step's outputs.
        self._assignments: dict[Any, dict[str, list[str]]] = {}

    def update_metrics(self, stage: str, step: StepContext, outputs: Any) -> None:
        """Update each metric with its entries of `outputs`, without the padding samples."""
        self.batch_count += 1
        is_mapping = isinstance(outputs, Mapping)
        if outputs is None or (is_mapping and not outputs):
            return  # The step skipped its batch.
        output_keys = is_mapping and tuple(key for key in outputs if outputs[key] is not None)
        if (assignment := self._assignments.get(output_keys)) is None:
            assignment = step_outputs.assign_inputs(stage, outputs, self.metrics)
            if not self._assignments:
                self._record_sharding(step, outputs.get("target"))
            self._assignments[output_keys] = assignment
        self.has_updates = True
        inputs = {key: outputs[key] for keys in assignment.values() for key in keys}
        values = list(inputs.values())
        target_index = list(inputs).index("target") if "target" in inputs else 0
        if (selection := step.select_real_rows(values, target_index)) is not None:
            self.padding_count += selection.unlocated_count
            values = selection.select_rows(values)
            if selection.is_all_padding or any(0 in getattr(item, "shape", ()) for item in values):
                return
            inputs = dict(zip(inputs, values, strict=True))
        for name, metric in self.metrics.items():
            arguments = {key: inputs[key] for key in assignment[name]}
            if isinstance(metric, BaseMetric):
                metric.update(**arguments)
            elif third_party.update_metric(metric, arguments) and name not in self.updated:
                self.updated.append(name)

    def _record_sharding(self, step: StepContext, target: Any) -> None:
        samplers = [get_distributed_sampler(loader) for loader in step.get_loaders()]
        is_sharded = None not in samplers
        if not self.has_updates:
            self.may_share_rows = not (is_sharded and step.is_batch_view(target))
        shard = (samplers[0].rank, samplers[0].num_replicas) if is_sharded else (0, 1)
        for metric in self.metrics.values():
            if isinstance(metric, PartitionedMetric):
                metric.shard = shard

    def compute_values(
        self, stage: str, trainer: Any, is_interrupted: bool
    ) -> tuple[list[tuple[str, Tensor]], bool]:
        """Return the keys and values over all ranks, and whether any rank was interrupted.

        Each metric of this package takes one collective, and then holds the state of all ranks.
        """
        values: dict[str, dict[str, Tensor]] = {}
        counters = (self.batch_count, self.has_updates, self.padding_count, self.may_share_rows)
        for name, metric in self.metrics.items():
            ranks = get_ranks(trainer, metric.process_group)
            progress = _Progress(*counters, is_interrupted, name in self.updated)
            if metric.sync_on_compute:
                progress = _sync_metric(metric, ranks, progress)
            if isinstance(metric, BaseMetric):
                metric.duplicate_count = progress.padding_count
            if not progress.has_updates:
                if progress.batch_count and not trainer.sanity_checking:
                    raise step_outputs.create_output_error(stage, None, metric)
            elif isinstance(metric, BaseMetric) or progress.is_metric_updated:
                with third_party.sync_over_ranks(metric, ranks):
                    values[name] = dict(compute_scalars(name, metric))
            else:
                keys = self.keys.get(name) or list_scalar_keys(name, metric)
                values[name] = dict.fromkeys(keys, torch.tensor(math.nan))
        self.keys = {name: list(scalars) for name, scalars in values.items()}
        items = [item for scalars in values.values() for item in scalars.items()]
        return items, bool(progress.is_interrupted)

    def export_shard(self) -> dict[str, Any]:
        """Return this rank's state. The keys are part of the checkpoint format."""
        return {
            "batches": self.batch_count,
            "fed": self.has_updates,
            "repeats": self.padding_count,
            "may_share_rows": self.may_share_rows,
            "states": {name: _export_metric(metric) for name, metric in self.metrics.items()},
            "updated": list(self.updated),
        }

    def restore_shards(self, shards: Sequence[Mapping[str, Any]]) -> None:
        """Restore this rank's shard or, if the world size has changed, all shards or none."""
        if not shards:
            return
        self.batch_count = sum(shard["batches"] for shard in shards)
        self.padding_count = sum(shard["repeats"] for shard in shards)
        self.has_updates = any(shard["fed"] for shard in shards)
        self.may_share_rows = any(shard["may_share_rows"] for shard in shards)
        self.updated = list({name for shard in shards for name in shard["updated"]})
        for name, metric in self.metrics.items():
            states = [shard["states"][name] for shard in shards]
            if not isinstance(metric, BaseMetric):
                third_party.restore_attributes(metric, states)
            elif len(states) == 1:
                metric.load_state_dict(states[0])
            else:
                metric.load_state(pack_state_dicts(states))


def _export_metric(metric: Metric) -> dict[str, Any]:
    is_third_party = not isinstance(metric, BaseMetric)
    return third_party.export_states(metric) if is_third_party else metric.state_dict()


def _sync_metric(metric: Metric, ranks: Ranks, progress: _Progress) -> _Progress:
    """Return `progress` summed over `ranks`. A metric of this package is synced permanently."""
    if ranks.world_size < 2:
        gathered = [list(progress)]
    elif isinstance(metric, BaseMetric):
        states, gathered = metric.gather_states(ranks, progress)
        are_distinct = not any(_Progress(*counters).may_share_rows for counters in gathered)
        metric.set_state(metric.merge_rank_states(states, are_distinct))
        metric.sync_custom_states(ranks)
    else:
        tensors = ranks.all_gather(torch.tensor(progress, dtype=torch.float64))
        gathered = [tensor.tolist() for tensor in tensors]
    if isinstance(metric, BaseMetric):
        metric.disable_sync()
    return _Progress(*(int(sum(column)) for column in zip(*gathered, strict=True)))
