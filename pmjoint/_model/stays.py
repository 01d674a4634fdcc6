"""How long a stay lasts: the pause after a recurrent event, such as an admission to hospital."""

from typing import NamedTuple, Self

import numpy as np

from .._data.incidence import product_limit
from .._typing import Bools, Floats

_MOST_LENGTHS = 100  # a study with more distinct lengths is summarised by percentiles
_ROUNDING = 1e-9


class StayLengths(NamedTuple):
    """The Kaplan-Meier estimate of the distribution of a stay's length.

    If the longest stay had not ended, the estimate leaves some probability over. That share lasts
    for `longest`, and then for an exponential time with the mean `mean_excess`.
    """

    lengths: Floats
    chances: Floats
    longest: float
    mean_excess: float

    @classmethod
    def exponential(cls, mean: float) -> Self:
        return cls(np.empty(0), np.empty(0), 0.0, mean)

    @classmethod
    def learn(cls, lengths: Floats, has_ended: Bools) -> Self:
        """An event that began no stay has the length 0."""
        if not lengths.any():
            return cls.exponential(0.0)
        steps = product_limit(lengths, has_ended[None].astype(float))
        chances = -np.diff(steps.survival)
        times, chances = steps.times[chances > 0], chances[chances > 0]
        if len(times) > _MOST_LENGTHS:
            # Each group of neighbouring lengths is replaced by its mean, which keeps the mean.
            percentile = np.floor((np.cumsum(chances) - chances) * _MOST_LENGTHS)
            group = np.unique(percentile, return_inverse=True)[1]
            totals, chances = np.bincount(group, times * chances), np.bincount(group, chances)
            times = totals / chances
        mean_excess = lengths.sum() / max(int(has_ended.sum()), 1)
        return cls(times, chances, float(lengths.max()), float(mean_excess))

    @property
    def _rest(self) -> float:
        """The chance of outlasting the longest stay that was seen."""
        return float(np.round(1 - self.chances.sum(), 12))

    @property
    def mean(self) -> float:
        return float(self.chances @ self.lengths + self._rest * (self.longest + self.mean_excess))

    def time_spent(self, elapsed: Floats, ahead: Floats) -> Floats:
        """Return how much of the time `ahead` a stay is expected to take, after lasting `elapsed`.

        A stay that has already outlasted every other is taken to end at an exponential time.
        """
        left = self.lengths - elapsed[..., None]
        in_seen = np.clip(left, 0, ahead[..., None]) @ self.chances
        still_seen = ((left > _ROUNDING * self.lengths) | (elapsed[..., None] == 0)) @ self.chances
        certain = np.clip(self.longest - elapsed, 0, ahead)
        in_rest = certain - self.mean_excess * np.expm1((certain - ahead) / self.mean_excess)
        rest = np.where(still_seen > 0, self._rest, 1.0)
        return (in_seen + rest * in_rest) / (still_seen + rest)

    def draw(self, rng: np.random.Generator, size: int) -> Floats:
        index = np.searchsorted(np.cumsum(self.chances), rng.random(size))
        beyond = self.longest + rng.exponential(self.mean_excess, size)
        return np.where(index < len(self.lengths), np.r_[self.lengths, 0.0][index], beyond)
