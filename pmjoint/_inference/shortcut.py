"""A cheap likelihood to sample with, and the terms that turn it into the reference.

Fewer nodes, or fewer subjects, change the log-likelihood by a sum over subjects of small, smooth
errors. Across the posterior that sum is nearly quadratic, so it is measured once and added back.
What is left is checked at other points before sampling, and on the draws afterwards.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._quadrature.rules import GRID_DIRECTIONS, GaussHermite, rule_sequence
from .accuracy import TOLERANCE, Correction, Probe, Quadrature
from .laplace import Laplace

SUBJECTS, NODES, TIMES = range(3)
_STEP = 0.5  # sds, of the differences that give the curvature
_WORTH_IT = 150_000  # the `work` of a gradient, below which a search costs more than it saves
_LEAST_GAIN = 1.15
# Multiples of the error that a rule may leave. Between the two, checks and weights cost more.
_MARGIN, _WIDE_MARGIN = 0.7, 3.0
_STRAIGHT, _HOPELESS = 0.4, 60.0  # below the first a slope will do, and past the second no bend
_WIDER = 1.5  # the error at many points may be this much above that at few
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
    trials, cost, found = _Trials(laplace), full.work, None
    # In a small study, a subsample saves less than fewer nodes do, and errs more.
    is_small = len(full.likelihoods.records.cohort) < 8 * _FEWEST_SUBJECTS
    order = [NODES, TIMES, SUBJECTS] if is_small else [SUBJECTS, NODES, TIMES]
    for kind in (kind for kind in order if kind >= first):
        for cheaper in (_fewer_subjects, _fewer_nodes, _fewer_times)[kind](best):
            if cheaper.work * _LEAST_GAIN > cost:
                break
            correction, left = trials.correct(cheaper)
            excess = max(left - _MARGIN, 0) / (_WIDE_MARGIN - _MARGIN)
            if left < _WIDE_MARGIN and (own := cheaper.work + _PENALTY * excess * full.work) < cost:
                best, found, cost = cheaper, correction, own
                if not excess:
                    break
        if best.work < _WORTH_IT:
            break
    return found and (best, found._replace(time_error=trials.time_error()))


class _Trials:
    """Corrects cheaper quadratures, at points where the dear ones are evaluated only once."""

    def __init__(self, laplace: Laplace) -> None:
        self._laplace, mode = laplace, laplace.mode
        laplace.quadrature.likelihood.keep_modes(laplace.params)
        self._few = self._probe(laplace, 4, 1)
        self._many: Probe | None = None
        steps = np.zeros((1 + len(mode.free), len(mode.x)))
        steps[1:, mode.free] = _STEP * mode.root.T
        self._axes = Probe(laplace.space, mode, mode.x + steps, laplace.cores)
        self._inverse = np.linalg.pinv(steps[1:])

    @staticmethod
    def _probe(laplace: Laplace, pairs: int, seed: int) -> Probe:
        draws = np.random.default_rng(seed).standard_normal((pairs, laplace.space.size))
        return Probe(laplace.space, laplace.mode, laplace.around(draws), laplace.cores)

    def correct(self, cheaper: Quadrature) -> tuple[Correction, float]:
        """Return the correction, and the error that it leaves, as a share of what a rule may."""
        laplace, full = self._laplace, self._laplace.quadrature
        onward = laplace.correction or Correction(full, np.zeros(laplace.space.size), 0.0)
        nothing = onward._replace(slopes=0 * onward.slopes)
        cheaper.likelihood.keep_modes(laplace.params)
        correction, left, _ = self._few.correct(cheaper, nothing)
        if not _STRAIGHT < left < _HOPELESS:
            return correction, left
        # The full rule differs from the reference by a slope alone.
        gradients = self._axes.changes(cheaper, full)[1]
        curvature = self._inverse @ (gradients[1:] - gradients[0])
        bent = nothing._replace(bend=(laplace.mode.x, (curvature + curvature.T) / 2))
        correction, left, _ = self._few.correct(cheaper, bent)
        if not _MARGIN < left < _WIDE_MARGIN:
            return correction, left
        # A larger error leaves more noise in the slopes, and may be far larger at other points.
        if self._many is None:
            cheaply = replace(laplace, quadrature=cheaper, correction=correction)
            self._many = self._probe(cheaply, _PAIRS, 2)
        to_full, again, _ = self._many.correct(cheaper, bent._replace(reference=full))
        return bent._replace(slopes=to_full.slopes + onward.slopes), max(left, again / _WIDER)

    def time_error(self) -> float | None:
        """Two points show a fine rule's small error over time, which spares the draws a check."""
        reference = self._laplace.reference
        if reference.is_coarsest_in_time:
            return None
        move = self._few.move(*reference.time_check(), 2)
        return move if move < TOLERANCE / 2 else None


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
