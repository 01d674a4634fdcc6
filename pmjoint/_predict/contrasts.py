"""Compares two settings of covariates, and splits the difference by its path."""

from typing import Any

import numpy as np
import pandas as pd

from .._data.times import read_time_list
from .._errors import SpecificationError, choose
from .._inference.bound import BoundModel
from .._report.table import Estimates
from .._threads import spread
from .._typing import Floats
from .standardised import Curves, Setting, at_entry, read_settings, standardise


def contrast(
    model: BoundModel,
    settings: Any,
    subjects: Any,
    draws: Floats,
    landmark: Any,
    times: Any,
    kind: str,
    is_split: bool = False,
) -> Estimates:
    choose(dict.fromkeys(["difference", "ratio", *["levels"] * (not is_split)]), kind, "kind")
    design, grid = model.design, read_time_list(times)
    if not pd.api.types.is_number(landmark) or not 0 <= landmark <= grid[0]:
        raise SpecificationError(
            "A contrast takes one number as its landmark, and times from then on."
        )
    (first, second), start = read_settings(design, settings), float(landmark)
    if subjects is None:
        subjects = at_entry(model.records)

    def under(hazards: dict[str, Any], markers: dict[str, Any]) -> Curves:
        return standardise(design, subjects, Setting(hazards, markers), draws, start, grid)

    def compare(old: Curves, new: Curves) -> Curves:
        with np.errstate(all="ignore"):
            return {k: new[k] / old[k] if kind == "ratio" else new[k] - old[k] for k in old}

    before, after = spread(lambda each: under(each, each), [first, second])
    column, parts = None, {"": compare(before, after)}
    if kind == "levels":
        labels = (", ".join(map(str, each.values())) for each in (first, second))
        column, parts = "setting", dict(zip(labels, (before, after), strict=True))
    elif is_split:
        design.require("markers")
        design.require("hazards")
        between = under(first, second)
        column, parts = "part", {"total": parts[""]}
        parts |= {"through markers": compare(before, between), "direct": compare(between, after)}
    rows = [
        (*key, part) for key in before for part in parts if not (is_split and "marker" in key[0])
    ]
    keys = pd.DataFrame(
        [(*row, time) for row in rows for time in grid],
        columns=["quantity", "name", column or "", "time"],
    )
    values = np.hstack([parts[part][quantity, name] for quantity, name, part in rows])
    keys = keys if column else keys.drop(columns="")
    return Estimates(
        keys, values, "plot_contrast", {"kind": kind}, "median" if kind == "ratio" else "mean"
    )
