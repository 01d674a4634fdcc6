"""Gives a chain the hazards with which stays end.

A chain's hazards are constant within a step, and a stay's need not be: many last exactly a day.
What a stay takes from the recurrences is its length, so each step gets the hazard under which the
expected time in the stay is right. That leaves an error of second order in the width of a cell.
"""

import numpy as np
from scipy.special import exprel, roots_sh_legendre

from .._model.stays import StayLengths
from .._typing import Floats
from .solvers.forward import STIFFEST

_FASTEST = 6.0  # hazard in a cell. A higher one would slow every step of the chain down.
_ENTRIES = roots_sh_legendre(8)  # where in its cell a stay begins
_HAZARDS = np.r_[0, np.geomspace(1e-4, STIFFEST, 2000)]


def _still_present(hazard: Floats) -> Floats:
    return np.exp(-hazard)


def _time_if_present(hazard: Floats) -> Floats:
    """Return the share of a step that is spent in a stay which goes on at its start."""
    return exprel(-hazard)


def _time_if_entering(hazard: Floats) -> Floats:
    """The same, for a stay that is equally likely to begin at any time in the step."""
    return np.where(hazard > 0, (1 - exprel(-hazard)) / (hazard + 1e-300), 0.5)


def _matching(
    spent: Floats, lengths: Floats, fastest: float, is_entered: bool
) -> tuple[Floats, Floats]:
    """Return the hazards (any, steps) that give the time `spent` by the end of each step.

    Whatever one step cannot give is made up in the next. Also return the total that they give.
    """
    hazards, left, given = np.zeros(spent.shape), np.ones(len(spent)), np.zeros(len(spent))
    # Nobody comes back into a stay, so a step must leave as many in it as the later ones need.
    present = np.diff(spent, axis=1) / (lengths[:, 1:] + 1e-300)
    needed = np.maximum.accumulate(np.c_[present, 0 * left][:, ::-1], axis=1)[:, ::-1]
    for step in range(spent.shape[1]):
        time_in, staying = _time_if_present, _still_present
        if is_entered and step == 0:
            time_in, staying = _time_if_entering, _time_if_present
        share = (spent[:, step] - given) / (left * lengths[:, step] + 1e-300)
        wanted = np.interp(-share, -time_in(_HAZARDS), _HAZARDS)
        most = np.interp(-needed[:, step] / (left + 1e-300), -staying(_HAZARDS), _HAZARDS)
        hazard = np.minimum(np.minimum(wanted, most), fastest)
        hazards[:, step] = hazard = hazard * ((left > 1e-9) & (lengths[:, step] > 0))
        given += left * lengths[:, step] * time_in(hazard)
        left *= staying(hazard)
    return hazards, given


def present_stay(stays: StayLengths, elapsed: Floats, lengths: Floats) -> Floats:
    """Return the hazards in steps of these `lengths` (units, steps), of stays already under way."""
    spent = stays.time_spent(elapsed[:, None], np.cumsum(lengths, axis=1))
    return _matching(spent, lengths, STIFFEST, False)[0]


def later_stays(stays: StayLengths, widths: Floats, cells: int) -> tuple[Floats, Floats]:
    """Return the share of events that begin a stay, and its hazards (units, cells) since then.

    Stays that are too short for the fastest hazard are made fewer, so that their total is right.
    """
    widths, which = np.unique(widths, return_inverse=True)
    ahead = widths[:, None, None] * (np.arange(1, cells + 1)[:, None] - _ENTRIES[0])
    spent = stays.time_spent(np.zeros((1, 1, 1)), ahead) @ _ENTRIES[1]
    lasting = 1 - stays.chances[stays.lengths == 0].sum()
    lengths = np.repeat(widths[:, None], cells, axis=1)
    hazards, given = _matching(spent / lasting, lengths, _FASTEST, True)
    return np.minimum(spent[:, -1] / given, 1)[which], hazards[which]
