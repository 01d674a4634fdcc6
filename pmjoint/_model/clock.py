"""When a study's subjects were observed, and whom the random effects describe."""

from typing import NamedTuple, Self

import numpy as np

from .._typing import Floats

POPULATIONS = ("entrants", "origin")
_EARLY = 0.02  # of the longest follow-up; a study with an entry by then is observed from 0


class Clock(NamedTuple):
    """With delayed entry, b is N(0, D) among the "entrants", or at the "origin" of time."""

    population: str
    first_entry: float
    horizon: float  # the latest end of follow-up
    typical: float  # the mean end of follow-up
    duration: float  # the mean time from entry to that end

    @classmethod
    def learn(cls, population: str, entry: Floats, end: Floats) -> Self:
        first = entry.min() if entry.min() > _EARLY * end.max() else 0.0
        return cls(population, *map(float, (first, end.max(), end.mean(), (end - entry).mean())))

    def exposed_from(self, entry: Floats) -> Floats:
        """Return the time from which each subject's hazards run."""
        return entry if self.population == "entrants" else np.zeros_like(entry)

    @property
    def is_delayed(self) -> bool:
        return self.duration < self.typical

    @property
    def start(self) -> float:
        """The earliest time at which a hazard runs."""
        return self.first_entry if self.population == "entrants" else 0.0
