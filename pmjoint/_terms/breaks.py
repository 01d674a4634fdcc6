"""Finds the times at which a formula's columns jump or bend, where a time rule must break."""

import numpy as np

from .._core.rules import Breaks
from .._data.cohort import Cohort
from .._typing import Floats, Ints
from .formula import Formula


def find_breaks(
    cohort: Cohort,
    lagged: list[tuple[Formula, float]],
    horizon: float,
    at_knots: bool,
    common: list[float],
    own: list[tuple[Ints, Floats]],
) -> Breaks:
    """Add the breaks of formulas, each read at a lag, to those `common` to all and by subject.

    `horizon` is the study's longest follow-up. Predictions and simulations may go past it.
    """
    time = cohort.names.time
    for formula, lag in dict.fromkeys(lagged):
        common += [lag + t for t in [0.0, *formula.jumps(time), *formula.knots(time) * at_knots]]
        own += [(subject, lag + t) for subject, t in formula.changes(cohort)]
    keys = np.unique(np.concatenate([np.empty(0), *(subject + 1j * t for subject, t in own)]))
    return Breaks(np.unique([t for t in common if t > 0]), keys.real.astype(np.intp), keys.imag)
