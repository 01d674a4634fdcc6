"""Draws as a value: a fit, a pool and a stack are each some draws of one or more models."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._errors import check_count
from .._model.design import Design
from .._typing import Floats
from .posterior import Posterior

_MOST_DRAWS = 10**6
_ENOUGH_FOR_WEIGHTS = 2000


class Part(NamedTuple):
    """One model's share of the draws, each of which counts alike."""

    posterior: Posterior
    draws: Floats  # (draws, parameters)

    @property
    def design(self) -> Design:
        return self.posterior.model.design


def take_draws(posteriors: Sequence[Posterior], weights: Floats, count: int) -> list[Part]:
    """Take `count` evenly spaced draws in all, shared out by the `weights`.

    A lone posterior that has fewer gives all that it has. In a mixture, one that has too few for
    its share repeats them.
    """
    check_count("draws", count, 1, _MOST_DRAWS)
    if len(posteriors) == 1:
        return [Part(posteriors[0], posteriors[0].draws(count))]
    counts, parts = np.diff(np.round(np.r_[0, np.cumsum(weights)] * count)).astype(int), []
    for posterior, share in zip(posteriors, counts.tolist(), strict=True):
        if share:
            draws = posterior.draws(share)
            parts.append(Part(posterior, draws[np.arange(share) * len(draws) // share]))
    return parts


def shares(parts: Sequence[Part]) -> Floats:
    counts = np.array([len(part.draws) for part in parts])
    return counts / counts.sum()


def all_draws(posteriors: Sequence[Posterior]) -> int:
    """Return a count of draws that leaves none out, and that keeps the weights of several."""
    size = sum(each.params[..., 0].size for each in posteriors)
    return min(size if len(posteriors) == 1 else max(size, _ENOUGH_FOR_WEIGHTS), _MOST_DRAWS)
