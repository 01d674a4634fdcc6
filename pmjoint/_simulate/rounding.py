"""Rounds simulated times as the study's are, such as to whole days or months."""

from typing import NamedTuple, Self

import numpy as np

from .._data.outcomes import Events, Outcomes, Pauses
from .._model.graph import Graph
from .._ragged import sort_keys
from .._typing import Bools, Floats
from .times import in_turn

UP, NEAREST, DOWN = 1.0, 0.5, 0.0  # what is added to a time, in units, before its fraction is cut

_DAYS = np.array([1, 7, 30, 365.25 / 12, 365, 365.25])
_USUAL_UNITS = np.r_[(_DAYS[:, None] / _DAYS).ravel(), 0.1, 0.01]
_SLACK = 0.05  # of a unit, since a month may be written as 0.08 years
_NEARLY_ALL = 0.9  # leaves room for ties that were broken by hand
_FEWEST = 10  # times; as many unrounded ones pass for a given unit 1 time in 100 million


def _unit(times: Floats) -> float:
    """Find the largest unit of which nearly all the times are multiples, or else 0."""
    if len(times) < _FEWEST:
        return 0.0
    gaps = np.diff(np.unique(np.r_[0, times]))
    gaps = gaps[gaps > 1e-6 * times.max()]
    own = [float(f"{gap:.12g}") for gap in np.quantile(gaps, [0, 0.5], method="lower")]
    fitting = []
    for unit in [*_USUAL_UNITS, *own]:
        error = np.abs(times / unit - np.maximum(np.round(times / unit), 1))
        if (error < _SLACK).mean() >= _NEARLY_ALL:
            fitting.append((unit, np.median(error)))
    largest = max((unit for unit, _ in fitting), default=0.0)
    # Close units, such as 1/365 and 1/365.25 of a year, may both fit.
    close = [(error, unit) for unit, error in fitting if unit > 0.9 * largest]
    return float(min(close, default=(0, 0.0))[1])


class Rounding(NamedTuple):
    units: Floats  # by kind of event, with the unknown one last; 0 if its times are not rounded
    from_entry: bool

    @classmethod
    def learn(cls, graph: Graph, outcomes: Outcomes) -> Self:
        events, entry = outcomes.events, outcomes.entry[outcomes.events.subject]
        is_exact = (events.after == events.time) & (events.time > entry)
        kind, options = events.kind[is_exact], []
        for from_entry in (False, True) if entry.any() else (False,):
            times = (events.time - from_entry * entry)[is_exact]
            by_kind = [times[kind == each] for each in range(len(graph.statuses) + 1)]
            pooled = _unit(times)
            units = [_unit(own) if len(own) >= _FEWEST else pooled for own in by_kind]
            options.append(cls(np.array(units), from_entry))
        return max(options, key=lambda option: option.units.sum())

    def apply(
        self, graph: Graph, true: Outcomes, censoring: Floats, is_exact: Bools, direction: float
    ) -> tuple[Outcomes, Bools]:
        """Round the events that are marked `is_exact`. Also mark those that are kept.

        An event that would fall on or before the one that it follows moves on to the next unit.
        It is lost if that is after the end of follow-up.
        """
        events, subject = true.events, true.events.subject
        is_new = events.time > true.entry[subject]
        unit = np.where(is_exact & is_new, self.units[events.kind], 0.0)
        if not unit.any():
            return true, np.ones(len(unit), bool)
        origin = self.from_entry * true.entry[subject]

        def cut(times: Floats, add: float, at: slice | np.ndarray = slice(None)) -> Floats:
            size = np.where(unit[at] > 0, unit[at], 1)
            whole = origin[at] + size * np.floor((times - origin[at]) / size + add)
            return np.where(unit[at] > 0, whole, times)

        starts = sort_keys(true.pauses.subject, true.pauses.start)
        begins = np.searchsorted(sort_keys(subject, events.time), starts)
        stay = np.zeros(len(unit))
        stay[begins] = true.pauses.stop - true.pauses.start
        stay = np.where(unit > 0, cut(origin + stay, NEAREST) - origin, stay)
        time = cut(events.time, direction)

        def keep_in_order(chosen: Bools, end: Floats) -> None:
            free = true.entry.copy()
            for at in in_turn(subject, chosen & is_new):
                earliest = cut(free[subject[at]], UP + _SLACK, at)
                time[at] = np.maximum(np.minimum(time[at], end[subject[at]]), earliest)
                free[subject[at]] = time[at] + stay[at]

        moves, ends = graph.changes_state[events.kind], graph.is_absorbing[events.kind]
        keep_in_order(moves, censoring)
        # A subject's first transition follows no other, so it is never lost.
        is_lost = moves & (time > censoring[subject] + _SLACK * unit)
        is_lost[next(in_turn(subject, moves & is_new), [])] = False
        time[moves] = np.minimum(time[moves], censoring[subject[moves]])
        end, cause = true.end.copy(), true.cause.copy()
        end[subject[ends]], cause[subject[ends & is_lost]] = time[ends], -1
        is_visit = np.array([not labels for labels in graph.statuses])[events.kind]
        keep_in_order(~moves & ~is_visit, end)
        for kind in np.unique(events.kind[is_visit]):
            keep_in_order(events.kind == kind, end)
        is_kept = ~is_lost & (time <= end[subject] + _SLACK * unit)
        time = np.minimum(time, end[subject])
        pauses = Pauses(subject, time, time + stay, events.kind).where(is_kept & (stay > 0))
        rounded = Events(subject, np.where(is_new, time, events.after), time, events.kind)
        return Outcomes(true.entry, end, end, cause, rounded.where(is_kept), pauses), is_kept
