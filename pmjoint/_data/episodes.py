"""Time at risk, as rows. One outcome, delayed entry, recurrences and states are all such rows."""

from typing import NamedTuple, Self

import numpy as np

from .._typing import Bools, Floats, Ints


class Episodes(NamedTuple):
    """Stretches (start, stop] at risk of the hazards of one risk set, sorted by history."""

    history: Ints
    start: Floats
    stop: Floats
    origin: Floats  # the time from which the baselines' clock runs
    counts: Floats  # (episodes, any): the events so far that the hazards read
    event: Ints  # the hazard whose event comes at `stop`, or -1

    def where(self, chosen: Bools | Ints) -> Self:
        return type(self)._make(column[chosen] for column in self)

    def joined(self, across_events: bool = False) -> Self:
        """Join each episode to the next, wherever nothing changes between them."""
        goes_on = (
            (self.history[:-1] == self.history[1:])
            & (self.stop[:-1] == self.start[1:])
            & (self.origin[:-1] == self.origin[1:])
            & (self.counts[:-1] == self.counts[1:]).all(axis=1)
            & (across_events | (self.event[:-1] < 0))
        )
        if not goes_on.any():
            return self
        return self.where(np.r_[~goes_on, True])._replace(start=self.start[np.r_[True, ~goes_on]])
