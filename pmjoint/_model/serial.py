"""Residuals whose correlation is exp(-gap / range). `xp` is NumPy or PyTensor.

Each is the last times that correlation, plus an independent innovation. A subject's first gap is
endless. The kernel has the same step in `gaussian._decorrelate`.
"""

from typing import Any

import numpy as np

from .._typing import Floats

ENDLESS = 1e100


def longest_run(gaps: Floats) -> int:
    """Count the most values that any subject has."""
    return int(np.diff(np.flatnonzero(np.r_[gaps, ENDLESS] == ENDLESS)).max(initial=0))


def innovation(xp: Any, gaps: Any, sigma: Any, length: Any) -> tuple[Any, Any]:
    """Return the correlation with the residual before, and the sd of what is new."""
    rho = xp.exp(-gaps / length)
    return rho, sigma * xp.sqrt(1 - rho**2)


def accumulate(xp: Any, rho: Any, innovations: Any, longest: int) -> Any:
    """Solve r[j] = rho[j] r[j - 1] + innovations[j], for runs of at most `longest` values."""
    reach = 1
    while reach < longest:
        # Each pass doubles how far back a residual has looked.
        innovations = innovations + rho * xp.roll(innovations, reach)
        rho, reach = rho * xp.roll(rho, reach), 2 * reach
    return innovations
