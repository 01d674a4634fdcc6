"""Chooses the cheapest integration that leaves the answer where a finer one would put it.

There are two ladders, of rules over b and of rules over time, and each is checked on its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri, softmax

from .._integration import (
    TIME_LADDER,
    Integration,
    check_in_time,
    check_integration,
    check_over_effects,
    ladder,
)
from .._likelihood import Likelihood, Records
from .._terms.effects import NormalEffects, Rule
from .._threads import CORES, spread
from .._typing import Floats
from .mode import Mode
from .space import Space

TOLERANCE = 0.05  # posterior sds by which a finer rule may move a mean
_CURVED = 0.08  # the relative error in curvature that a corrected rule may have; half that in an sd
_ROUGH = 0.06  # the sd of the error in the log-likelihood that may be left after correcting it
_FAR = 5.0  # sds; after a larger move, the points are no guide


class Likelihoods:
    """A study's likelihoods by their number of time nodes, built when first needed."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._built: dict[int, Likelihood] = {}

    def __getitem__(self, time_nodes: int) -> Likelihood:
        built = self._built.get(time_nodes) or Likelihood(self.records, time_nodes)
        return self._built.setdefault(time_nodes, built)

    def keep(self, *time_nodes: int) -> None:
        """Free all others."""
        self._built = {n: built for n, built in self._built.items() if n in time_nodes}


@dataclass(frozen=True)
class Setting:
    """A rung on each ladder. What the user has `given` takes the place of either."""

    likelihoods: Likelihoods
    given: Integration | None
    needs_nodes: bool  # False where b is sampled or summed, and nothing else is integrated
    level: int = 0
    time_level: int = 1

    @classmethod
    def first(cls, records: Records, given: Integration | None) -> Self:
        """Start at the foot of the ladders. A large study starts with a pilot sample."""
        check_integration(given)
        return cls(
            Likelihoods(records.pilot()), given, isinstance(records.design.effects, NormalEffects)
        )

    def on(self, records: Records) -> Self:
        same = records is self.likelihoods.records
        return self if same else replace(self, likelihoods=Likelihoods(records))

    def for_sampled_effects(self) -> Self:
        """Only the probability of entering is then integrated."""
        return replace(self, needs_nodes=self.likelihood.has_entry)

    @property
    def time_nodes(self) -> int:
        return (self.given and self.given.time_nodes) or TIME_LADDER[self.time_level]

    @property
    def likelihood(self) -> Likelihood:
        return self.likelihoods[self.time_nodes]

    @property
    def integration(self) -> Integration:
        chosen = self.given or ladder(self.likelihood.rank)[self.level]
        return replace(chosen, time_nodes=self.time_nodes)

    @property
    def rule(self) -> Rule:
        return self.likelihood.rule(self.integration)

    @property
    def chooses_nodes(self) -> bool:
        return self.needs_nodes and not self.given

    def climb(self, nodes: int, time: int) -> Self:
        """Go up the ladders, as far as they go, wherever the rung is ours to choose."""
        level, time_level = self.level, self.time_level
        if self.chooses_nodes:
            level = min(level + nodes, len(ladder(1)) - 1)
        if not (self.given and self.given.time_nodes):
            time_level = min(time_level + time, len(TIME_LADDER) - 1)
        return replace(self, level=level, time_level=time_level)

    def node_check(self) -> tuple[Self, Self]:
        """Return this setting, and the one that shows the error of its rule over b."""
        if not self.needs_nodes:
            return self, self
        finer = check_over_effects(
            self.integration, self.likelihood.effects.q, self.likelihood.rank
        )
        return self.fixed_at(self.integration), self.fixed_at(finer)

    def time_check(self) -> tuple[Self, Self]:
        """Return a pair that differs only over time, under a cheap and steady rule over b."""
        likelihood = self.likelihood
        # Under a coarse rule, the error from several modes would pass for one over time.
        probe = ladder(min(likelihood.rank, 2))[3 if likelihood.is_robust else 0]
        coarse, fine = self.time_nodes, check_in_time(self.time_nodes)
        return tuple(self.fixed_at(replace(probe, time_nodes=n)) for n in (coarse, fine))  # type: ignore[return-value]

    def fixed_at(self, integration: Integration) -> Self:
        return replace(self, given=integration, level=0, time_level=0)


class Correction(NamedTuple):
    """A linear term in x, which turns a coarse rule's log-likelihood into a fine one's.

    Their difference is a sum over subjects, like the likelihood itself. So its slope in posterior
    sds grows with the root of their number, but its curvature stays a small share of the whole.
    """

    reference: Setting  # the fine rule
    slopes: Floats
    error: float  # sds by which a still finer rule would move a mean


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
        self._known: dict[tuple[Integration, int], Floats] = {}

    def _evaluate(self, setting: Setting, index: int) -> Floats:
        """Return the log-likelihood at a point, followed by the gradient in x."""
        if (key := (setting.integration, index)) not in self._known:
            point = self._space.at(self._points[index])
            value, by_params = setting.likelihood.gradient(point.params, setting.rule, self._cores)
            self._known[key] = np.r_[value, self._space.gradient(point, by_params)]
        return self._known[key]

    def _changes(self, coarse: Setting, fine: Setting, most: int | None) -> tuple[Floats, Floats]:
        indices = range(len(self._points))[:most]
        changes = np.array([self._evaluate(fine, i) - self._evaluate(coarse, i) for i in indices])
        return changes[:, 0], changes[:, 1:]

    def _move(self, coarse: Setting, fine: Setting, most: int | None = None) -> float:
        slopes = self._changes(coarse, fine, most)[1].mean(axis=0)
        return float(np.abs(slopes @ self._to_sds).max())

    def choose_time(self, setting: Setting) -> Setting:
        """Climb until a finer rung would hardly move a mean, or the mode must be found again."""
        while (finer := setting.climb(0, 1)) != setting:
            move = self._move(*setting.time_check())
            if move < TOLERANCE / 2:  # half for each ladder
                break
            setting = finer
            setting.likelihoods.keep(*TIME_LADDER[setting.time_level :], setting.time_nodes)
            if move > 1:
                break
        return setting

    def choose_nodes(
        self, setting: Setting, is_dear: Callable[[Setting, Setting], bool]
    ) -> tuple[Setting, Correction]:
        """Return the coarsest rule over b whose error is linear, and the correction for it.

        The search ends early if a rule and its reference are too dear.
        """
        reference, error = setting.climb(2, 0), 0.0
        if reference.level < setting.level + 2 or not self._move(setting, reference) < TOLERANCE:
            # Fine rules are slow, and two points show their small error well enough.
            while not is_dear(setting, reference):
                error = self._move(*reference.node_check(), most=2)
                if error < TOLERANCE / 2 or reference.climb(1, 0) == reference:
                    break
                reference = reference.climb(1, 0)
        while not is_dear(setting, reference):
            values, gradients = self._changes(setting, reference, None)
            slopes, moves = gradients.mean(axis=0), gradients @ self._to_sds
            is_linear = (
                moves.std(axis=0).max() < _CURVED
                and np.std(values - self._points @ slopes) < _ROUGH
            )
            if is_linear or np.abs(moves.mean(axis=0)).max() > _FAR or setting == reference:
                return setting, Correction(reference, slopes, error)
            setting = setting.climb(1, 0)
            if reference.level < setting.level + 2:
                reference = setting.climb(2, 0)
        return setting, Correction(reference, np.zeros(self._space.size), np.nan)


class Shift(NamedTuple):
    """The most that finer rules would move a posterior mean or sd, in sds."""

    nodes: float
    time: float
    both: float

    @property
    def rungs(self) -> tuple[int, int]:
        """How far to climb each ladder that shares the blame: one rung, or two if far out."""
        blame = np.minimum(2 * np.array([self.nodes, self.time]), self.both)
        nodes, time = np.fmin(blame / TOLERANCE, 2)  # NaN counts as far out
        return int(nodes), int(time)


def _parts(check: Setting, used: Setting) -> Iterator[tuple[Likelihood, Rule]]:
    """Yield the likelihood under `check`. A large study's new rows come a few shards at a time."""
    records = check.likelihoods.records
    if check.time_nodes == used.time_nodes or not records.is_large:
        yield check.likelihood, check.rule
        return
    assert check.given is not None
    runs, rule = records.runs(), used.likelihood.rule(check.given)
    for start in range(0, len(runs), CORES):
        subjects = np.concatenate(runs[start : start + CORES])
        yield Likelihood(records, check.time_nodes, subjects=subjects), rule


def _shift(nodes: Floats, time: Floats) -> Shift:
    return Shift(*(float(np.abs(each).max()) for each in (nodes, time, nodes + time)))


def at_maximum(setting: Setting, params: Floats, covariance: Floats, cores: int) -> Shift:
    """Check a setting at a maximum, which moves by the covariance times the change in gradient."""
    sd = np.sqrt(np.maximum(np.diag(covariance), 0))

    def gradient(each: Setting) -> Floats:
        parts = [part.gradient(params, rule, cores)[1] for part, rule in _parts(each, setting)]
        return np.sum(parts, axis=0)

    def move(coarse: Setting, fine: Setting) -> Floats:
        change = np.zeros(len(sd)) if coarse == fine else gradient(fine) - gradient(coarse)
        return (covariance @ change)[sd > 0] / sd[sd > 0]

    return _shift(move(*setting.node_check()), move(*setting.time_check()))


def measure(
    setting: Setting, correction: Correction | None, draws: Floats, x: Floats, cores: int
) -> Shift:
    """Check a setting on `draws` of the parameters, shape (draws, parameters), which are at `x`.

    It reweights them to the finer rules. A relative change in an sd counts as a move too.
    """
    scores = (draws - draws.mean(axis=0)) / (draws.std(axis=0) + 1e-300)
    # By ranks, since a few draws from a long tail would make up the whole of a square.
    normal = ndtri((draws.argsort(axis=0).argsort(axis=0) + 0.5) / len(draws))
    scores = np.hstack([scores, (normal**2 - 1) / 2])

    def evaluate(each: Setting) -> Floats:
        def totals(part: Likelihood, rule: Rule) -> Floats:
            return np.array(spread(lambda p: part.pointwise(p, rule, 1).sum(), draws, cores))

        return np.sum([totals(*pair) for pair in _parts(each, setting)], axis=0)

    def move(coarse: Setting, fine: Setting, corrected: Floats | float = 0.0) -> Floats:
        if coarse == fine:
            return np.zeros(scores.shape[1])
        change = evaluate(fine) - evaluate(coarse) - corrected
        return (softmax(change) - 1 / len(draws)) @ scores

    time = move(*setting.time_check())
    if correction is None or correction.reference == setting:
        return _shift(move(*setting.node_check()), time)
    shift = _shift(move(setting, correction.reference, x @ correction.slopes), time)
    return shift._replace(
        nodes=max(shift.nodes, correction.error), both=max(shift.both, correction.error)
    )
