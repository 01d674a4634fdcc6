"""Chooses the cheapest integration that leaves the answer where a finer one would put it.

There are two ladders, of rules over b and of rules over time, and each is checked on its own.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from .._integration import TIME_LADDER, Integration, beyond, check_integration, ladder
from .._likelihood import Likelihood, Records, totals
from .._terms.effects import NormalEffects, Rule
from .._threads import spread
from .._typing import Floats
from .diagnostics import thinned

TOLERANCE = 0.05  # posterior sds by which a finer rule may move a mean
_FINER = 2  # the rungs between a rule and the one that checks it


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
        if not (self.given and self.needs_nodes):
            return self, self.climb(_FINER, 0)
        finer = beyond(self.given, self.likelihood.effects.q, self.likelihood.rank)
        return self, replace(self, given=replace(finer, time_nodes=self.time_nodes))

    def time_check(self) -> tuple[Self, Self]:
        """Return a pair that differs only over time, under a cheap and steady rule over b."""
        probe = ladder(min(self.likelihood.rank, 2))[0]
        finer = [n for n in TIME_LADDER if n > self.time_nodes][:_FINER] or [self.time_nodes]
        coarse, fine = (replace(probe, time_nodes=n) for n in (self.time_nodes, finer[-1]))
        return tuple(replace(self, given=rule, level=0, time_level=0) for rule in (coarse, fine))  # type: ignore[return-value]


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
        # The top rung is kept back, to check the one below it.
        while setting.climb(*up) != setting.climb(*up).climb(*up):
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
        nodes, time = np.fmin(blame / TOLERANCE, 2)
        return int(nodes), int(time)


def measure(setting: Setting, draws: Floats, cores: int) -> Shift:
    """Check a setting on some of the `draws`, shape (chains, draws, parameters).

    Reweighting to a finer rule moves a mean by its covariance with the change in log-likelihood.
    """
    sample = thinned(draws, 100)
    scores = (sample - sample.mean(axis=0)) / (sample.std(axis=0) + 1e-300)

    def evaluate(each: Setting) -> Floats:
        records = each.likelihoods.records
        if each.time_nodes != setting.time_nodes and records.is_large:
            assert each.given is not None
            return totals(records, each.given, setting.likelihood.rank, sample, cores)
        likelihood, rule = each.likelihood, each.rule
        return np.array(spread(lambda p: likelihood.pointwise(p, rule, 1).sum(), sample, cores))

    def move(coarse: Setting, fine: Setting) -> Floats:
        change = np.zeros(len(sample)) if coarse == fine else evaluate(fine) - evaluate(coarse)
        return (change - change.mean()) @ scores / len(sample)

    nodes, time = move(*setting.node_check()), move(*setting.time_check())
    return Shift(*(float(np.abs(each).max()) for each in (nodes, time, nodes + time)))
