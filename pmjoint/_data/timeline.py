"""A table in order of subject and time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from .._ragged import sort_keys
from .._typing import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Timeline:
    """A table sorted by subject and time. Each row holds from its time until the next."""

    frame: pd.DataFrame
    subject: Ints
    time: Floats
    size: int  # subjects, with or without rows

    @classmethod
    def sort(cls, frame: pd.DataFrame, subject: Ints, time: Floats, size: int) -> Self:
        order = np.argsort(sort_keys(subject, time), kind="stable")
        return cls(frame.take(order).reset_index(drop=True), subject[order], time[order], size)

    def where(self, chosen: Bools) -> Self:
        """Keep the chosen rows."""
        if chosen.all():
            return self
        frame = self.frame[chosen].reset_index(drop=True)
        return type(self)(frame, self.subject[chosen], self.time[chosen], self.size)

    @cached_property
    def bounds(self) -> Ints:
        """Subject i has the rows from bounds[i] to bounds[i + 1]."""
        return np.searchsorted(self.subject, np.arange(self.size + 1))

    @cached_property
    def _keys(self) -> Any:
        return sort_keys(self.subject, self.time)

    def rows_at(self, subject: Ints, time: Floats, just_before: bool) -> Ints:
        """Find the row in force at each time. A subject's first row also covers earlier times."""
        after = np.searchsorted(
            self._keys, sort_keys(subject, time), "left" if just_before else "right"
        )
        return np.maximum(after - 1, self.bounds[subject])

    def filled(self) -> pd.DataFrame:
        """Fill each empty cell from the subject's rows: at that time, else before, else after."""
        at_once = self.frame.groupby([self.subject, self.time]).transform("first")
        frame = self.frame.mask(self.frame.isna(), at_once)
        return frame.groupby(self.subject).ffill().groupby(self.subject).bfill()

    def changed(self, values: Any) -> Bools:
        """Mark the rows whose value differs from the subject's row before."""
        codes = pd.factorize(values)[0]
        return (np.diff(codes, prepend=-2) != 0) & (np.diff(self.subject, prepend=-1) == 0)
