"""Chooses the cheapest integration that leaves the answer where a finer one would put it.

There are two sequences, of rules over b and of rules over time, and each is checked on its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from .._kernel.likelihood import Likelihood, Likelihoods
from .._model.effects.base import Rule
from .._model.records import Records
from .._quadrature.rules import (
    TIME_SEQUENCE,
    GaussHermite,
    Integration,
    check_in_time,
    check_integration,
    check_over_effects,
    lead,
    rule_sequence,
)
from .._threads import spread
from .._typing import Floats
from .mode import Mode
from .space import Space

TOLERANCE = 0.05  # posterior sds by which a finer rule may move a mean
_CURVED = 0.08  # the relative error in curvature that a corrected rule may have; half that in an sd
_ROUGH = 0.06  # the sd of the error in the log-likelihood that may be left after correcting it
_FIRST_TIME_LEVEL = 1
_ONE_NODE, _WARM, _MANY_MODES = 0.6, 0.85, 2.5  # factors in the time, from the benchmark models
# Squared sds. The first leaves 1e-4 in a subject's log-likelihood, too much for a check over time.
_ROUGH_MODE, _EXACT_MODE = 1e-7, 1e-13
_MOST_BEND = 50.0  # in the log-likelihood
_FAR = 5.0  # sds; after a larger move, the points are no guide


@dataclass(frozen=True)
class Quadrature:
    """A step on each sequence. What the user has `given` takes the place of either."""

    likelihoods: Likelihoods
    given: Integration | None
    needs_nodes: bool  # False where b is sampled or summed, and nothing else is integrated
    level: int = 0
    time_level: int = _FIRST_TIME_LEVEL
    one_mode: float = 0.0  # if above 0, the nodes go around one mode, found to this tolerance
    is_for_entry: bool = False  # b is sampled, so the steps over b serve the chance of entering

    @classmethod
    def first(cls, records: Records, given: Integration | None) -> Self:
        """Start at the foot of the sequences. A large study starts with a pilot sample."""
        check_integration(given)
        return cls(Likelihoods(records.pilot()), given, records.design.effects.is_continuous)

    def on(self, records: Records) -> Self:
        same = records is self.likelihoods.records
        return self if same else replace(self, likelihoods=Likelihoods(records))

    def for_sampled_effects(self) -> Self:
        """Only the probability of entering is then integrated."""
        if self.is_for_entry or not self.likelihood.has_entry:
            return replace(self, needs_nodes=self.is_for_entry)
        return replace(self, level=0, is_for_entry=self.integration.adaptive)

    @property
    def time_nodes(self) -> int:
        return (self.given and self.given.time_nodes) or TIME_SEQUENCE[self.time_level]

    @property
    def is_coarsest_in_time(self) -> bool:
        return self.time_level <= _FIRST_TIME_LEVEL

    @property
    def likelihood(self) -> Likelihood:
        return self.likelihoods[self.time_nodes]

    @property
    def rank(self) -> int:
        return self.likelihood.entry_rank if self.is_for_entry else self.likelihood.rank

    @property
    def integration(self) -> Integration:
        chosen = self.given or rule_sequence(self.rank)[self.level]
        return replace(chosen, time_nodes=self.time_nodes)

    @property
    def rule(self) -> Rule:
        return self.rule_for(self.likelihood, self.integration)

    def rule_for(self, likelihood: Likelihood, integration: Integration) -> Rule:
        if self.one_mode:
            # A check needs the same mode under both its rules, so it starts them alike.
            is_warm = self.one_mode == _ROUGH_MODE or not likelihood.is_robust
            return likelihood.one_mode_rule(integration, self.one_mode, is_warm)
        if self.is_for_entry:
            return likelihood.entry_rule(integration)
        return likelihood.warm_rule(integration)

    def rough(self, integration: Integration) -> Self:
        """Return the quadrature with this rule over b, placed around one mode."""
        return replace(self, given=integration, one_mode=_ROUGH_MODE)

    @property
    def work(self) -> float:
        """The time of a gradient, in that of one row at one node."""
        likelihood = self.likelihood
        nodes = self.integration.size(likelihood.effects.q, likelihood.rank)
        if self.one_mode:
            return likelihood.work(nodes) * (_ONE_NODE if nodes == 1 else _WARM)
        return likelihood.work(nodes) * (_MANY_MODES if likelihood.is_robust else 1)

    @property
    def chooses_nodes(self) -> bool:
        return self.needs_nodes and not self.given

    def refine(self, nodes: int, time: int) -> Self:
        """Go up the sequences, as far as they go, wherever the step is ours to choose."""
        level, time_level = self.level, self.time_level
        if self.chooses_nodes:
            level = min(level + nodes, len(rule_sequence(1)) - 1)
        if not (self.given and self.given.time_nodes):
            time_level = min(time_level + time, len(TIME_SEQUENCE) - 1)
        return replace(self, level=level, time_level=time_level)

    def node_check(self) -> tuple[Self, Self]:
        """Return this quadrature, and the one that shows the error of its rule over b."""
        if not self.needs_nodes:
            return self, self
        finer = check_over_effects(self.integration, self.likelihood.effects.q, self.rank)
        return self.fixed_at(self.integration), self.fixed_at(finer)

    def time_check(self) -> tuple[Self, Self]:
        """Return a pair that differs only over time, under a cheap and steady rule over b."""
        coarse, fine = (
            replace(
                self.fixed_at(GaussHermite(1, time_nodes=n)),
                one_mode=_EXACT_MODE * self.needs_nodes,
            )
            for n in (self.time_nodes, check_in_time(self.time_nodes))
        )
        return coarse, fine

    def fixed_at(self, integration: Integration) -> Self:
        return replace(self, given=integration, level=0, time_level=0, one_mode=0.0)


class Correction(NamedTuple):
    """Terms in x that turn a coarse rule's log-likelihood into a fine one's.

    Their difference is a sum over subjects, like the likelihood itself. So its slope in posterior
    sds grows with the root of their number, but its curvature stays a small share of the whole.
    """

    reference: Quadrature  # the fine rule
    slopes: Floats
    error: float  # sds by which a still finer rule over b would move a mean
    bend: tuple[Floats, Floats] | None = None  # a point, and the curvature around it
    time_error: float | None = None  # as `error`, over time, if that is known

    def __call__(self, x: Floats) -> tuple[float, Floats]:
        """Return the value and the gradient."""
        if self.bend is None:
            return self.slopes.dot(x), self.slopes
        offset = x - self.bend[0]
        slopes = self.bend[1].dot(offset)
        # Far out it levels off, lest it outgrow a likelihood that is flat there.
        level = math.tanh(slopes.dot(offset) / (2 * _MOST_BEND))
        return self.slopes.dot(x) + _MOST_BEND * level, self.slopes + (1 - level**2) * slopes


type Corrected = tuple[Quadrature, Correction | None]


class Probe:
    """Compares rules by their gradients at a few points x from the posterior.

    A change in the gradient, times the covariance, is the move in the mean of a normal posterior.
    """

    def __init__(self, space: Space, mode: Mode, points: Floats, cores: int) -> None:
        self._space, self._points, self._cores = space, points, cores
        jacobian = space.jacobian(mode.x)
        by_gradient = jacobian @ mode.covariance
        sd = np.sqrt((by_gradient * jacobian).sum(axis=1))
        self._to_sds = (by_gradient[sd > 0] / sd[sd > 0, None]).T
        self._known: dict[tuple[Integration, int, float], list[Floats]] = {}

    def _evaluate(self, quadrature: Quadrature, count: int) -> Floats:
        """Return the log-likelihood at the first points, each followed by the gradient in x."""
        likelihood, rule = quadrature.likelihood, quadrature.rule
        key = quadrature.integration, likelihood.subjects, quadrature.one_mode
        known = self._known.setdefault(key, [])

        def evaluate(x: Floats) -> Floats:
            point = self._space.at(x)
            value, by_params = likelihood.gradient(point.params, rule, 1)
            return np.r_[value, self._space.gradient(point, by_params)]

        known += spread(evaluate, self._points[len(known) : count], self._cores)
        return np.array(known[:count])

    def changes(
        self, coarse: Quadrature, fine: Quadrature, most: int | None = None
    ) -> tuple[Floats, Floats]:
        """Return the changes in the log-likelihood and in its gradient, at each point."""
        count = most or len(self._points)
        changes = self._evaluate(fine, count) - self._evaluate(coarse, count)
        return changes[:, 0], changes[:, 1:]

    def move(self, coarse: Quadrature, fine: Quadrature, most: int | None = None) -> float:
        slopes = self.changes(coarse, fine, most)[1].mean(axis=0)
        return float(np.abs(slopes @ self._to_sds).max())

    def choose_time(self, quadrature: Quadrature) -> Quadrature:
        """Refine until a finer step would hardly move a mean, or the mode must be found again."""
        # The check is two steps up, so its rows are at hand, and a correction may spare its cost.
        is_first = quadrature.chooses_nodes and quadrature.is_coarsest_in_time
        is_large = quadrature.likelihoods.records.is_large
        steps = 2 if is_first and not is_large and not quadrature.likelihoods.records.only else 1
        while (finer := quadrature.refine(0, steps)) != quadrature:
            # Fine rules are slow, and two points show their small error well enough.
            most = None if quadrature.time_level < _FIRST_TIME_LEVEL + 2 else 2
            move = self.move(*quadrature.time_check(), most=most)
            if move < TOLERANCE / 2:  # half for each sequence
                break
            quadrature, steps = finer, 1
            if is_large:
                quadrature.likelihoods.keep(*TIME_SEQUENCE[quadrature.time_level :])
            if move > 1:
                break
        return quadrature

    def choose_nodes(
        self, quadrature: Quadrature, prefer_sampled: Callable[[Quadrature, Quadrature], bool]
    ) -> tuple[Quadrature, Correction]:
        """Return the coarsest rule over b whose error is linear, and the correction for it.

        The search ends early if a rule and its reference are too dear.
        """
        reference, error = quadrature.refine(2, 0), 0.0
        if (
            reference.level < quadrature.level + 2
            or not self.move(quadrature, reference) < TOLERANCE
        ):
            while not prefer_sampled(quadrature, reference):
                finer = reference.refine(1, 0)
                # The last check is by far the dearest, and one step up may already fail it.
                is_last = prefer_sampled(quadrature, finer)
                error = self.move(reference, finer, most=2) if is_last else 0.0
                if error < TOLERANCE / 2:
                    error = self.move(*reference.node_check(), most=2)
                if error < TOLERANCE / 2 or finer == reference:
                    break
                reference = finer
        while not prefer_sampled(quadrature, reference):
            nothing = Correction(reference, np.zeros(self._space.size), error)
            correction, left, move = self.correct(quadrature, nothing)
            if left < 1 or move > _FAR or quadrature == reference:
                return quadrature, correction
            quadrature = quadrature.refine(1, 0)
            if reference.level < (finer := quadrature.refine(lead(quadrature.level), 0)).level:
                reference = finer
        return quadrature, Correction(reference, np.zeros(self._space.size), np.nan)

    def correct(
        self, coarse: Quadrature, correction: Correction
    ) -> tuple[Correction, float, float]:
        """Add the slopes that a correction lacks.

        Also return the error that is left, as a share of what is allowed, and their move of a mean.
        """
        values, gradients = self.changes(coarse, correction.reference)
        for i, x in enumerate(self._points):
            value, gradient = correction(x)
            values[i], gradients[i] = values[i] - value, gradients[i] - gradient
        slopes, moves = gradients.mean(axis=0), gradients @ self._to_sds
        left = np.max(
            [moves.std(axis=0).max() / _CURVED, np.std(values - self._points @ slopes) / _ROUGH]
        )
        move = float(np.abs(moves.mean(axis=0)).max())
        return correction._replace(slopes=correction.slopes + slopes), float(left), move
