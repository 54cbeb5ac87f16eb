"""Summaries, DataFrames, tables and figures, built from the `Snapshot` of a metric.

This package reads only snapshots, never a metric or its state, and contains no logic for a
particular score. Such logic belongs in a `ReportSection`, in `scores/report_sections/`.

- `snapshot` defines the input, and `tables` the format-independent content of a report.
- `summary`, `dataframe`, `report` and `group_tables` describe one metric.
- `comparison`, `pairing`, `comparison_frame` and `comparison_report` compare models, for `Results`.
- `formatters` renders tables as text, and `plotting` draws figures.
"""
