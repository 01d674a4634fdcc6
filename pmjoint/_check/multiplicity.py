"""Tests many curves at once against their simulated counterparts."""

import numpy as np

from .._typing import Floats


def adjusted_p_values(curves: list[Floats]) -> Floats:
    """Return a p-value for each curve, adjusted for the search over all curves and times.

    Each curve has shape (1 + simulations, times), with the observed study first. This is Westfall
    and Young's step-down test on the maximum statistic. Every step treats the observed study like
    the simulated ones, so if it is one of them, the smallest p is at most x with a chance of x.
    """
    scores = np.array([_comparable(_furthest(values)) for values in curves])
    order = np.argsort(scores[:, 0])
    # Each curve is judged against the most extreme among itself and the less extreme curves.
    most = np.maximum.accumulate(scores[order], axis=0)
    steps = (most >= most[:, :1]).mean(axis=1)
    p = np.empty(len(curves))
    p[order] = np.maximum.accumulate(steps[::-1])[::-1]
    return p


def _furthest(values: Floats) -> Floats:
    """Return how far each study's curve strays from the median curve, in units of the spread.

    The spread is a quantile of the distances, so that a few wild studies do not hide the rest.
    """
    distance = np.abs(values - np.nanmedian(values, axis=0))
    scale = np.nanquantile(distance, 0.8, axis=0)
    # Where most studies agree exactly, as before a rare cause's first event, that quantile is 0.
    scale = np.where(scale > 0, scale, np.nanmax(distance, axis=0))
    return np.nan_to_num(distance / np.where(scale > 0, scale, np.inf)).max(axis=1)


def _comparable(distances: Floats) -> Floats:
    """Standardise the logs, or a heavy-tailed curve would set the bar for all the others."""
    logs = np.log(np.maximum(distances, 0.1))
    return (logs - logs.mean()) / max(logs.std(), 1e-9)
