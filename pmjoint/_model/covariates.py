"""What a study shows about its columns that predictions need to know."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import NEVER, Cohort, Covariate
from .._data.outcomes import Events, Outcomes
from .._formula.formula import Formula
from .._formula.time_checks import follows_time
from .._ragged import sort_keys
from .._typing import Floats
from .graph import Graph

_WIDTHS = 2  # of the study's range, by which a new value may lie beyond that range
_FEWEST_CHANGES = 5
_NEARLY_ALL = 0.95  # leaves room for slips in a table


class ColumnSummary(NamedTuple):
    """It holds no subject's covariates, so a fit that is saved without its subjects keeps it."""

    plausible: dict[str, list[float]]  # the lowest and highest value that a new subject may have
    event_driven: dict[str, str]  # covariates that record a hazard's events, each with that hazard
    scheduled: dict[str, float]  # covariates that follow the time, each with its last change's time

    @classmethod
    def learn(
        cls,
        cohort: Cohort,
        outcomes: Outcomes,
        graph: Graph,
        formulas: Iterable[Formula],
        measured: Iterable[str],
    ) -> Self:
        """`measured` are the numeric columns of the markers, and `formulas` read the covariates."""
        levels = {name: each for f in formulas for name, each in f.state["levels"].items()}
        numbers = {name: numeric_values(cohort, name)[1] for name in measured}
        for name in (name for name, each in levels.items() if each is None):
            numbers[name] = cohort.covariate(name, None).values
        plausible = {name: _plausible_range(values) for name, values in numbers.items()}
        drivers = {name: _driver(cohort, outcomes, graph, name, levels[name]) for name in levels}
        covariates = {name: cohort.covariate(name, each) for name, each in levels.items()}
        scheduled = [
            name for name in levels if not drivers[name] and follows_time(covariates[name])
        ]
        return cls(
            {name: bounds for name, bounds in plausible.items() if bounds},
            {name: hazard for name, hazard in drivers.items() if hazard},
            {name: _last_change(covariates[name]) for name in scheduled},
        )


def _last_change(covariate: Covariate) -> float:
    return float(covariate.timeline.time[covariate.changes].max())


def numeric_values(cohort: Cohort, name: str) -> tuple[pd.Index, Floats]:
    """Return the ids and the values in a marker's column, as far as they may be read."""
    visits = cohort.visits
    ids = cohort.ids[visits.subject]
    column = col.require(visits.frame, name, "visits").where(cohort.known(visits))
    return ids, col.read_numbers(column, ids)


def _plausible_range(values: Floats) -> list[float]:
    values = values[values < NEVER]
    if not len(values) or not (width := np.ptp(values)):
        return []
    # Rounding outwards keeps the two bounds from giving away two subjects' values.
    step = 10 ** np.floor(np.log10(width) - 1)
    low = np.floor((values.min() - _WIDTHS * width) / step) * step
    high = np.ceil((values.max() + _WIDTHS * width) / step) * step
    return [float(low), float(high)]


def _driver(
    cohort: Cohort, outcomes: Outcomes, graph: Graph, name: str, levels: list[object] | None
) -> str | None:
    """Name the hazard whose events a covariate records, as the number of a recurrence does.

    Such a covariate changes only at events, and it either never returns to an earlier value or
    changes at every event. One that is merely measured again at each event does neither. Or else
    it is noted at visits, and the number of events so far decides it.
    """
    covariate = cohort.covariate(name, levels)
    timeline, changes = covariate.timeline, covariate.changes
    if len(changes) < _FEWEST_CHANGES:
        return None
    # A covariate in the visits table can only change at a visit, so visits do not count.
    is_listed = np.array([bool(statuses) for statuses in graph.statuses] + [False])
    events = outcomes.events.where((is_listed & ~graph.is_absorbing)[outcomes.events.kind])
    for kind in np.unique(events.kind).tolist():
        if _follows_count(covariate, events.where(events.kind == kind)):
            return graph.hazards[graph.kind.tolist().index(kind)]
    pauses = outcomes.pauses.where(outcomes.pauses.kind >= 0)
    moments = np.r_[sort_keys(events.subject, events.time), sort_keys(pauses.subject, pauses.stop)]
    changed = sort_keys(timeline.subject[changes], timeline.time[changes])
    if np.isin(changed, moments).mean() < _NEARLY_ALL:
        return None
    kinds = np.r_[events.kind, pauses.kind][np.isin(moments, changed)]
    kind = np.bincount(kinds).argmax()
    rows = np.union1d(changes, timeline.bounds[timeline.subject[changes]])
    spells = pd.DataFrame({"subject": timeline.subject[rows], "value": covariate.values[rows]})
    never_returns = spells.duplicated().sum() <= (1 - _NEARLY_ALL) * len(changes)
    is_followed = events.time < outcomes.end[events.subject]
    at_each = (kinds == kind).sum() >= _NEARLY_ALL * (is_followed & (events.kind == kind)).sum()
    return graph.hazards[graph.kind.tolist().index(kind)] if never_returns or at_each else None


def _follows_count(covariate: Covariate, events: Events) -> bool:
    """Say if a covariate changes only after these events, to a value that their number decides."""
    timeline, keys = covariate.timeline, sort_keys(events.subject, events.time)
    count = np.searchsorted(keys, sort_keys(timeline.subject, timeline.time), "right")
    count -= np.searchsorted(events.subject, timeline.subject)
    rows = pd.DataFrame({"count": count, "value": pd.factorize(covariate.values)[0]})
    usual = rows.value_counts().reset_index(name="rows").drop_duplicates("count")
    is_usual = rows["value"] == rows["count"].map(usual.set_index("count")["value"])
    is_after_event = count[covariate.changes] > count[covariate.changes - 1]
    return bool(min(is_after_event.mean(), *is_usual.groupby(count > 0).mean()) >= _NEARLY_ALL)
