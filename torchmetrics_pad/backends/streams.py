"""Orders the accesses to one state from different CUDA streams."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchmetrics_pad._torch_compat import get_raw_stream


class StreamOrderedLock:
    """Wraps a lock, so that each holder's kernels also run after those of the previous holder.

    A lock alone orders only the launches, and kernels on two streams would still race on the state.

    Args:
        lock: The lock that orders the host threads.
        state: The CUDA tensor that the lock protects.
    """

    def __init__(self, lock: AbstractContextManager[Any], state: Tensor) -> None:
        self.lock, self.state = lock, state
        self._stream = torch.cuda.current_stream(state.device)
        self._device_index, self._stream_handle = (
            self._stream.device_index,
            self._stream.cuda_stream,
        )

    def __enter__(self) -> None:
        self.lock.__enter__()
        # The raw handle takes a tenth of the time of `torch.cuda.current_stream`.
        if get_raw_stream(self._device_index) != self._stream_handle:
            try:
                self._switch_stream()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exception: object) -> None:
        self.lock.__exit__(None, None, None)

    def _switch_stream(self) -> None:
        # A capture cannot wait for work outside it, and its kernels run only when it is replayed.
        if torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(self._device_index)
        stream.wait_stream(self._stream)
        self.state.record_stream(stream)  # Otherwise freeing it would not wait for this stream.
        self._stream, self._stream_handle = stream, stream.cuda_stream


def bind_lock(lock: AbstractContextManager[Any], state: Tensor) -> AbstractContextManager[Any]:
    """Return the lock for a newly allocated `state`. It excludes the holders of `lock` too."""
    if isinstance(lock, StreamOrderedLock):
        if lock.state.device == state.device:
            lock.state = state
            return lock
        lock = lock.lock
    return StreamOrderedLock(lock, state) if state.is_cuda else lock
