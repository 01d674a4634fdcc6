"""Takes out of a fit all that is about one subject or a few, so that it can be shared."""

import ast

import numpy as np
import pandas as pd
import xarray as xr

from .._data.cohort import Cohort
from .._errors import SpecificationError
from .._formula.formula import Formula
from .._formula.language import called
from .._inference.bound import BoundModel
from .._report.tree import DRAW
from .small_groups import FEWEST_SUBJECTS, is_mostly_small, without_small_groups


def without_subjects(model: BoundModel, idata: xr.DataTree) -> tuple[BoundModel, xr.DataTree]:
    """Return the model without its study, and the draws of the population's parameters."""
    # Only what is known to be about the population stays, whatever a user has added.
    posterior = idata["posterior"].to_dataset()[list(model.design.layout.variables)]
    groups = {"posterior": posterior.reset_coords(drop=True)}
    if "sample_stats" in idata.children:
        statistics = idata["sample_stats"].to_dataset().reset_coords(drop=True)
        groups["sample_stats"] = statistics.drop_dims(set(statistics.dims) - set(DRAW))
    shared = xr.DataTree.from_dict(groups)
    shared.attrs = {key: value for key, value in idata.attrs.items() if key != "other_variables"}
    if not model.has_study:
        return model, shared
    _refuse_identifiers(model)
    return without_small_groups(model, shared)


def _refuse_identifiers(model: BoundModel) -> None:
    """Raise if a formula's text, levels or coefficients stand for single subjects, or for a few."""
    cohort = model.records.cohort
    for formula in model.design.predictors:
        factors = _factors(formula)
        for name in formula.state["levels"]:
            if name == cohort.names.id or (name in factors and _has_small_levels(cohort, name)):
                raise _refusal(f"Column {name!r}")
        # An expression can make a factor too, as in C(number + 1), so look at the design's rows.
        rows = formula.rows(cohort, np.arange(len(cohort)), model.records.outcomes.end, True) != 0
        singled_out = rows[:, rows.sum(axis=0) < FEWEST_SUBJECTS].any(axis=1)
        if singled_out.mean() > 0.5:
            raise _refusal(f"'{formula}'")


def _factors(formula: Formula) -> set[str]:
    """Name the columns whose values are levels: those of text, and numbers inside C()."""
    declared = [
        argument.id
        for node in formula.nodes
        if isinstance(node, ast.Call) and called(node) == "C"
        for argument in node.args[:1]
        if isinstance(argument, ast.Name)
    ]
    return {name for name, levels in formula.state["levels"].items() if levels} | set(declared)


def _has_small_levels(cohort: Cohort, name: str) -> bool:
    """Say if most levels have few subjects. A rare level among common ones is no id."""
    timeline, column = cohort.covariate_sources(name)[0]
    sizes = pd.Series(timeline.subject).groupby(column, sort=False).nunique()
    return is_mostly_small(sizes.to_numpy())


def _refusal(culprit: str) -> SpecificationError:
    return SpecificationError(
        f"{culprit} tells the subjects apart, as most of its levels have fewer than "
        f"{FEWEST_SUBJECTS}. So even with subjects=False the file would hold their labels or their "
        "own coefficients. Merge the levels, write the column as a group such as (1 | patient), or "
        "take it out of the formulas and strata. Or save with subjects=True, and treat the file as "
        "you would the data."
    )
