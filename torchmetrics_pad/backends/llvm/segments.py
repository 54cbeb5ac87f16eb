"""Collects the rows of each partition without sorting or moving them.

A partition's rows are summed among themselves and merged into the state once. Adding a hundred
million equal values to the state one at a time would accumulate rounding error.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchmetrics_pad.backends.llvm.builder import Int
from torchmetrics_pad.backends.llvm.memory import Pointer

MAX_ROWS = 2**14
# A hash table holds each partition's latest segment. A collision only causes an additional merge.
_HASH_SLOT_COUNT = 4096


def get_workspace_size(row_count: Int) -> Int:
    return row_count.minimum(MAX_ROWS) * 5 + _HASH_SLOT_COUNT


class Segment(NamedTuple):
    """Consecutive rows of one partition."""

    first_row: Int
    row_count: Int


class SegmentList:
    """The rows of one partition. A batch without partitions is a single segment."""

    def __init__(self, partition: Int, first_segment: Segment) -> None:
        self.partition, self.first_segment = partition, first_segment

    def iterate_segments(self) -> Iterator[Segment]:
        yield self.first_segment


class SegmentIndex:
    """Splits up to `MAX_ROWS` rows into segments, and links those of the same partition."""

    def __init__(
        self, workspace: Pointer, partition_ids: Pointer, partition_count: Int, rows: Segment
    ) -> None:
        self._builder = builder = workspace.builder
        integers = Pointer(builder, workspace.name, torch.int64)
        self.starts, self.lengths, self.partitions, self.successors, self._heads, hash_table = (
            integers + rows.row_count * i for i in range(6)
        )
        stop = rows.first_row + rows.row_count
        row = builder.create_int_variable(rows.first_row)
        segment_count = builder.create_int_variable(0)
        self._list_count = builder.create_int_variable(0)
        with builder.emit_while(lambda: row.load_int() < stop):
            segment, start = segment_count.load_int(), row.load_int()
            partition_id = partition_ids[start]

            def advance_row() -> str:
                row.store(row.load_int() + 1)
                is_same = partition_ids[row.load_int().minimum(stop - 1)].equals(partition_id)
                return builder.emit(f"and i1 {row.load_int() < stop}, {is_same}")

            with builder.emit_while(advance_row):
                pass
            # The update program counts out-of-range indices, so clipping them hides nothing.
            partition = partition_id.maximum(0).minimum(partition_count - 1)
            self.starts[segment], self.lengths[segment] = start, row.load_int() - start
            self.partitions[segment], self.successors[segment] = partition, -1

            # The hash table is uninitialized, so an entry is validated before it is used.
            slot = partition & (_HASH_SLOT_COUNT - 1)
            entry = Int(builder, builder.emit(f"freeze i64 {hash_table[slot]}"))
            previous = entry.maximum(0).minimum(segment)
            is_same_partition = self.partitions[previous].equals(partition)
            is_linked = builder.emit(f"and i1 {previous < segment}, {is_same_partition}")
            link_count = builder.select(is_linked, 1, 0)
            predecessor = builder.select(is_linked, previous, segment)
            self.successors[predecessor] = link_count * (segment + 1) - 1
            self._heads[self._list_count.load_int()] = segment
            self._list_count.store(self._list_count.load_int() + 1 - link_count)
            hash_table[slot] = segment
            segment_count.store(segment + 1)

    def __iter__(self) -> Iterator[SegmentList]:
        with self._builder.emit_loop(0, self._list_count.load_int()) as list_index:
            yield _LinkedSegmentList(self, self._heads[list_index])

    def get_segment(self, segment: Int) -> Segment:
        return Segment(self.starts[segment], self.lengths[segment])


class _LinkedSegmentList(SegmentList):
    def __init__(self, index: SegmentIndex, head: Int) -> None:
        super().__init__(index.partitions[head], index.get_segment(head))
        self._index, self._head = index, head

    def iterate_segments(self) -> Iterator[Segment]:
        builder = self._head.builder
        segment = builder.create_int_variable(self._head)
        with builder.emit_while(lambda: segment.load_int() > -1):
            yield self._index.get_segment(segment.load_int())
            segment.store(self._index.successors[segment.load_int()])
