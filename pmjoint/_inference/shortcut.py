"""A cheap likelihood to sample with, and the terms that turn it into the reference.

Fewer nodes, or fewer subjects, change the log-likelihood by a sum over subjects of small, smooth
errors. Across the posterior that sum is nearly quadratic, so it is measured once and added back.
What is left is checked at other points before sampling, and on the draws afterwards.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._quadrature.rules import GaussHermite, rule_sequence
from .accuracy import TOLERANCE, Correction, Probe, Quadrature
from .laplace import Laplace

_STEP = 0.5  # sds, of the differences that give the curvature
_WORTH_IT = 150_000  # the `work` of a gradient, below which a search costs more than it saves
_LEAST_GAIN = 1.15
_MARGIN = 0.7  # of the error that a rule may leave, since a failed check wastes the draws
_FEWEST_SUBJECTS = 250


def find_shortcut(laplace: Laplace, may_subsample: bool) -> tuple[Quadrature, Correction] | None:
    """Take fewer subjects, then nodes over b, then over time, as long as the error is quadratic."""
    best, reference = laplace.quadrature, laplace.reference
    if not best.chooses_nodes or best.work < _WORTH_IT or not laplace.mode.is_peak:
        return None
    mode, found = laplace.mode, None
    draws = np.random.default_rng(1).standard_normal((4, laplace.space.size))
    probe = Probe(laplace.space, mode, laplace.around(draws), laplace.cores)
    steps = np.zeros((1 + len(mode.free), len(mode.x)))
    steps[1:, mode.free] = _STEP * mode.root.T
    axes = Probe(laplace.space, mode, mode.x + steps, laplace.cores)
    inverse = np.linalg.pinv(steps[1:])
    error = 0.0 if laplace.correction is None else laplace.correction.error
    for options in (_fewer_subjects, _fewer_nodes, _fewer_times)[0 if may_subsample else 1 :]:
        for cheaper in options(best):
            if cheaper.work * _LEAST_GAIN > best.work:
                break
            gradients = axes.changes(cheaper, reference)[1]
            curvature = inverse @ (gradients[1:] - gradients[0])
            bend = mode.x, (curvature + curvature.T) / 2
            correction = Correction(reference, np.zeros(len(mode.x)), error, bend)
            correction, left, _ = probe.correct(cheaper, correction)
            if left < _MARGIN:
                best, found = cheaper, correction
                break
        if best.work < _WORTH_IT:
            break
    if found is None:
        return None
    # Two points show a fine rule's small error over time, which spares the draws that check.
    if (
        not reference.is_coarsest_in_time
        and (move := probe.move(*reference.time_check(), 2)) < TOLERANCE / 2
    ):
        found = found._replace(time_error=move)
    return best, found


def _fewer_subjects(quadrature: Quadrature) -> Iterator[Quadrature]:
    records = quadrature.likelihoods.records
    count = _FEWEST_SUBJECTS
    while 2 * count <= len(records.cohort):
        yield quadrature.on(records.sample(count))
        count *= 4


def _fewer_nodes(quadrature: Quadrature) -> Iterator[Quadrature]:
    rules = [GaussHermite(1), *rule_sequence(quadrature.likelihood.rank)[: quadrature.level]]
    for rule in rules:
        yield replace(quadrature, given=rule)


def _fewer_times(quadrature: Quadrature) -> Iterator[Quadrature]:
    for level in range(1, quadrature.time_level):
        yield replace(quadrature, time_level=level)
