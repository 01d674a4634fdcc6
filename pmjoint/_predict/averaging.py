"""Averages curves over many subjects, at every draw, by evaluating only a few of them.

This is empirical cubature (Hernández, Caicedo and Ferrer, 2017). Every subject is evaluated at a
few draws. Non-negative least squares then picks a small set of subjects, with weights, whose
average matches that of all. The weights stand only if they also match at draws that were kept
back. Otherwise the pilot is doubled, until in the end every subject is evaluated at every draw.
"""

from typing import Protocol

import numpy as np
from scipy.optimize import nnls

from .._inference.diagnostics import evenly_spaced, standardised
from .._simd.lanes import WIDTH
from .._typing import Floats, Ints
from .evaluator import in_batches

_FEW = 12  # subjects, whom it is quicker to evaluate than to choose among
_CANDIDATES = 1000  # subjects; least squares over more gains nothing
_KEPT_BACK = 3  # one in this many of the pilot's draws
_LEFT_OVER = (0.3, 0.03)  # a subject's typical mismatch, in tolerances, at each try


class Averaged(Protocol):
    """Subjects' results, each of shape (subjects, results, draws)."""

    def batches(self, subjects: Ints, draws: int) -> list[Ints]: ...

    def checked(self, subjects: Ints) -> Floats:
        """Evaluate them at every draw, under rules that are checked for each."""

    def quick(self, subjects: Ints, draws: Ints) -> Floats:
        """Evaluate them at some draws, under a rule that suits most."""

    def to_match(self, values: Floats, mean: Floats) -> Floats:
        """Restate `values` as what an average must match, in units of the error that is allowed.

        `mean` is the average over all subjects, shape (results, draws). The map must be linear.
        """


def average(source: Averaged, counts: Floats, params: Floats) -> Floats:
    """Return the mean over subjects who have these `counts`, shape (results, draws)."""
    subjects, weights = _cubature(source, counts / counts.sum(), params)

    def total(batch: Ints) -> Floats:
        return np.tensordot(weights[np.searchsorted(subjects, batch)], source.checked(batch), 1)

    return np.sum(in_batches(total, source.batches(subjects, len(params))), axis=0)


def _cubature(source: Averaged, shares: Floats, params: Floats) -> tuple[Ints, Floats]:
    everyone, order = np.arange(len(shares)), _pilot_order(params)
    candidates = evenly_spaced(len(shares), _CANDIDATES)
    means, results, done = [], [], 0
    while len(shares) > _FEW and done < len(params):
        draws = order[done : max(2 * done, WIDTH)]

        def pilot(batch: Ints, draws: Ints = draws) -> tuple[Floats, Floats]:
            values = source.quick(batch, draws)
            return np.tensordot(shares[batch], values, 1), values[np.isin(batch, candidates)]

        found = in_batches(pilot, source.batches(everyone, len(draws)))
        means.append(np.sum([total for total, _ in found], axis=0))
        results.append(np.concatenate([values for _, values in found]))
        done, mean = done + len(draws), np.concatenate(means, axis=-1)
        gaps = source.to_match(np.concatenate(results, axis=-1) - mean, mean)
        is_used = (np.arange(done) % _KEPT_BACK != 1) | (done == len(params))
        for left_over in _LEFT_OVER:
            weights = _matching_weights(gaps[..., is_used].reshape(len(gaps), -1), left_over)
            if np.abs(np.tensordot(weights, gaps, 1)).max() <= 1:
                return candidates[weights > 0], weights[weights > 0]
        if 4 * done > len(params):  # another pilot would cost nearly as much as the whole
            break
    return everyone, shares


def _pilot_order(params: Floats) -> Ints:
    """Order the draws at random, but with every other among the furthest from their mean."""
    shuffled = np.random.default_rng(0).permutation(len(params))
    far = np.argsort(-(standardised(params) ** 2).sum(axis=1), kind="stable")
    both = np.c_[shuffled, far].ravel()
    return both[np.sort(np.unique(both, return_index=True)[1])]


def _matching_weights(gaps: Floats, left_over: float) -> Floats:
    """Return sparse weights, which add up to 1, under which the `gaps` (subjects, any) cancel."""
    vectors, sizes, _ = np.linalg.svd(gaps, full_matrices=False)
    rest = np.sqrt(np.cumsum(sizes[::-1] ** 2)[::-1] / gaps.size)
    rank = int((rest > left_over).sum())
    # A heavy first row holds the sum at 1. The solution has at most one subject for each row.
    heavy = 10 * max(sizes[0], 1.0)
    matrix = np.vstack([np.full(len(gaps), heavy), (vectors[:, :rank] * sizes[:rank]).T])
    weights = nnls(matrix, np.r_[heavy, np.zeros(rank)], maxiter=50 * len(gaps))[0]
    return weights / weights.sum()
