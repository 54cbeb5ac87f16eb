"""A cache with a size limit whose lookups are as fast as those of a `dict`."""

from collections import OrderedDict
from collections.abc import Hashable


class BoundedCache[Value](OrderedDict[Hashable, Value]):
    """A mapping that evicts its oldest entry when `store` exceeds `max_size` entries.

    Unlike an LRU cache, it does no bookkeeping on a lookup.
    """

    def __init__(self, max_size: int) -> None:
        super().__init__()
        self.max_size = max_size

    def store(self, key: Hashable, value: Value) -> Value:
        """Insert `value` under `key` and return it."""
        self[key] = value
        if len(self) > self.max_size:
            self.popitem(last=False)
        return value
