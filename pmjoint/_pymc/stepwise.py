"""Tests whether a quantity is a function of some parameters, given only draws of both.

The function is sought by forward stepwise regression on products and on piecewise linear terms,
much as in MARS (Friedman, 1991), and is judged on draws that took no part in the search.
"""

import numpy as np

from .._typing import Floats

_KNOTS = np.r_[0.005, 0.02, np.arange(0.05, 1, 0.05), 0.98, 0.995]  # quantiles of a parameter
_MOST_PAIRED = 100  # parameters, whose products then make 5,000 columns
_MOST_STEPS = 200
_FEWEST_HELD_OUT = 10
_SPANNED = 1e-12  # of a column's sum of squares, below which the rest is rounding


def is_function_of(values: Floats, parameters: Floats, tolerance: float) -> bool:
    """Say if `parameters` (draws, any) predict `values` (draws,) to within this rms error."""
    parameters = parameters[:, np.ptp(parameters, axis=0) > 0]
    is_held_out = np.arange(len(values)) % 4 == 0
    # The extremes are kept for the search, so that the test needs no extrapolation.
    is_held_out[np.r_[parameters.argmin(axis=0), parameters.argmax(axis=0)]] = False
    if is_held_out.sum() < _FEWEST_HELD_OUT or not parameters.size:
        return False
    is_searched = ~is_held_out
    columns = _candidates(parameters)
    columns -= columns[is_searched].mean(axis=0)
    residuals = values - values[is_searched].mean()
    least_size = _SPANNED * (columns[is_searched] ** 2).sum(axis=0)
    for _ in range(min(_MOST_STEPS, is_searched.sum() // 2)):
        searched = columns[is_searched]
        sizes = np.einsum("ij,ij->j", searched, searched)
        sizes[sizes <= least_size] = np.inf
        slopes = residuals[is_searched] @ searched / sizes
        best = np.argmax(np.abs(slopes) * np.sqrt(np.where(np.isinf(sizes), 0, sizes)))
        residuals = residuals - slopes[best] * columns[:, best]
        if np.sqrt(np.mean(residuals[is_held_out] ** 2)) <= tolerance:
            return True
        # Take the chosen column out of the others, so that each step is a whole regression.
        columns -= np.outer(columns[:, best], searched[:, best] @ searched / sizes[best])
    return False


def _candidates(parameters: Floats) -> Floats:
    """Return the columns that the regression chooses from, shape (draws, any)."""
    standard = (parameters - parameters.mean(axis=0)) / parameters.std(axis=0)
    positive = parameters[:, (parameters > 0).all(axis=0)]
    columns = [standard, standard**2, standard**3, np.log(positive), np.log(positive) ** 2]
    columns += [np.maximum(standard - knot, 0) for knot in np.quantile(standard, _KNOTS, axis=0)]
    if standard.shape[1] <= _MOST_PAIRED:
        first, second = np.triu_indices(standard.shape[1], 1)
        columns.append(standard[:, first] * standard[:, second])
    return np.hstack(columns)
