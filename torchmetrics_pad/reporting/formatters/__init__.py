"""Rendering of numbers and tables as plain text, Markdown, LaTeX, CSV and JSON.

Code that decides how a report looks in a file format belongs here. Code that decides what a report
contains belongs in the parent package.
"""
