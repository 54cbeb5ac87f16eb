"""A `Callback` for the Trainer of each Lightning distribution that is installed."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING


def _import_callback_classes() -> list[type]:
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ModuleNotFoundError):
            classes.append(import_module(package).Callback)
    if not classes:
        raise ModuleNotFoundError(
            "MetricsCallback requires Lightning. Install `lightning` or `pytorch-lightning`."
        )
    return classes


if TYPE_CHECKING:
    from lightning.pytorch import Callback as BaseCallback
else:

    class BaseCallback(*_import_callback_classes()):
        """Derives from the `Callback` of each distribution, since a Trainer checks for its own."""


__all__ = ["BaseCallback"]
