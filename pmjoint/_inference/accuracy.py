"""Chooses the cheapest integration that leaves the answer where a finer one would put it.

There are two ladders, of rules over b and of rules over time, and each is checked on its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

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
from .diagnostics import thinned

TOLERANCE = 0.05  # posterior sds by which a finer rule may move a mean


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

    def climb(self, nodes: int, time: int) -> Self:
        """Go up the ladders, as far as they go, wherever the rung is ours to choose."""
        level, time_level = self.level, self.time_level
        if self.needs_nodes and not self.given:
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


def choose(setting: Setting, points: list[Floats], covariance: Floats, cores: int) -> Setting:
    """Climb each ladder until a finer rung would hardly move the mean of a normal posterior.

    That move is the covariance times the change in the mean gradient over `points`. A move of
    over one sd makes them no guide to the rungs above, so the climb stops there.
    """
    sd = np.sqrt(np.diag(covariance))

    @cache
    def gradient(each: Setting) -> Floats:
        likelihood, rule = each.likelihood, each.rule
        return np.mean([likelihood.gradient(p, rule, cores)[1] for p in points], axis=0)

    for check, up in ((Setting.time_check, (0, 1)), (Setting.node_check, (1, 0))):
        while setting.climb(*up) != setting:
            coarse, fine = check(setting)
            change = covariance @ (gradient(fine) - gradient(coarse))
            move = np.max(np.abs(change[sd > 0]) / sd[sd > 0])
            if move < TOLERANCE / 2:  # half for each ladder
                break
            setting = setting.climb(*up)
            setting.likelihoods.keep(*TIME_LADDER[setting.time_level :], setting.time_nodes)
            if move > 1:
                return setting
    return setting


class Shift(NamedTuple):
    """The most that finer rules would move a posterior mean, in sds."""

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
    sd = np.sqrt(np.diag(covariance))

    def gradient(each: Setting) -> Floats:
        parts = [part.gradient(params, rule, cores)[1] for part, rule in _parts(each, setting)]
        return np.sum(parts, axis=0)

    def move(coarse: Setting, fine: Setting) -> Floats:
        change = np.zeros(len(sd)) if coarse == fine else gradient(fine) - gradient(coarse)
        return (covariance @ change)[sd > 0] / sd[sd > 0]

    return _shift(move(*setting.node_check()), move(*setting.time_check()))


def measure(setting: Setting, draws: Floats, cores: int) -> Shift:
    """Check a setting on some of the `draws`, shape (chains, draws, parameters).

    Reweighting to a finer rule moves a mean by its covariance with the change in log-likelihood.
    """
    sample = thinned(draws, 100)
    scores = (sample - sample.mean(axis=0)) / (sample.std(axis=0) + 1e-300)

    def evaluate(each: Setting) -> Floats:
        def totals(part: Likelihood, rule: Rule) -> Floats:
            return np.array(spread(lambda p: part.pointwise(p, rule, 1).sum(), sample, cores))

        return np.sum([totals(*pair) for pair in _parts(each, setting)], axis=0)

    def move(coarse: Setting, fine: Setting) -> Floats:
        change = np.zeros(len(sample)) if coarse == fine else evaluate(fine) - evaluate(coarse)
        return (change - change.mean()) @ scores / len(sample)

    return _shift(move(*setting.node_check()), move(*setting.time_check()))
