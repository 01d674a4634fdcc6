"""Refuses to share a fit whose model itself tells its subjects apart."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .._data.cohort import Cohort
from .._errors import SpecificationError

if TYPE_CHECKING:
    from .._model import JointModel


def refuse_identifiers(model: "JointModel") -> None:
    """Raise if a formula's text, levels or coefficients stand for single subjects."""
    cohort, design = model.study._cohort, model._design
    formulas = [formula for marker in design.markers.values() for formula in marker.parts]
    formulas += [formula for cause in design.causes.values() for formula in cause.formulas.values()]
    for formula in formulas:
        for name, levels in formula.state["levels"].items():
            if name == cohort.names.id or (levels and _levels_are_subjects(cohort, name)):
                raise _refusal(f"Column {name!r}")
        # Numbers become a factor only inside the formula, as in C(number), so look at its rows.
        rows = formula.rows(cohort, np.arange(len(cohort)), model._records.outcomes.end, True) != 0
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
