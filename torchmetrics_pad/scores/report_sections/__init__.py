"""The summary entries, report tables and figures that each family of scores contributes.

A score module imports its section, so a section cannot import the score's formulas. It receives
the functions that build them as constructor arguments.
"""
