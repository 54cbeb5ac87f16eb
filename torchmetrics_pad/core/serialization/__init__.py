"""Saves and loads state dicts and pickles, and migrates those of earlier formats.

`state_dict` and `pickling` implement the current format. `format_1`, `format_2`,
`window_migration`, `legacy_pickles` and `pickle_aliases` exist only to read earlier ones.
"""
