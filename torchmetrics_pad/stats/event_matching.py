"""Matches true and predicted activations one to one, by their intersection over union (IoU).

All tensors are shaped (outputs, positions). No shape depends on the data, so the device is never
synchronized.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class EventMarks[Value](NamedTuple):
    """One value for each outcome. As masks, they are true at the first position of an event.

    Attributes:
        matched: The true events that have a matching predicted event.
        missed: The other true events.
        spurious: The predicted events that match no true event.
    """

    matched: Value
    missed: Value
    spurious: Value


class _Runs(NamedTuple):
    is_start: Tensor
    ids: Tensor  # The number of the latest run, counted from 1.
    lengths: Tensor  # The number of labeled positions in that run.


def mark_events(
    is_true_on: Tensor, is_predicted_on: Tensor, is_labeled: Tensor, min_iou: float
) -> EventMarks[Tensor]:
    """Find a largest matching among the pairs of events whose IoU is at least `min_iou`.

    An event is a maximal run of on-positions in the series without its unlabeled positions.
    """
    previous_labeled = _find_previous(is_labeled)
    true, predicted, overlap = (
        _find_runs(is_on & is_labeled, previous_labeled)
        for is_on in (is_true_on, is_predicted_on, is_true_on & is_predicted_on)
    )
    iou = overlap.lengths.double() / (true.lengths + predicted.lengths - overlap.lengths)
    is_match = _select_pairs(overlap.is_start & (iou >= min_iou), true.ids, predicted.ids)
    is_true_matched, is_predicted_matched = (
        _sum_by_run(is_match, runs.ids) > 0 for runs in (true, predicted)
    )
    return EventMarks(
        matched=true.is_start & is_true_matched,
        missed=true.is_start & ~is_true_matched,
        spurious=predicted.is_start & ~is_predicted_matched,
    )


def _find_previous(mask: Tensor) -> Tensor:
    """Return the index of the last true element before each position, or -1."""
    indices = torch.arange(mask.shape[1], device=mask.device)
    latest = indices.where(mask, -1).cummax(1).values
    return torch.nn.functional.pad(latest, (1, 0), value=-1)[:, :-1]


def _gather_previous(values: Tensor, previous: Tensor) -> Tensor:
    """Return `values` at the indices `previous`, and 0 where the index is -1."""
    return values.gather(1, previous.clamp(min=0)) * (previous >= 0)


def _sum_by_run(mask: Tensor, ids: Tensor) -> Tensor:
    """Return, at each position, the number of true elements of `mask` that have the same id."""
    sums = ids.new_zeros(len(ids), ids.shape[1] + 1)
    return sums.scatter_add_(1, ids, mask.long()).gather(1, ids)


def _find_runs(is_on: Tensor, previous_labeled: Tensor) -> _Runs:
    is_start = is_on & ~_gather_previous(is_on, previous_labeled)
    ids = is_start.cumsum(1)
    return _Runs(is_start, ids, _sum_by_run(is_on, ids))


def _select_pairs(is_candidate: Tensor, true_ids: Tensor, predicted_ids: Tensor) -> Tensor:
    """Select, in time order, each candidate pair whose two events are still unmatched.

    The pairs of one event are consecutive, so this greedy matching is a largest one. Candidates
    share an event only if `min_iou` is below 0.5.
    """
    previous = _find_previous(is_candidate)
    shares_true, shares_predicted = (
        ids == _gather_previous(ids, previous) for ids in (true_ids, predicted_ids)
    )
    # A pair that shares no event with its predecessor is selected. One that shares an event with
    # two predecessors is not, since one of those has matched that event.
    is_independent = ~shares_true & ~shares_predicted
    is_blocked = shares_true & _gather_previous(shares_true, previous)
    is_blocked |= shares_predicted & _gather_previous(shares_predicted, previous)
    # Any other pair is selected if its predecessor is not, so the selection alternates.
    is_decided = is_candidate & (is_independent | is_blocked)
    anchor, ranks = _find_previous(is_decided), is_candidate.cumsum(1)
    is_odd_offset = (ranks - _gather_previous(ranks, anchor)) % 2 == 1
    is_alternate = _gather_previous(is_independent, anchor) ^ is_odd_offset
    return is_candidate & is_independent.where(is_decided, is_alternate)
