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
    mode = search(setting, space, tolerance, cores)
    while True:
        around = list(map(Whitening(mode, space).x, (*z, *-z))) if pairs else [mode.x]
        points, jacobian = [space.at(x).params for x in around], space.jacobian(mode.x)
        finer = accuracy.choose(setting, points, jacobian @ mode.covariance @ jacobian.T, cores)
        if finer == setting:
            return setting, mode
        setting, mode = finer, search(finer, space, tolerance, cores, mode)
