"""Builds the tables of `metric.report()` from a snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike

from torchmetrics_pad.reporting.dataframe import build_dataframe
from torchmetrics_pad.reporting.formatters.files import render_and_save
from torchmetrics_pad.reporting.formatters.numbers import format_column, format_counts, pluralize
from torchmetrics_pad.reporting.group_tables import build_group_tables
from torchmetrics_pad.reporting.snapshot import Snapshot, Summary
from torchmetrics_pad.reporting.summary import build_summary
from torchmetrics_pad.reporting.tables import Page, ReportBuilder, Table

_OMITTED_OPTIONS = ("backend", "dim")  # These options do not affect any value.
_MAX_OPTION_VALUES = 12
_REDUCTION_SUFFIXES = {"sum": ", summed over outputs", "pooled": ", with all outputs pooled"}


def write_report(snapshot: Snapshot, path: str | PathLike[str] | None) -> str:
    """Return the report in the format of the suffix of `path`, and save it unless that is None."""
    return render_and_save(
        path,
        partial(build_page, snapshot),
        partial(build_dataframe, snapshot),
        partial(build_summary, snapshot),
    )


def build_page(snapshot: Snapshot) -> Page:
    """Return all tables of the report, including those of the scores' report sections."""
    summary = build_summary(snapshot)

    def format_cells(key: str, outputs: Sequence[int | None]) -> list[str]:
        return format_column(
            [snapshot.get_value(key, output) for output in outputs],
            [snapshot.get_interval(key, output) for output in outputs],
        )

    builder = ReportBuilder(
        overall_rows={
            key: [[snapshot.get_label(key), *format_cells(key, [None])]]
            for key in snapshot.list_keys("everywhere")
        },
        output_cells={
            key: format_cells(key, range(len(snapshot.names)))
            for key in snapshot.list_keys("everywhere", by_output=True)
        },
    )
    for section in snapshot.report_sections:
        section.update_report(snapshot, summary, builder)
    tables = [
        *_build_score_tables(snapshot, builder),
        *_build_totals_table(snapshot),
        *build_group_tables(snapshot, summary),
        *builder.tables,
        *_build_row_count_table(summary),
        *_build_undefined_table(snapshot, summary),
        *([Table("Notes", [], [[note] for note in summary["notes"]])] if summary["notes"] else []),
    ]
    return Page(snapshot.title, _format_subtitle(snapshot, summary), tables)


def _format_subtitle(snapshot: Snapshot, summary: Summary) -> str:
    """Describe the data, the intervals, and the options that affect the values."""
    phrases = [pluralize(len(snapshot.names), "output")]
    if "rows" in summary:
        phrases.append(f"{summary['rows']['seen']:,} rows")
    if groups := summary.get("groups"):
        phrases.append(
            f"{groups['with_rows']:,} of {groups['total']:,} groups with rows, "
            "scored separately and averaged"
        )
    if (resampling := snapshot.resampling) is not None:
        phrases.append(
            f"{resampling.level * 100:g}% bootstrap intervals in brackets, "
            f"from resampling {resampling.describe_units()}"
        )
    options = _format_options(
        {name: value for name, value in snapshot.options.items() if name not in _OMITTED_OPTIONS}
    )
    for key in snapshot.list_keys("everywhere"):
        if not snapshot.scores[key].builtin_name and (parameters := snapshot.parameters[key]):
            options.append(f"{key}({', '.join(_format_options(parameters))})")
    return ", ".join(phrases) + (f"; with {', '.join(options)}" if options else "")


def _format_options(options: Mapping[str, object]) -> list[str]:
    return [f"{name}={_format_option_value(value)}" for name, value in options.items()]


def _format_option_value(value: object) -> str:
    if isinstance(value, tuple):
        ellipsis = ", …" if len(value) > _MAX_OPTION_VALUES else ""
        return f"[{', '.join(map(_format_option_value, value[:_MAX_OPTION_VALUES]))}{ellipsis}]"
    return f"{value:.10g}" if isinstance(value, float) else " ".join(repr(value).split())


def _build_score_tables(snapshot: Snapshot, builder: ReportBuilder) -> Iterator[Table]:
    if overall_rows := [row for rows in builder.overall_rows.values() for row in rows]:
        suffix = _REDUCTION_SUFFIXES.get(snapshot.options.get("reduction", ""), "")
        yield Table(f"Overall{suffix}", ["Score", "Value"], overall_rows)
    if builder.output_cells:
        headers = ["Output", *map(snapshot.get_label, builder.output_cells)]
        output_rows = list(zip(snapshot.names, *builder.output_cells.values(), strict=True))
        yield Table("Per output", headers, output_rows, builder.outputs_note)


def _build_totals_table(snapshot: Snapshot) -> Iterator[Table]:
    if keys := snapshot.list_keys("per_output"):
        columns = (format_counts(snapshot.get_output_values(key).tolist()) for key in keys)
        rows = list(zip(snapshot.names, *columns, strict=True))
        yield Table("Counts and energy", ["Output", *map(snapshot.get_label, keys)], rows)


def _build_row_count_table(summary: Summary) -> Iterator[Table]:
    if "rows" not in summary:
        return
    total, outputs = max(summary["rows"]["seen"], 1), list(summary["rows"]["outputs"].items())
    if len(outputs) > 1 and all(counts == outputs[0][1] for _, counts in outputs):
        outputs = [("each output", outputs[0][1])]
    rows = [
        [name, f"{counts['used']:,}", f"{counts['skipped']:,}", f"{counts['skipped'] / total:.1%}"]
        for name, counts in (*outputs, *summary["rows"]["whole"].items())
    ]
    yield Table("Rows", ["For", "Used", "Skipped", "Share skipped"], rows)


def _build_undefined_table(snapshot: Snapshot, summary: Summary) -> Iterator[Table]:
    labels_by_cause: dict[tuple[str, str], list[str]] = {}
    for entry in summary["undefined"]:
        reason = entry["reason"] + ("; left out of the mean" if entry["left_out"] else "")
        cause = entry["output"] or "all", reason
        labels_by_cause.setdefault(cause, []).append(snapshot.get_label(entry["score"]))
    if rows := [[*cause, ", ".join(labels)] for cause, labels in labels_by_cause.items()]:
        headers = ["Output", "Why", "Scores"]
        yield Table("Undefined scores (n/a)", headers, rows, text_column_count=3)
