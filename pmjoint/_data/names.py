"""The roles of a study's columns, and how they are to be read."""

from dataclasses import dataclass
from typing import Any

from .._errors import SpecificationError, choose, few
from . import columns as col

# These stand in for the names that a study of markers alone does not give. No table has them.
NO_FOLLOW_UP, NO_STATUS = "(no follow-up)", "(no status)"


@dataclass(frozen=True)
class Names:
    """What a study's columns and status labels are called."""

    id: str
    time: str
    follow_up: str
    status: str
    censored: tuple[Any, ...]
    unknown: tuple[Any, ...] = ()
    entry: str | None = None
    event_after: str | None = None
    start: str | None = None
    origin: str | None = None
    unit: str | None = None
    early_visits: str | None = None
    late_visits: str | None = None
    resume: str | None = None
    last_seen: str | None = None

    def __post_init__(self) -> None:
        for option in ("early_visits", "late_visits"):
            if (choice := getattr(self, option)) is not None:
                choose(dict.fromkeys(["keep", "drop"]), choice, f"`{option}=`")
        if self.unit is not None:
            choose(col.DAYS, self.unit, "unit")
        elif self.origin is not None:
            raise SpecificationError("`origin=` needs `unit=` too, such as 'years'.")
        if self.last_seen is not None and self.event_after is None:
            raise SpecificationError("`last_seen=` is for transitions that have `event_after=`.")
        if both := set(self.censored) & set(self.unknown):
            raise SpecificationError(f"{few(both)} cannot mean both censored and unknown.")

    @property
    def has_outcomes(self) -> bool:
        """Whether the study says how follow-up ended, as hazards need."""
        return self.follow_up != NO_FOLLOW_UP

    @property
    def columns(self) -> set[str]:
        """The columns that have a role."""
        optional = (
            self.entry,
            self.event_after,
            self.start,
            self.origin,
            self.resume,
            self.last_seen,
        )
        return {self.id, self.time, self.follow_up, self.status, *filter(None, optional)}
