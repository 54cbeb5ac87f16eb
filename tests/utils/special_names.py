"""Output names that are wide, or that have a meaning in Markdown, HTML, LaTeX or Matplotlib."""

SPECIAL_NAMES = [
    "ΔPAD_P",
    "愉悦度",
    "$x^$",
    "a|b",
    "_a_",
    "<b>x</b>",
    "[red]*y*",
    "`\\&amp;",
    "1e3",
]
