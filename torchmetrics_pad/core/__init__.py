"""Adapts formulas to `torchmetrics.Metric` and to autograd: state, syncing and serialization."""
