"""R-hat and effective sample sizes, from ArviZ, and what they say of a fit."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .._errors import few
from .._typing import Floats, Ints

MAX_RHAT = 1.01
ENOUGH_ESS = 400
AIMED_ESS = 1000  # for all but the baselines' coefficients


def evenly_spaced(count: int, most: int) -> Ints:
    """Return the positions of at most `most` among `count` draws."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int)


def thinned(params: Floats, draws: int) -> Floats:
    """Take evenly spaced draws from all chains, shape (draws, parameters)."""
    flat = params.reshape(-1, params.shape[-1])
    return flat[evenly_spaced(len(flat), draws)]


def standardised(draws: Floats) -> Floats:
    """Centre and scale each column. A fixed parameter's is 0."""
    sd = np.where(np.ptp(draws, axis=0) > 0, draws.std(axis=0), np.inf)
    return (draws - draws.mean(axis=0)) / sd


class Diagnostics(NamedTuple):
    rows: Sequence[str]
    rhat: Floats
    ess: Floats
    divergences: int

    @classmethod
    def of(cls, params: Floats, rows: Sequence[str], divergences: int) -> Self:
        """Diagnose draws of shape (chains, draws, parameters)."""
        from arviz_stats.base import array_stats

        chains, draws, size = params.shape
        if draws < 8:
            return cls(rows, np.full(size, np.nan), np.zeros(size), divergences)
        # ArviZ wants two chains for R-hat, and a lone chain's halves serve.
        halves = params if chains > 1 else params[0, : draws // 2 * 2].reshape(2, -1, size)
        with np.errstate(all="ignore"):
            rhat = array_stats.rhat(halves, chain_axis=0, draw_axis=1)
            ess = array_stats.ess(params, chain_axis=0, draw_axis=1)
        # What never moves while the rest does was fixed.
        is_fixed = np.ptp(params, axis=(0, 1)) == 0
        is_fixed &= not is_fixed.all()
        return cls(
            rows, np.where(is_fixed, 1.0, rhat), np.where(is_fixed, np.inf, ess), divergences
        )

    def shortfall(self, baselines: Ints) -> float:
        """Return the factor by which the draws are too few, given the `baselines`' positions."""
        aim = np.full(len(self.rows), AIMED_ESS)
        aim[baselines] = ENOUGH_ESS
        by_rhat = (np.max(self.rhat) - 1) / (MAX_RHAT - 1)
        return float(np.nan_to_num(max(np.max(aim / np.maximum(self.ess, 1)), by_rhat), nan=2.0))

    @property
    def problems(self) -> list[str]:
        rows, found = np.array(self.rows, object), []
        if np.any(high := self.rhat > MAX_RHAT):
            found.append(
                f"R-hat is above {MAX_RHAT} for {few(rows[high], 3)} (up to "
                f"{np.nanmax(self.rhat):.3f}), so the chains disagree. Draw more: `fit.extend()`."
            )
        if np.any(low := ~(self.ess >= ENOUGH_ESS)):
            found.append(
                f"The effective sample size is below {ENOUGH_ESS} for {few(rows[low], 3)} (down to "
                f"{np.min(self.ess):.0f}), so the summaries are noisy. Draw more: `fit.extend()`."
            )
        if self.divergences:
            found.append(
                f"There were {self.divergences} divergences, so the posterior may be incomplete. "
                "Raise `target_accept`, tighten the priors or simplify the model."
            )
        return found
