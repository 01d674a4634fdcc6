"""Kaplan-Meier and Aalen-Johansen estimates."""

from typing import NamedTuple

import numpy as np

from .._typing import Floats


class Steps(NamedTuple):
    times: Floats
    hazards: Floats  # (causes, times)

    @property
    def survival(self) -> Floats:
        """Survival before the first time, and then after each."""
        return np.cumprod(np.r_[1.0, 1 - self.hazards.sum(axis=0)])

    def cumulative_hazard(self, times: Floats) -> Floats:
        """Return each cause's Nelson-Aalen estimate, shape (causes, times)."""
        return self._at(np.cumsum(self.hazards, axis=1), times)

    def incidence(self, times: Floats) -> Floats:
        """Return each cause's cumulative incidence, shape (causes, times)."""
        return self._at(np.cumsum(self.hazards * self.survival[:-1], axis=1), times)

    def _at(self, totals: Floats, times: Floats) -> Floats:
        return np.pad(totals, ((0, 0), (1, 0)))[:, np.searchsorted(self.times, times, "right")]


def product_limit(end: Floats, events: Floats, entry: Floats | None = None) -> Steps:
    """Estimate the hazards from `events`, shape (causes, subjects), which marks how each ended."""
    times, index, counts = np.unique(end, return_inverse=True, return_counts=True)
    at_risk = np.cumsum(counts[::-1])[::-1]
    if entry is not None:
        at_risk -= len(entry) - np.searchsorted(np.sort(entry), times)
    totals = np.array([np.bincount(index, row, len(times)) for row in events])
    return Steps(times, totals / np.maximum(at_risk, 1))
