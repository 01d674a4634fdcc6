"""A marker's design rows as a function of time, which associations act on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._data.cohort import Cohort
from .._formula.breaks import find_breaks
from .._quadrature.time import time_rule
from .._ragged import sort_keys, split_keys
from .._terms.associations import ASSOCIATIONS, Link
from .._typing import Floats, Ints
from .marker import MarkerModel


@dataclass(frozen=True)
class Trajectory:
    marker: MarkerModel
    cohort: Cohort
    horizon: float

    def rows(self, link: Link, subject: Ints, time: Floats) -> Floats:
        """Return the rows [X, Z] whose product with [beta, b] is an association's value."""
        rows = ASSOCIATIONS[link.kind].rows
        assert rows is not None
        return rows(self, subject, np.maximum(time - link.lag, 0))

    def at(self, subject: Ints, time: Floats, covariates_at: Floats) -> Floats:
        return self.marker.design(self.cohort, subject, time, covariates_at)

    def integral(self, subject: Ints, time: Floats) -> Floats:
        # Each subject's times cut the axis into stretches, which are integrated once and summed.
        keys, index = np.unique(sort_keys(subject, time), return_inverse=True)
        owner, end = split_keys(keys)
        is_first = np.diff(owner, prepend=-1) != 0
        start = np.where(is_first, 0.0, np.roll(end, 1))
        parts = [(part, 0.0) for part in self.marker.parts]
        breaks = find_breaks(self.cohort, parts, self.horizon, True, [])
        stretch, t, weight = time_rule(owner, start, end, breaks, 15, self.horizon)
        rows = self.at(owner[stretch], t, t) * weight[:, None]
        sums = np.stack([np.bincount(stretch, column, len(keys)) for column in rows.T], axis=1)
        return pd.DataFrame(sums).groupby(owner).cumsum().to_numpy()[index]
