"""Simulates markers and events from a model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.study import StudyData
from .._errors import SpecificationError
from .._formula.language import invert
from .._inference.bound import BoundModel
from .._model import slots
from .._model.marker import MarkerModel
from .._model.records import Records
from .._model.rows import Rows, factors
from .._ragged import sort_keys, split_keys, unit_rows
from .._threads import split
from .._typing import Floats, Ints, Seed
from . import schedule
from .schedule import Schedule

_TIME_NODES = 40
_RUN = 4096  # subjects whose rows are held at once
_ENTRY_TRIES = 300


class Simulated(NamedTuple):
    after: Floats
    end: Floats
    cause: Ints
    values: dict[str, tuple[Ints, Floats]]  # each marker's visits, and its values at them


class Simulator:
    """Holds the rows of a run of subjects, so that each further simulation is cheap."""

    def __init__(self, records: Records, plan: Schedule, run: range) -> None:
        self._design = design = records.design
        cohort, subject = plan.cohort, np.array(run)
        self._entry, self._censoring = plan.entry[subject], plan.censoring[subject]
        breaks = design.breaks(cohort, _TIME_NODES)
        start = design.clock.exposed_from(self._entry)
        self._before = design.exposure(cohort, subject, start, self._entry, breaks, _TIME_NODES)
        self._at_risk = design.exposure(
            cohort, subject, self._entry, self._censoring, breaks, _TIME_NODES
        )
        planned = np.arange(*cohort.visits.bounds[[run.start, run.stop]])
        owner, time = cohort.visits.subject[planned], cohort.visits.time[planned]
        self._planned = sort_keys(owner - run.start, time)
        self._markers: dict[str, tuple[Any, ...]] = {}
        for name, marker in design.markers.items():
            chosen = plan.measured[name][planned] & (time <= plan.censoring[owner])
            visit, who, when = planned[chosen], owner[chosen], time[chosen]
            rows = marker.trajectory(cohort, who, when).take(slice(None), who - run.start)
            options = [marker.option(option, cohort, visit) for option in ("trials", "offset")]
            self._markers[name] = visit, when, rows, *options, marker.gaps(cohort, who, when)
        # Events go unlabelled, or are found only at a visit, as often as in the study.
        _, after, end, cause = records.outcomes
        events = max(int((cause >= 0).sum()), 1)
        self._unknown = (cause == len(design.causes)).sum() / events
        self._interval_censored = (after < end).sum() / events

    def _effects(self, params: Floats, rng: np.random.Generator) -> Floats:
        """Draw b among those who survive to enter, by rejection."""
        effects = self._design.effects.sample(rng, params, len(self._entry))
        pending, values = np.unique(self._before[0].unit), factors(params)
        if not len(pending):
            return effects
        linear = [_at_parameters(rows, values, effects.shape[1]) for rows in self._before]
        least = np.full(len(effects), np.inf)
        for _ in range(_ENTRY_TRIES):
            proposal = self._design.effects.sample(rng, params, len(pending))
            unit, row = unit_rows(self._before[0].unit, pending)
            rates = sum(
                np.exp(offset[row] + (loadings[row] * proposal[unit]).sum(axis=1))
                for offset, loadings in linear
            )
            hazard = np.bincount(unit, rates, len(pending))
            accepted = hazard < rng.exponential(size=len(pending))
            # If entry is all but impossible, the likeliest proposal stands.
            better = accepted | (hazard < least[pending])
            effects[pending[better]], least[pending[better]] = proposal[better], hazard[better]
            pending = pending[~accepted]
            if not len(pending):
                break
        return effects

    def _events(
        self, params: Floats, effects: Floats, rng: np.random.Generator
    ) -> tuple[Floats, Ints]:
        """Draw event times. Each node stands for a stretch as long as its weight."""
        values, unit, size = factors(params), self._at_risk[0].unit, len(effects)
        width = self._at_risk[0].slot(slots.WEIGHT, values)
        rates = np.exp(np.minimum([rows.predictor(values, effects) for rows in self._at_risk], 600))
        # Waiting times have no memory, so each stretch can draw its own.
        wait = rng.exponential(size=len(unit)) / (rates.sum(axis=0) + 1e-300)
        hits = np.flatnonzero(wait < width)
        first = hits[np.diff(unit[hits], prepend=-1) != 0]
        elapsed = np.cumsum(width) - width
        start = elapsed[first] - elapsed[np.searchsorted(unit, unit[first])]
        end, cause, who = self._censoring.copy(), np.full(size, -1), unit[first]
        time = self._entry[who] + np.maximum(start, 0) + wait[first]
        end[who] = np.clip(time, np.nextafter(self._entry[who] + 1e-100, np.inf), end[who])
        shares = np.cumsum(rates[:, first], axis=0)
        cause[who] = (shares < rng.random(len(who)) * shares[-1]).sum(axis=0)
        return end, cause

    def draw(self, params: Floats, rng: np.random.Generator) -> Simulated:
        with np.errstate(over="ignore"):
            effects = self._effects(params, rng)
            end, cause = self._events(params, effects, rng)
            values = {}
            for name, (visit, time, rows, n, offset, gaps) in self._markers.items():
                u = rows.predictor(factors(params), effects) + offset
                y = self._design.markers[name].draw(rng, params, u, n, gaps)
                seen = time <= end[rows.unit]
                values[name] = visit[seen], y[seen]
        return Simulated(*self._as_recorded(end, cause, rng), values)

    def _as_recorded(
        self, end: Floats, cause: Ints, rng: np.random.Generator
    ) -> tuple[Floats, Floats, Ints]:
        """Hide some causes, and move some events to the next visit."""
        cause[(cause >= 0) & (rng.random(len(end)) < self._unknown)] = len(self._design.causes)
        after = end.copy()
        who = np.flatnonzero((cause >= 0) & (rng.random(len(end)) < self._interval_censored))
        owner, time = split_keys(np.r_[-1, self._planned, -1])
        following = np.searchsorted(self._planned, sort_keys(who, end[who])) + 1
        before = np.where(owner[following - 1] == who, time[following - 1], 0)
        later = np.where(owner[following] == who, time[following], np.inf)
        after[who], end[who] = (
            np.maximum(before, self._entry[who]),
            np.minimum(later, self._censoring[who]),
        )
        return after, end, cause


def _at_parameters(rows: Rows, values: Floats, q: int) -> tuple[Floats, Floats]:
    """Return exposure rows' offsets, with their log weights added, and loadings (rows, q)."""
    loadings = np.stack([rows.slot(slots.LOADING + d, values) for d in range(q)], axis=1)
    return rows.slot(slots.OFFSET, values) + np.log(rows.slot(slots.WEIGHT, values)), loadings


def runs(plan: Schedule) -> list[range]:
    return split(len(plan.cohort), -(-len(plan.cohort) // _RUN))


def simulate(
    model: BoundModel, params: Floats, subjects: Any, visits: Any, censoring: Any, seed: Seed
) -> StudyData:
    rng, records, design = np.random.default_rng(seed), model.records, model.design
    plan = schedule.plan(design, model.study, records.outcomes, rng, subjects, visits, censoring)
    parts = [Simulator(records, plan, run).draw(params, rng) for run in runs(plan)]
    after, end, cause = (np.concatenate([part[i] for part in parts]) for i in range(3))
    cohort, names = plan.cohort, plan.cohort.names

    frame, owner = cohort.visits.frame.copy(), cohort.visits.subject
    targets = [c for marker in design.markers.values() for c in marker.response.columns]
    if len(set(targets)) != len(design.markers) or len(targets) != len(design.markers):
        raise SpecificationError("To simulate, each marker's response must be a column of its own.")
    for (name, marker), target in zip(design.markers.items(), targets, strict=True):
        visit = np.concatenate([part.values[name][0] for part in parts])
        y = np.concatenate([part.values[name][1] for part in parts])
        frame[target] = pd.Series(_raw(marker, y, *marker.limits(cohort, visit)), visit)
    # A subject with covariates in the visits needs one row, however early the event.
    has_covariates = bool(design.columns & set(frame) - {names.id, names.time, *targets})
    kept = (cohort.visits.time <= end[owner]) | ((np.diff(owner, prepend=-1) != 0) & has_covariates)
    frame[names.time] = np.minimum(cohort.visits.time, end[owner])

    table, owner, start = cohort.subjects.frame, cohort.subjects.subject, cohort.subjects.time
    stop = np.minimum(
        np.where(np.diff(owner, append=-1) == 0, np.roll(start, -1), np.inf), end[owner]
    )
    labels = [(spec.status or (name,))[0] for name, spec in design.specification.hazards.items()]
    if not names.censored:
        names = replace(names, censored=("censored",))
    status = np.array([*labels, *names.unknown[:1], names.censored[0]], object)
    outcome = {
        names.follow_up: stop,
        names.status: status[np.where(stop < end[owner], -1, cause[owner])],
    }
    if names.entry is not None:
        outcome[names.entry] = plan.entry[owner]
    if names.event_after is not None:
        outcome[names.event_after] = np.where(after < end, after, np.nan)[owner]
    return StudyData(frame[kept], table.assign(**outcome)[start < end[owner]], names)


def _raw(marker: MarkerModel, y: Floats, lower: Floats, upper: Floats) -> Any:
    """Turn values of the response into values of its column."""
    if marker.categories is not None:
        return pd.Categorical.from_codes(y.astype(int), pd.Index(marker.categories), ordered=True)
    (tree,) = marker.response.trees.values()
    raw = invert(tree, y)
    if not np.isfinite(raw).all():
        raise SpecificationError(
            f"Cannot work out the column from simulated values of '{marker.response}'. "
            "Compute that response as a column of its own, and name it in the formula."
        )
    return np.clip(raw, lower, upper)
