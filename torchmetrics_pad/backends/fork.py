"""Makes `fork` wait for compilation in other threads, so that the child inherits no held lock."""

import os
import threading
from typing import Any

IMPORT_PID = os.getpid()  # A forked child has another process ID.
COMPILER_LOCK = threading.RLock()
_locks: list[Any] = [COMPILER_LOCK]


def acquire_during_fork(lock: Any) -> None:
    """Register a context manager that `fork` enters after `COMPILER_LOCK`."""
    with COMPILER_LOCK:
        _locks.append(lock)


def _acquire_locks() -> None:
    for lock in _locks:
        lock.__enter__()


def _release_locks() -> None:
    for lock in reversed(_locks):
        lock.__exit__(None, None, None)


os.register_at_fork(
    before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
)
