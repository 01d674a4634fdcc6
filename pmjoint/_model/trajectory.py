"""A marker's design rows as a function of time, which associations act on."""

from dataclasses import dataclass

import numpy as np

from .._data.cohort import Cohort
from .._errors import SpecificationError
from .._formula.breaks import find_breaks
from .._quadrature.time import time_rule
from .._ragged import sort_keys, split_keys
from .._terms.associations import ASSOCIATIONS, Link
from .._typing import Floats, Ints
from .predictor import Predictor
from .serial import accumulate

_MOST_HALF_LIVES = 400  # in the longest follow-up


@dataclass(frozen=True)
class Trajectory:
    marker: Predictor
    cohort: Cohort
    horizon: float

    def rows(self, link: Link, subject: Ints, time: Floats) -> Floats:
        """Return the rows [X, Z] whose product with [beta, b] is an association's value."""
        rows = ASSOCIATIONS[link.kind].rows
        assert rows is not None
        return rows(self, subject, np.maximum(time - link.lag, 0), **dict(link.options))

    def at(self, subject: Ints, time: Floats, covariates_at: Floats) -> Floats:
        return self.marker.design(self.cohort, subject, time, covariates_at)

    def integral(self, subject: Ints, time: Floats, decay: float = 0.0) -> Floats:
        """Integrate from 0, with a weight that falls at the rate `decay` into the past."""
        half_lives = decay * max(self.horizon, time.max(initial=0)) / np.log(2)
        if half_lives > _MOST_HALF_LIVES:
            raise SpecificationError(
                "That half-life is too short to differ from value(). Use that."
            )
        # Each subject's times cut the axis into stretches, which are integrated once and summed.
        keys, index = np.unique(sort_keys(subject, time), return_inverse=True)
        owner, end = split_keys(keys)
        is_first = np.diff(owner, prepend=-1) != 0
        start = np.where(is_first, 0.0, np.roll(end, 1))
        parts = [(part, 0.0) for part in self.marker.parts]
        breaks = find_breaks(self.cohort, parts, self.horizon, True, [])
        if decay:
            breaks = breaks._replace(knots=np.arange(2, half_lives, 2) * np.log(2) / decay)
        stretch, t, weight = time_rule(owner, start, end, breaks, 15, self.horizon)
        weight = weight * np.exp(-decay * (end[stretch] - t))
        rows = self.at(owner[stretch], t, t) * weight[:, None]
        sums = np.stack([np.bincount(stretch, column, len(keys)) for column in rows.T], axis=1)
        kept = np.exp(-decay * (end - start)) * ~is_first
        longest = int(np.bincount(owner).max(initial=0))
        return np.stack([accumulate(np, kept, each, longest) for each in sums.T], axis=1)[index]
