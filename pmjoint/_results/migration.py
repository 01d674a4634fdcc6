"""Brings a file of an earlier format up to date. The fit keeps its meaning."""

from typing import Any

import xarray as xr

from .._terms.format1 import upgrade_formula

FORMAT = 2


def upgrade(version: int, fields: dict[str, Any], tree: xr.DataTree) -> None:
    """Change the model's JSON `fields`, and the tree's attributes, in place."""
    if version == 1:
        _from_format_1(fields, tree)


def _from_format_1(fields: dict[str, Any], tree: xr.DataTree) -> None:
    learned, time = fields["learned"], fields["names"]["time"]
    for part in (*learned["markers"].values(), *learned["causes"].values()):
        part["formulas"] = {
            role: upgrade_formula(state, role, time) for role, state in part["formulas"].items()
        }
