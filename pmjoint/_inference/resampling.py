"""Draws b given the data, by importance resampling of candidates around each subject's modes.

With N candidates whose weights have the squared coefficient of variation c, a draw's moments are
biased by about c / N. That is also the variance of the log of their mean weight, so it is measured
against quadrature, and each subject gets as many candidates as it needs.
"""

from functools import cache

import numpy as np

from .._kernel.likelihood import Likelihood
from .._model.records import Records
from .._quadrature.nodes import Nodes
from .._quadrature.rules import pointwise_rule
from .._simd.lanes import WIDTH, aligned
from .._typing import Floats, Ints

_BIAS = 0.01
_BY_CHANCE = 6.0  # standard errors, which none of 100,000 means should reach
_COUNTS = np.array([16, 64, 256, 1024, 4096])
_TRIAL, _TRIALS = 64, 8  # candidates in each measurement, and measurements
_POOL = 16_384  # candidates, of which each block takes a random stretch; fresh ones cost more
_WIDE = 3.0  # the sd of every fourth candidate, under a marker with heavy tails


@cache
def candidate_pool(q: int, has_heavy_tails: bool, same_lanes: bool = False) -> Nodes:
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


def _candidates(likelihood: Likelihood, count: int, params: Floats, start: int | None) -> Nodes:
    """Return `count` candidates: for everyone from `start` on, or else the whole pool's.

    Effects with a few values have those as their candidates.
    """
    if not likelihood.effects.is_continuous:
        return likelihood.rule(pointwise_rule(1)).nodes(params)
    pool = candidate_pool(likelihood.effects.q, likelihood.is_robust, start is not None)
    stretch = slice(start, None)
    return pool._replace(
        points=pool.points[stretch],
        log_weights=np.full(count, -np.log(count)),
        corrections=pool.corrections[stretch],
    )


def candidates_needed(unevenness: Floats) -> Ints:
    """Count them, given the squared coefficient of variation of each subject's weights."""
    return _COUNTS[np.searchsorted(_COUNTS[:-1], unevenness / _BIAS)]


def _groups(
    records: Records, likelihood: Likelihood, subjects: Ints, params: Floats
) -> list[tuple[Ints, Likelihood, int]]:
    """Split the `subjects` of a likelihood by the number of candidates that they need.

    Each group has its positions among them, its own likelihood, and that number.
    """
    if not likelihood.effects.is_continuous:
        return [(np.arange(len(subjects)), likelihood, 0)]

    def log_integrals(nodes: Nodes) -> Floats:
        return np.concatenate([shard.log_integrals(params, nodes) for shard in likelihood.shards])

    rank = records.design.directions
    exact = log_integrals(likelihood.effects.rule(pointwise_rule(rank), rank).nodes(params))
    trials = [
        log_integrals(_candidates(likelihood, _TRIAL, params, i * _TRIAL)) for i in range(_TRIALS)
    ]
    counts = candidates_needed(_TRIAL * np.mean((np.array(trials) - exact) ** 2, axis=0))
    groups = []
    for count in np.unique(counts).tolist():
        chosen, own = np.flatnonzero(counts == count), likelihood
        if len(chosen) < len(subjects):
            own = Likelihood(records, likelihood.time_nodes, subjects=subjects[chosen], cores=1)
        groups.append((chosen, own, count))
    return groups


def count_stuck(sampler: EffectSampler, draws: Floats, effects: Floats) -> int:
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
        self._groups = _groups(records, likelihood, np.arange(self.size), params)

    def draw(self, params: Floats, rng: np.random.Generator) -> Floats:
        """Return one draw, shape (subjects, q)."""
        result = np.empty((self.size, self.effects.q))
        for subjects, likelihood, count in self._groups:
            nodes, parts = _candidates(likelihood, count, params, None), []
            for shard in likelihood.shards:
                starts = rng.integers(_POOL - count, size=shard.blocks.count) if count else None
                parts.append(shard.draw(params, nodes, starts, rng.random))
            result[subjects] = np.concatenate(parts)
        return result
