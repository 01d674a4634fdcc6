"""Chooses the cheapest integration that leaves the answer where a finer one would put it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._integration import TIME_LADDER, GaussHermite, Integration, check_integration, ladder
from .._likelihood import Likelihood, Records
from .._terms.effects import NormalEffects, Rule
from .._threads import spread
from .._typing import Floats

TOLERANCE = 0.05  # posterior sds by which a finer rule may move a mean
_FINER = 2  # the steps up each ladder that make the finer rule


class Likelihoods:
    """A study's likelihoods by their number of time nodes, built when first needed."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._built: dict[int, Likelihood] = {}

    def __getitem__(self, time_nodes: int) -> Likelihood:
        if time_nodes not in self._built:
            self._built[time_nodes] = Likelihood(self.records, time_nodes)
        return self._built[time_nodes]

    def keep(self, *time_nodes: int) -> None:
        """Free all others."""
        self._built = {n: built for n, built in self._built.items() if n in time_nodes}


@dataclass(frozen=True)
class Setting:
    """A rung on the ladder of rules over b, and one on that over time. Users may fix either."""

    likelihoods: Likelihoods
    given: Integration | None
    level: int = 0
    time_level: int = 1
    needs_nodes: bool = True  # False where b is sampled or summed, and nothing else is integrated

    @classmethod
    def first(cls, records: Records, given: Integration | None) -> Self:
        check_integration(given)
        return cls(
            Likelihoods(records),
            given,
            needs_nodes=isinstance(records.design.effects, NormalEffects),
        )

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

    def step(self, nodes: int = 0, time: int = 0) -> Self:
        """Climb the ladders, as far as they go, and wherever the rung is ours to choose."""
        if self.given or not self.needs_nodes:
            nodes = 0
        if self.given and self.given.time_nodes:
            time = 0
        level = min(self.level + nodes, len(ladder(1)) - 1)
        return replace(
            self, level=level, time_level=min(self.time_level + time, len(TIME_LADDER) - 1)
        )

    def finer(self) -> Self:
        return self.step(_FINER, _FINER)

    def ours(self) -> Self:
        """Return a setting of our own that is finer than this one, whoever chose it."""
        if self.given is None:
            return self.finer()
        nodes = np.max(self.given.nodes) if isinstance(self.given, GaussHermite) else 0
        level = int(np.clip(np.searchsorted([3, 4, 5, 7, 11, 15], nodes) + _FINER, 4, 6))
        time_level = int(np.searchsorted(TIME_LADDER, self.time_nodes))
        return replace(self, given=None, level=level, time_level=time_level).step(time=_FINER)


def choose(
    setting: Setting, points: list[Floats], covariance: Floats, cores: int
) -> tuple[Setting, float]:
    """Climb each ladder until a finer rung would hardly move the mean of a normal posterior.

    That move is the covariance times the change in the mean gradient over `points`. Also return
    the largest move that was seen, in sds.
    """
    sd = np.sqrt(np.diag(covariance))
    gradients: dict[Setting, Floats] = {}

    def move(coarse: Setting, fine: Setting) -> float:
        for each in {coarse, fine} - set(gradients):
            likelihood, rule = each.likelihood, each.rule
            gradients[each] = np.mean(
                [likelihood.gradient(p, rule, cores)[1] for p in points], axis=0
            )
        change = covariance @ (gradients[fine] - gradients[coarse])
        return float(np.max(np.abs(change[sd > 0]) / sd[sd > 0]))

    largest = 0.0
    for nodes, time in ((0, 1), (1, 0)):
        while (finer := setting.step(_FINER * nodes, _FINER * time)) != setting.step(nodes, time):
            largest = max(largest, moved := move(setting, finer))
            # Half, since there are two ladders and the finer rung has its own error.
            if moved < TOLERANCE / 2:
                break
            setting = setting.step(nodes, time)
            setting.likelihoods.keep(*TIME_LADDER[setting.time_level :], setting.time_nodes)
    return setting, largest


def measured_shift(coarse: Setting, fine: Setting, draws: Floats, cores: int) -> float:
    """Return the most that `fine` would move a posterior mean, in sds, given (draws, parameters).

    Reweighting to the finer rule moves a mean by its covariance with the change in log-likelihood.
    """
    sample = draws[np.linspace(0, len(draws) - 1, min(len(draws), 100)).astype(int)]

    def totals(setting: Setting) -> Floats:
        likelihood, rule = setting.likelihood, setting.rule
        return np.array(spread(lambda p: likelihood.pointwise(p, rule, 1).sum(), sample, cores))

    change = totals(fine) - totals(coarse)
    scores = (sample - sample.mean(axis=0)) / (sample.std(axis=0) + 1e-300)
    return float(np.abs((change - change.mean()) @ scores).max() / len(sample))
