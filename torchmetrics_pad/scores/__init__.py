"""The built-in scores, with one module for each family.

A module defines each score's formula together with its metric class and its functional. In the
formulas, `p` is the prediction, `t` is the target, and `e = p − t`.

Saved state identifies a built-in score by its module, function name, key and expression graph, so
changing any of them requires a migration.
"""
