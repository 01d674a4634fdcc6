"""Finds the mode and the integration together, since each depends on the other."""

from functools import partial

import numpy as np

from . import accuracy
from .accuracy import Setting
from .mode import Mode, Whitening, find_mode
from .space import Space


def search(
    setting: Setting, space: Space, tolerance: float, cores: int, start: Mode | None = None
) -> Mode:
    density = space.posterior(partial(setting.likelihood.gradient, rule=setting.rule, cores=cores))
    return find_mode(density, space, len(setting.likelihoods.records.cohort), tolerance, start)


def settle(
    setting: Setting, space: Space, tolerance: float, pairs: int, cores: int
) -> tuple[Setting, Mode]:
    """Refine a setting until it is right at `pairs` of draws around the mode, or at the mode."""
    z = np.random.default_rng(0).standard_normal((pairs, space.size))
    mode, has_moved = None, True
    while has_moved or mode is None:
        mode = search(setting, space, tolerance, cores, mode)
        around = list(map(Whitening(mode, space).x, (*z, *-z))) if pairs else [mode.x]
        jacobian = space.jacobian(mode.x)
        points, covariance = (
            [space.at(x).params for x in around],
            jacobian @ mode.covariance @ jacobian.T,
        )
        setting, has_moved = accuracy.choose(setting, points, covariance, cores)
    return setting, mode
