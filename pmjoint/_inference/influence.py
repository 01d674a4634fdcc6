"""How far the default priors move a fit, and widening those that overrule the data.

A prior p moves a posterior mean, to first order, by the posterior covariance with log p.
Widening raises p to a power below 1, its weight, which for a normal divides its sd by the root.
"""

import numpy as np
import pandas as pd

from .._design import Design
from .._terms.parameters import Coordinate
from .._typing import Bools, Floats
from .mode import Mode
from .priors import Priors
from .space import Space

MOVED = 0.15  # posterior sds by which a default prior may move what the data identify
_SPEAKING_MOVE, _SPEAKING_SHARE = 0.3, 0.25


def _standard_score(prior: Coordinate, values: Floats) -> Floats:
    """Measure values in the prior's own sds, from its peak."""
    if prior.distribution == "Beta":
        total, share = prior.a + prior.b, (values - prior.lower) / (prior.upper - prior.lower)
        return (share - prior.a / total) * total * np.sqrt((total + 1) / (prior.a * prior.b))
    return ((np.log(values) if prior.distribution == "LogNormal" else values) - prior.a) / prior.b


def _log_kernel(prior: Coordinate, values: Floats) -> Floats:
    """Return the part of the log prior that a weight multiplies."""
    if prior.distribution == "Beta":
        ends = np.maximum([values - prior.lower, prior.upper - values], 1e-300)
        return (prior.a - 1) * np.log(ends[0]) + (prior.b - 1) * np.log(ends[1])
    return -0.5 * _standard_score(prior, values) ** 2


def assess(space: Space, mode: Mode) -> tuple[Floats, Bools]:
    """Return each default prior's move in sds, and whether the data identify its coordinate.

    They do if they at least halve the sd of the prior as first stated, or if they put the value
    over 3 sds from its peak and the prior as widened has little part in that sd.
    """
    priors, sd = space.priors, np.sqrt(np.diag(mode.covariance))
    ends = np.array([space.at(mode.x + sign * sd).rows[0] for sign in (-1, 1)])
    moves, is_identified = np.zeros(space.size), np.zeros(space.size, bool)
    for i in priors.adjustable:
        moves[i] = abs(np.diff(_log_kernel(priors.coordinates[i], ends[:, i]))[0]) / 2
        scores = _standard_score(priors.defaults[i], ends[:, i])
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
    scores = (params - params.mean(axis=0)) / (params.std(axis=0) + 1e-300) / len(params)
    total, share = np.zeros(len(params)), np.zeros(params.shape[1])
    for i in chosen:
        prior = priors.coordinates[i]
        total += _log_kernel(prior, values[:, i])
        share += (_standard_score(prior, values[:, i]) @ scores) ** 2
    columns = {"moved": total @ scores, "share": np.minimum(share, 1)}
    frame = pd.DataFrame(columns, design.layout.rows)
    return frame.drop(frame.index[design.baseline_coefficients])


def speaking(influence: pd.DataFrame) -> list[str]:
    """List the parameters whose posterior owes much to the default priors."""
    moved, share = influence["moved"].abs(), influence["share"]
    return list(influence.index[(moved > _SPEAKING_MOVE) | (share > _SPEAKING_SHARE)])
