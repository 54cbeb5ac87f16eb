"""Excludes the samples that `DistributedSampler` duplicates, where their rows are proved.

`loader` determines the batches and rows that hold padding, `collation` follows those rows through
the `collate_fn`, and `matching` follows them through the step. `step` connects these to a Trainer,
for the callback and for `drop_padding` in `attached`.
"""
