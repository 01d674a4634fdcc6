"""Draws b given the data, by importance resampling of candidates around each subject's modes.

With N candidates whose weights have the squared coefficient of variation c, a draw's moments are
biased by about c / N. That is also the variance of the log of their mean weight, so it is measured
against quadrature, and each subject gets as many candidates as it needs.
"""

from functools import cache

import numpy as np

from .._core.blocks import Nodes
from .._core.lanes import WIDTH, aligned
from .._core.shard import Shard
from .._integration import pointwise_rule
from .._likelihood import Likelihood, Records
from .._terms.effects import DiscreteEffects
from .._typing import Floats, Ints

_BIAS = 0.01
_BY_CHANCE = 6.0  # standard errors, which none of 100,000 means should reach
_COUNTS = np.array([16, 64, 256, 1024, 4096])
_TRIAL, _TRIALS = 64, 8  # candidates in each measurement, and measurements
_POOL = 16_384  # candidates, of which each block takes a random stretch; fresh ones cost more
_WIDE = 3.0  # the sd of every fourth candidate, under a marker with heavy tails


@cache
def candidate_pool(q: int, has_heavy_tails: bool, same_lanes: bool) -> Nodes:
    """Return candidates for a standard normal, each with the log of its importance weight."""
    z = np.random.default_rng(0).standard_normal((_POOL, q, 1 if same_lanes else WIDTH))
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    corrections = np.zeros((_POOL, WIDTH))
    if has_heavy_tails:
        z[::4] *= _WIDE
        ratio = (z**2).sum(axis=1) * (1 - _WIDE**-2) / 2 - q * np.log(_WIDE)
        corrections -= np.logaddexp(np.log(0.75), np.log(0.25) + ratio)
    points = aligned(_POOL * q).reshape(_POOL, q, WIDTH)
    points[:] = z
    return Nodes(points, np.empty(0), 1e-4, corrections=corrections)


def candidates(likelihood: Likelihood, count: int, start: int | None = None) -> Nodes:
    """Return `count` candidates: for everyone from `start` on, or else the whole pool's."""
    pool = candidate_pool(likelihood.effects.q, likelihood.is_robust, start is not None)
    stretch = slice(start, None)
    return pool._replace(
        points=pool.points[stretch],
        log_weights=np.full(count, -np.log(count)),
        corrections=pool.corrections[stretch],
    )


def random_start(rng: np.random.Generator, count: int, size: int | None = None) -> Ints:
    return np.asarray(rng.integers(_POOL - count, size=size))


def group_by_candidates(
    records: Records, likelihood: Likelihood, subjects: Ints, params: Floats
) -> list[tuple[Ints, Likelihood, int]]:
    """Split the `subjects` of a likelihood by the number of candidates that they need.

    Each group has its positions among them, its own likelihood, and that number.
    """
    if isinstance(likelihood.effects, DiscreteEffects):
        return [(np.arange(len(subjects)), likelihood, 0)]

    def log_integrals(nodes: Nodes) -> Floats:
        return np.concatenate([shard.log_integrals(params, nodes) for shard in likelihood.shards])

    rank = records.design.directions
    exact = log_integrals(likelihood.effects.rule(pointwise_rule(rank), rank).nodes(params))
    trials = [log_integrals(candidates(likelihood, _TRIAL, i * _TRIAL)) for i in range(_TRIALS)]
    needed = _TRIAL * np.mean((np.array(trials) - exact) ** 2, axis=0) / _BIAS
    counts = _COUNTS[np.searchsorted(_COUNTS[:-1], needed)]
    groups = []
    for count in np.unique(counts).tolist():
        chosen, own = np.flatnonzero(counts == count), likelihood
        if len(chosen) < len(subjects):
            own = Likelihood(records, likelihood.time_nodes, subjects=subjects[chosen], cores=1)
        groups.append((chosen, own, count))
    return groups


def count_stuck(sampler: "EffectSampler", draws: Floats, effects: Floats) -> int:
    """Count the subjects whose sampled `effects` (draws, subjects, q) miss a mode.

    They are held to fresh draws given the parameters' `draws`, which come from every mode.
    """
    rng = np.random.default_rng(0)
    fresh = np.array([sampler.draw(params, rng) for params in draws])
    spread = np.maximum(fresh.std(axis=0), effects.std(axis=0))
    distance = np.abs(fresh.mean(axis=0) - effects.mean(axis=0)) / spread
    return int((distance.max(axis=1) > _BY_CHANCE / np.sqrt(len(draws))).sum())


class EffectSampler:
    """Draws every subject's b, with as many candidates as it needs at `params`."""

    def __init__(self, records: Records, likelihood: Likelihood, params: Floats) -> None:
        self.effects, self.size = likelihood.effects, len(records.cohort)
        self._groups = group_by_candidates(records, likelihood, np.arange(self.size), params)

    def draw(self, params: Floats, rng: np.random.Generator) -> Floats:
        """Return one draw, shape (subjects, q)."""
        result = np.empty((self.size, self.effects.q))
        for subjects, likelihood, count in self._groups:
            result[subjects] = np.concatenate(
                [self._draw(likelihood, shard, count, params, rng) for shard in likelihood.shards]
            )
        return result

    def _draw(
        self,
        likelihood: Likelihood,
        shard: Shard,
        count: int,
        params: Floats,
        rng: np.random.Generator,
    ) -> Floats:
        if isinstance(self.effects, DiscreteEffects):
            return shard.draw(params, self.effects.nodes(params), None, rng)
        starts = random_start(rng, count, shard.blocks.count)
        return shard.draw(params, candidates(likelihood, count), starts, rng)
