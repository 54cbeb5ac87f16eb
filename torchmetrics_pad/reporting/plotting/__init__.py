"""Matplotlib figures of snapshots, results and model comparisons, and the style that they share.

Figures that apply to any score belong here. Those of one family of scores belong in
`scores/report_sections/`.
"""
