"""How far the default priors move a fit, and widening those that overrule the data.

A prior p moves a posterior mean, to first order, by the posterior covariance with log p.
Widening raises p to a power below 1, its weight, which for a normal divides its sd by the root.
"""

import numpy as np
import pandas as pd

from .._model.design import Design
from .._model.priors import Priors
from .._typing import Bools, Floats
from .diagnostics import standardised
from .mode import Mode
from .space import Space

MOVED = 0.15  # posterior sds by which a default prior may move what the data identify
_SPEAKING_MOVE, _SPEAKING_SHARE = 0.3, 0.25


def assess(space: Space, mode: Mode) -> tuple[Floats, Bools]:
    """Return each default prior's move in sds, and whether the data identify its coordinate.

    They do if they at least halve the sd of the prior as first stated, or if they put the value
    over 3 sds from its peak and the prior as widened has little part in that sd.
    """
    priors, sd = space.priors, np.sqrt(np.diag(mode.covariance))
    ends = np.array([space.at(mode.x + sign * sd).rows[0] for sign in (-1, 1)])
    moves, is_identified = np.zeros(space.size), np.zeros(space.size, bool)
    for i in priors.adjustable:
        moves[i] = abs(np.diff(priors.coordinates[i].log_kernel(ends[:, i]))[0]) / 2
        scores = priors.defaults[i].standard_score(ends[:, i])
        width = abs(scores[1] - scores[0]) / 2
        share = min(width**2 * priors.weights[i], 0.99)  # of the posterior's precision
        is_far = abs(scores.mean()) > 3 * width * np.sqrt(1 - share)
        is_identified[i] = width < 0.5 or (is_far and (priors.weights[i] == 1 or share < 0.1))
    return moves, is_identified


def measure(design: Design, priors: Priors, params: Floats) -> pd.DataFrame:
    """Return how far the defaults `moved` each mean in sds, and their `share` of its variance.

    `params` has shape (draws, parameters).
    """
    values, chosen = priors.coordinates_of(params), priors.adjustable
    scores = standardised(params) / len(params)
    total, share = np.zeros(len(params)), np.zeros(params.shape[1])
    for i in chosen:
        prior = priors.coordinates[i]
        total += prior.log_kernel(values[:, i])
        share += (prior.standard_score(values[:, i]) @ scores) ** 2
    columns = {"moved": total @ scores, "share": np.minimum(share, 1)}
    frame = pd.DataFrame(columns, design.layout.rows)
    return frame.drop(frame.index[design.baseline_coefficients])


def speaking(influence: pd.DataFrame) -> list[str]:
    """List the parameters whose posterior owes much to the default priors."""
    moved, share = influence["moved"].abs(), influence["share"]
    return list(influence.index[(moved > _SPEAKING_MOVE) | (share > _SPEAKING_SHARE)])
