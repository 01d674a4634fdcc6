"""What happened to each subject, with each status turned into a kind of event."""

from typing import Any, NamedTuple, Self

import numpy as np

from .._ragged import unit_rows
from .._typing import Bools, Floats, Ints


class Events(NamedTuple):
    """Events by subject, in the order in which they happened."""

    subject: Ints
    after: Floats  # an event lies in (after, time], or is at that time if the two are equal
    time: Floats
    kind: Ints  # the number of kinds, if its cause is unknown

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, np.intp), np.empty(0), np.empty(0), np.empty(0, np.intp))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Put lists together. Each subject's events keep their order, list after list."""
        joined = cls(*map(np.concatenate, zip(cls.none(), *parts, strict=True)))
        return joined.where(np.argsort(joined.subject, kind="stable"))

    def where(self, chosen: Bools | Ints) -> Self:
        return type(self)._make(column[chosen] for column in self)


class Pauses(NamedTuple):
    """Stretches (start, stop] in which a subject is at risk of no recurrence, by subject."""

    subject: Ints
    start: Floats
    stop: Floats
    kind: Ints  # of the recurrent event that began it, or -1

    @classmethod
    def none(cls) -> Self:
        return cls(*Events.none())

    def where(self, chosen: Bools | Ints) -> Self:
        return type(self)._make(column[chosen] for column in self)


class Outcomes(NamedTuple):
    """Each subject's follow-up. Events up to entry only say how the subject entered."""

    entry: Floats
    end: Floats
    seen: Floats  # after this time, a transition may have gone unseen
    cause: Ints  # the kind of event that ended follow-up, or -1 if it was censored
    events: Events
    pauses: Pauses

    @classmethod
    def uneventful(cls, entry: Floats, end: Floats) -> Self:
        return cls(entry, end, end, np.full(len(end), -1), Events.none(), Pauses.none())

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Put one run of subjects after another."""
        firsts = np.cumsum([0, *(len(part.end) for part in parts)])

        def stacked(lists: list[Any]) -> Any:
            moved = [x._replace(subject=x.subject + n) for x, n in zip(lists, firsts, strict=False)]
            return type(lists[0])(*map(np.concatenate, zip(*moved, strict=True)))

        *by_subject, events, pauses = map(list, zip(*parts, strict=True))
        return cls._make([*map(np.concatenate, by_subject), stacked(events), stacked(pauses)])

    def take(self, subject: Ints) -> Self:
        """Copy these subjects' outcomes, and number them from 0."""
        unit, row = unit_rows(self.events.subject, subject)
        events = self.events.where(row)._replace(subject=unit)
        unit, row = unit_rows(self.pauses.subject, subject)
        pauses = self.pauses.where(row)._replace(subject=unit)
        by_subject = (column[subject] for column in (self.entry, self.end, self.seen, self.cause))
        return type(self)._make([*by_subject, events, pauses])

    def until(self, time: Floats) -> Self:
        """Return what was known at a time, by which nobody's follow-up had ended."""
        return type(self)(
            np.minimum(self.entry, time),
            time,
            time,
            np.full(len(time), -1),
            self.events.where(self.events.time <= time[self.events.subject]),
            self.pauses.where(self.pauses.start <= time[self.pauses.subject]),
        )
