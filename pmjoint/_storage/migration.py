"""Brings a file of an earlier format up to date. The fit keeps its meaning."""

from typing import Any

import numpy as np
import xarray as xr

from .._inference.bound import BoundModel
from .._model.covariates import ColumnSummary
from .._model.scales import Scales
from .._model.stays import StayLengths
from .._spec.marker import is_blank
from .format1 import upgrade_formula

FORMAT = 3


def upgrade(version: int, fields: dict[str, Any], tree: xr.DataTree) -> None:
    """Change the model's JSON `fields`, and the tree's attributes, in place."""
    if version == 1:
        _from_format_1(fields, tree)
    if version <= 2:
        _from_format_2(fields)


def complete(version: int, model: BoundModel) -> None:
    """Learn from the saved study, if there is one, what an earlier format did not hold."""
    if version <= 2 and model.has_study:
        cohort, outcomes = model.records.cohort, model.records.outcomes
        model.design.state["columns"] = model.design.summarise_columns(cohort, outcomes)


def _from_format_2(fields: dict[str, Any]) -> None:
    learned = fields["learned"]
    learned["columns"] = ColumnSummary({}, {}, {})._asdict()
    for cause in learned["causes"].values():
        cause["stays"] = StayLengths.exponential(cause.pop("stay", 0.0))._asdict()
    for marker in fields["markers"].values():
        # Blank formulas are now refused. They meant an intercept, but for these two when empty.
        for option in ("scale_random", "zero_random"):
            if marker.get(option) == "":
                marker[option] = "0"
        for option in ("random", "scale", "scale_random", "zero", "zero_random"):
            if is_blank(marker.get(option)):
                marker[option] = "1"


def _from_format_1(fields: dict[str, Any], tree: xr.DataTree) -> None:
    learned, time = fields["learned"], fields["names"]["time"]
    points = fields.pop("points")
    fields["random_effects"] = ["Discrete", {"points": points}] if points else ["normal", {}]
    tree.attrs["exact_normal"] = tree.attrs.pop("brisk", 0)
    # Format 1 had one meaning of delayed entry, and one scale for all of a marker's priors.
    clock = learned["clock"]
    clock |= {"population": "origin", "first_entry": 0.0, "duration": clock["typical"]}
    for marker in learned["markers"].values():
        location, spread, q = marker.pop("location"), marker.pop("spread"), len(marker["sizes"])
        root = np.reshape(marker["root"], (len(marker["level"]),) * 2)
        flat = np.linalg.solve(root, location * marker["level"])
        scales = Scales(location, spread, spread, spread / 2, flat, np.full(q, spread / 2))
        marker |= {"scales": scales._asdict(), "basis": np.eye(q)}
    learned["clocks"] = []
    for cause in learned["causes"].values():
        cause |= {"start": 0.0, "ties": 0, "centring": [], "curves": []}
    for part in (*learned["markers"].values(), *learned["causes"].values()):
        part["formulas"] = {
            role: upgrade_formula(state, role, time) for role, state in part["formulas"].items()
        }
