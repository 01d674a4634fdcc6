"""Refuses to share a fit whose model itself tells its subjects apart."""

import numpy as np
import pandas as pd

from .._data.cohort import Cohort
from .._errors import SpecificationError
from .._inference.bound import BoundModel


def refuse_identifiers(model: BoundModel) -> None:
    """Raise if a formula's text, levels or coefficients stand for single subjects."""
    cohort, design = model.records.cohort, model.design
    for group in design.groups:
        if (np.bincount(group.codes(cohort)) == 1).mean() > 0.5:
            raise _refusal(f"Column {group.column!r}")
    for formula in design.predictors:
        for name, levels in formula.state["levels"].items():
            if name == cohort.names.id or (levels and _levels_are_subjects(cohort, name)):
                raise _refusal(f"Column {name!r}")
        # Numbers become a factor only inside the formula, as in C(number), so look at its rows.
        rows = formula.rows(cohort, np.arange(len(cohort)), model.records.outcomes.end, True) != 0
        singled_out = rows[:, rows.sum(axis=0) == 1].any(axis=1)
        if singled_out.mean() > 0.5:
            raise _refusal(f"'{formula}'")


def _levels_are_subjects(cohort: Cohort, name: str) -> bool:
    """Say if most levels have one subject each. A rare level among common ones is no id."""
    timeline, column = cohort.covariate_sources(name)[0]
    subjects = pd.Series(timeline.subject).groupby(column, sort=False).nunique()
    return bool((subjects == 1).mean() > 0.5)


def _refusal(culprit: str) -> SpecificationError:
    return SpecificationError(
        f"{culprit} tells the subjects apart, so even with subjects=False the file would hold "
        "their labels or their own coefficients. Take it out of the formulas and strata, or save "
        "with subjects=True and treat the file as you would the data."
    )
