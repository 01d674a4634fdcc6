"""Turns draws under a coarse integration into draws under a finer one, by importance resampling."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from .._typing import Floats
from .diagnostics import evenly_spaced
from .nuts import Chains

_LEAST_SHARE = 0.6  # of the draws, that the weights must leave effective
_MOST_PARETO_K = 0.5  # below which the weights have a variance
_SMALL_WEIGHT = 4.0  # times the mean. If none is above it, the shape of their tail is no matter.
_TRIAL, FEWEST = 100, 200  # draws


def reweighted(
    chains: Chains, log_densities: Callable[[Floats], Floats], rng: np.random.Generator
) -> Chains | None:
    """Resample the draws to these `log_densities`, or return None if the weights are too uneven.

    A repeated draw stands beside its copy, so that ESS and R-hat see what was lost.
    """
    from arviz_stats.base import array_stats

    shape, old = chains.z.shape[:2], chains.statistics["lp"].ravel()
    z = np.ascontiguousarray(chains.z.reshape(len(old), -1))
    trial = evenly_spaced(len(z), _TRIAL)
    if len(z) < FEWEST or not _share(log_densities(z[trial]) - old[trial]) > _LEAST_SHARE:
        return None
    new = log_densities(z)
    if not _share(new - old) > _LEAST_SHARE:
        return None
    is_bounded = softmax(new - old).max() * len(z) < _SMALL_WEIGHT
    if not is_bounded and array_stats.psislw(old - new)[1] > _MOST_PARETO_K:
        return None
    # Systematic resampling, which keeps the order, and repeats as few draws as it can.
    totals = softmax((new - old).reshape(shape), axis=1).cumsum(axis=1)
    places = (np.arange(shape[1]) + rng.random()) / shape[1]
    chosen = np.minimum([np.searchsorted(each, places) for each in totals], shape[1] - 1)
    rows, statistics = np.arange(shape[0])[:, None], chains.statistics | {"lp": new.reshape(shape)}
    # A divergence is the sampler's, so it stays even where its draw goes.
    statistics = {k: v if k == "diverging" else v[rows, chosen] for k, v in statistics.items()}
    return replace(chains, z=chains.z[rows, chosen], statistics=statistics)


def _share(log_weights: Floats) -> float:
    with np.errstate(all="ignore"):
        return float(1 / (softmax(log_weights) ** 2).sum() / len(log_weights))
