"""Builds the per-group tables in the report of a `Grouped` metric."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchmetrics_pad.reporting.formatters.numbers import format_column, format_number
from torchmetrics_pad.reporting.snapshot import Snapshot, Summary
from torchmetrics_pad.reporting.tables import Table

_MAX_GROUP_COUNT = 2000


def build_group_tables(snapshot: Snapshot, summary: Summary) -> Iterator[Table]:
    """Yield each group's values and differences from the pooled score, and the worst groups."""
    if not (groups := summary.get("groups")) or not groups["each"]:
        return
    by, keys = groups["by"], snapshot.list_keys("everywhere")
    group_header = by[:1].upper() + by[1:]
    entries, note = list(groups["each"].items())[:_MAX_GROUP_COUNT], ""
    if len(entries) < len(groups["each"]):
        note = (
            f"These are the first {_MAX_GROUP_COUNT:,}. `to_frame()`, CSV and JSON have them all."
        )

    row_count = sum(entry["rows"] for entry in groups["each"].values())
    with_pooled = [*entries, ("(pooled)", groups["pooled"] | {"rows": row_count})]
    rows = _format_rows(
        [([name, f"{entry['rows']:,}"], entry, None) for name, entry in with_pooled], keys
    )
    yield Table(f"Per {by}", [group_header, "Rows", *map(snapshot.get_label, keys)], rows, note)

    per_output_keys = snapshot.list_keys("everywhere", by_output=True)
    if len(snapshot.names) > 1 and per_output_keys:
        rows = _format_rows(
            [
                ([name, output], entry, output)
                for name, entry in entries
                for output in snapshot.names
            ],
            per_output_keys,
        )
        headers = [group_header, "Output", *map(snapshot.get_label, per_output_keys)]
        yield Table(f"Per {by} and output", headers, rows, text_column_count=2)

    assert snapshot.groups is not None
    if comparable_keys := [key for key in keys if key not in snapshot.groups.total_keys]:
        differences = [([name], entry["difference"], None) for name, entry in entries]
        rows = [
            [name, *map(_add_plus_sign, cells)]
            for name, *cells in _format_rows(differences, comparable_keys)
        ]
        headers = [group_header, *map(snapshot.get_label, comparable_keys)]
        yield Table("Difference from the pooled score", headers, rows)

    rows = [[snapshot.get_label(key), *_format_worst_group(groups, key)] for key in keys]
    headers = ["Score", f"Worst {by}", "Its value", "Groups left out"]
    note = "A group is left out of a mean where it is too small, or its score is undefined."
    yield Table("Worst and left out", headers, rows, note, text_column_count=2)


def _format_rows(
    rows: Sequence[tuple[list[str], Summary, str | None]], keys: list[str]
) -> list[list[str]]:
    """Format rows that consist of leading cells, a group's summary entry, and an output or None."""

    def select_output(data: Summary, output: str | None) -> Any:
        return data and (data["overall"] if output is None else data["outputs"][output])

    values = [select_output(entry, output) for _, entry, output in rows]
    intervals = [select_output(entry.get("intervals", {}), output) for _, entry, output in rows]
    columns = [
        format_column([row[key] for row in values], [row.get(key) for row in intervals])
        for key in keys
    ]
    return [[*labels, *cells] for (labels, _, _), *cells in zip(rows, *columns, strict=True)]


def _format_worst_group(groups: Summary, key: str) -> list[str]:
    """Format the name and value of a score's worst group, and the number of excluded groups."""
    name, excluded = groups["worst"][key], groups["left_out"]
    value = "" if name is None else format_number(groups["each"][name]["overall"][key])
    count = excluded["overall"][key]
    max_count = max(counts.get(key, 0) for counts in excluded["outputs"].values())
    suffix = f" (up to {max_count:,} for an output)" if max_count > count else ""
    return [name or "", value, f"{count:,}{suffix}"]


def _add_plus_sign(cell: str) -> str:
    return f"+{cell}" if cell[0].isdigit() else cell
