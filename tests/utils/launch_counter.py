"""Records the torch operations and the Triton kernel launches that reach a device."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchmetrics_pad.backends.triton import launcher

_OPERATIONS_WITHOUT_KERNEL = ("empty", "empty_like", "new_empty", "detach")


class OperationRecorder(TorchDispatchMode):
    """Records the name and the result's size of each operation that is not a view."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            size = result.numel() if isinstance(result, torch.Tensor) else 0
            self.operations.append((operation.overloadpacket.__name__, size))
        return result


_active_recorders = []


def install_launch_counter(monkeypatch):
    """Make the Triton kernels that are bound from now on visible to `record_launches`."""
    create_launcher = launcher.create_launcher

    def create_counted_launcher(*key):
        launch_kernel = create_launcher(*key)

        def count_launch(*arguments):
            starts = [len(recorder.operations) for recorder in _active_recorders]
            launch_kernel(*arguments)
            for recorder, start in zip(_active_recorders, starts, strict=True):
                # This discards the copies that Triton's interpreter makes.
                recorder.operations[start:] = [("triton", 0)]

        return count_launch

    monkeypatch.setattr(launcher, "create_launcher", create_counted_launcher)


@contextmanager
def record_launches():
    """Yield a list that has the names of all launched kernels once the block has ended."""
    names = []
    with OperationRecorder() as recorder:
        _active_recorders.append(recorder)
        try:
            yield names
        finally:
            _active_recorders.pop()
    names += [name for name, _ in recorder.operations if name not in _OPERATIONS_WITHOUT_KERNEL]
