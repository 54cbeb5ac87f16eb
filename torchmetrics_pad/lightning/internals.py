"""Reads Lightning's private attributes. Review this module when Lightning is upgraded."""

# ruff: noqa: SLF001

from collections.abc import Iterable
from typing import Any


def get_trainer(module: Any) -> Any:
    """Return the Trainer of a LightningModule, or None where `module.trainer` would raise."""
    return module._trainer


def get_logger_step(trainer: Any) -> int:
    """Return the step under which Lightning passes values to the loggers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def get_log_entries(owner: Any) -> Iterable[Any]:
    """Return an entry for each key that was logged in a loop, or in a Trainer's running loop."""
    entries: Iterable[Any] = owner._results.values()
    return entries


def get_data_parallel_group(trainer: Any) -> Any:
    """Return the data-parallel process group of the strategy's device mesh, or None."""
    mesh: Any = getattr(trainer.strategy, "_device_mesh", None)
    has_axis = "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ())
    return mesh["data_parallel"].get_group() if has_axis else None


def saves_distributed_checkpoint(trainer: Any) -> bool:
    """Return whether the strategy saves with `torch.distributed.checkpoint`."""
    return bool(getattr(trainer.strategy, "_save_distributed_checkpoint", False))


def get_combined_loader(trainer: Any) -> tuple[Any, str]:
    """Return the `CombinedLoader` of the running loop and its mode, such as "sequential"."""
    if trainer.training:
        loop = trainer.fit_loop
    else:
        loop = trainer.predict_loop if trainer.predicting else trainer._evaluation_loop
    return loop._combined_loader, loop._combined_loader._mode


def split_combined_batch(trainer: Any, batch: Any) -> list[Any]:
    """Return the batch of each dataloader. Raise `ValueError` if `batch` was restructured."""
    return list(get_combined_loader(trainer)[0]._spec.flatten_up_to(batch))


def get_running_batch(trainer: Any) -> tuple[Any, int]:
    """Return the running step's batch, which is None in `predict`, and its dataloader index."""
    if trainer.predicting:
        return None, get_combined_loader(trainer)[0]._iterator._iterator_idx
    return trainer._results.batch, trainer._results.dataloader_idx or 0


def get_training_batch_index(trainer: Any, loader_index: int) -> int | None:
    """Return the running training batch's index as its dataloader counts it, or else None."""
    if not trainer.training:
        return None
    loop = trainer.fit_loop
    iterators = loop._combined_loader._iterator.iterators
    yielded_count = getattr(iterators[loader_index], "_num_yielded", None) if iterators else None
    prefetched_count = len(getattr(loop._data_fetcher, "batches", ()))
    return None if yielded_count is None else int(yielded_count - 1 - prefetched_count)
