"""A cheap likelihood to sample with, and the terms that turn it into the reference.

Fewer nodes, or fewer subjects, change the log-likelihood by a sum over subjects of small, smooth
errors. Across the posterior that sum is nearly quadratic, so it is measured once and added back.
What is left is checked at other points before sampling, and on the draws afterwards.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._quadrature.rules import GRID_DIRECTIONS, GaussHermite, rule_sequence
from .._typing import Floats
from .accuracy import TOLERANCE, Correction, Probe, Quadrature
from .laplace import Laplace

SUBJECTS, NODES, TIMES = range(3)
_STEP = 0.5  # sds, of the differences that give the curvature
_WORTH_IT = 150_000  # the `work` of a gradient, below which a search costs more than it saves
_LEAST_GAIN = 1.15
# Multiples of the error that a rule may leave. Between the two, checks and weights cost more.
_MARGIN, _WIDE_MARGIN = 0.7, 3.0
_PENALTY = 0.2  # the cost of those at the wide margin, as a share of sampling under the full rule
_PAIRS = 24  # of mirrored points
_FEWEST_SUBJECTS = 256


def find_shortcut(laplace: Laplace, first: int) -> tuple[Quadrature, Correction] | None:
    """Take fewer subjects, then nodes over b, then over time, as long as the error is quadratic.

    It begins with the `first` of those.
    """
    best = full = laplace.quadrature
    if not best.chooses_nodes or best.work < _WORTH_IT or not laplace.mode.is_peak:
        return None
    mode, reference, found = laplace.mode, laplace.reference, None
    full.likelihood.keep_modes(laplace.params)
    draws = np.random.default_rng(1).standard_normal((4, laplace.space.size))
    probe = Probe(laplace.space, mode, laplace.around(draws), laplace.cores)
    steps = np.zeros((1 + len(mode.free), len(mode.x)))
    steps[1:, mode.free] = _STEP * mode.root.T
    axes = Probe(laplace.space, mode, mode.x + steps, laplace.cores)
    inverse = np.linalg.pinv(steps[1:])
    error = 0.0 if laplace.correction is None else laplace.correction.error
    cost, is_loose = full.work, False
    # In a small study, a subsample saves less than fewer nodes do, and errs more.
    is_small = len(full.likelihoods.records.cohort) < 8 * _FEWEST_SUBJECTS
    order = [NODES, TIMES, SUBJECTS] if is_small else [SUBJECTS, NODES, TIMES]
    for kind in (kind for kind in order if kind >= first):
        for cheaper in (_fewer_subjects, _fewer_nodes, _fewer_times)[kind](best):
            if cheaper.work * _LEAST_GAIN > cost:
                break
            cheaper.likelihood.keep_modes(laplace.params)
            # The full rule differs from the reference by a slope alone.
            gradients = axes.changes(cheaper, full)[1]
            curvature = inverse @ (gradients[1:] - gradients[0])
            bend = mode.x, (curvature + curvature.T) / 2
            correction = Correction(reference, np.zeros(len(mode.x)), error, bend)
            correction, left, _ = probe.correct(cheaper, correction)
            excess = max(left - _MARGIN, 0) / (_WIDE_MARGIN - _MARGIN)
            if left < _WIDE_MARGIN and (own := cheaper.work + _PENALTY * excess * full.work) < cost:
                best, found, cost, is_loose = cheaper, correction, own, excess > 0
                if not is_loose:
                    break
        if best.work < _WORTH_IT:
            break
    if found is None:
        return None
    if is_loose:  # a larger error leaves more noise in the slopes
        draws = np.random.default_rng(2).standard_normal((_PAIRS, laplace.space.size))
        points = replace(laplace, quadrature=best, correction=found).around(draws)
        found = _with_slopes_at(points, laplace, best, found)
    # Two points show a fine rule's small error over time, which spares the draws that check.
    if (
        not reference.is_coarsest_in_time
        and (move := probe.move(*reference.time_check(), 2)) < TOLERANCE / 2
    ):
        found = found._replace(time_error=move)
    return best, found


def _with_slopes_at(
    points: Floats, laplace: Laplace, cheap: Quadrature, correction: Correction
) -> Correction:
    """Measure a shortcut's slopes again, at these x."""
    probe = Probe(laplace.space, laplace.mode, points, laplace.cores)
    to_full = probe.correct(cheap, correction._replace(reference=laplace.quadrature))[0]
    onward = laplace.correction.slopes if laplace.correction else 0.0
    return correction._replace(slopes=to_full.slopes + onward)


def _fewer_subjects(quadrature: Quadrature) -> Iterator[Quadrature]:
    records = quadrature.likelihoods.records
    count = _FEWEST_SUBJECTS
    while 2 * count <= len(records.cohort):
        yield quadrature.on(records.sample(count))
        count *= 4


def _fewer_nodes(quadrature: Quadrature) -> Iterator[Quadrature]:
    rank = quadrature.likelihood.rank
    rules = [GaussHermite(1), *rule_sequence(GRID_DIRECTIONS)[: 1 if rank > GRID_DIRECTIONS else 0]]
    return map(quadrature.rough, [*rules, *rule_sequence(rank)[: quadrature.level + 2]])


def _fewer_times(quadrature: Quadrature) -> Iterator[Quadrature]:
    for level in range(1, quadrature.time_level):
        yield replace(quadrature, time_level=level)
