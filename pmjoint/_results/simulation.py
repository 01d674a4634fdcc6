"""Simulates markers and events from a model."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from .._core import layout as slots
from .._core.terms import Rows, factors
from .._data import columns as col
from .._data.study import Study
from .._errors import SpecificationError, check_count
from .._likelihood import Records, unit_rows
from .._spec import Discrete, Hazard, Marker
from .._terms.families import FAMILIES
from .._terms.language import invert
from .._terms.marker import MarkerModel
from .._terms.measurement import response_columns
from .._threads import split
from .._typing import Floats, Ints, Seed
from . import schedule
from .questions import read_times
from .schedule import Schedule

if TYPE_CHECKING:
    from .._model import JointModel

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
        self._planned = owner - run.start + 1j * time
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
        self._vague = (after < end).sum() / events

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
        vague = np.flatnonzero((cause >= 0) & (rng.random(len(end)) < self._vague))
        planned = np.r_[-1, self._planned, -1]
        following = np.searchsorted(self._planned, vague + 1j * end[vague]) + 1
        before, later = planned[following - 1], planned[following]
        after[vague] = np.maximum(
            np.where(before.real == vague, before.imag, 0), self._entry[vague]
        )
        end[vague] = np.minimum(
            np.where(later.real == vague, later.imag, np.inf), self._censoring[vague]
        )
        return after, end, cause


def _at_parameters(rows: Rows, values: Floats, q: int) -> tuple[Floats, Floats]:
    """Return exposure rows' offsets, with their log weights added, and loadings (rows, q)."""
    loadings = np.stack([rows.slot(slots.LOADING + d, values) for d in range(q)], axis=1)
    return rows.slot(slots.OFFSET, values) + np.log(rows.slot(slots.WEIGHT, values)), loadings


def runs(plan: Schedule) -> list[range]:
    return split(len(plan.cohort), -(-len(plan.cohort) // _RUN))


def simulate(
    model: "JointModel", params: Floats, subjects: Any, visits: Any, censoring: Any, seed: Seed
) -> Study:
    rng, records, design = np.random.default_rng(seed), model._records, model._design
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
    labels = [(spec.status or (name,))[0] for name, spec in model.hazards.items()]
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
    return Study(frame[kept], table.assign(**outcome)[start < end[owner]], **asdict(names))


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


def simulate_study(
    markers: Mapping[str, Marker | str],
    hazards: Mapping[Any, Hazard | str],
    params: Mapping[str, float],
    *,
    subjects: int | pd.DataFrame,
    visits: Any,
    censoring: Any,
    time: str = "time",
    entry: str | None = None,
    random_effects: str | Discrete = "normal",
    population: str = "entrants",
    random_seed: Seed = None,
) -> Study:
    """Simulate a study from a specification alone, with no data to start from.

    The result has the columns "id", `time`, "follow_up" and "status", in which "censored" is
    the label for no event. An ordinal marker's levels are 0, 1, and so on.

    Parameters
    ----------
    subjects : int or DataFrame
        The number of subjects, or their covariates.
    visits : list of times
    censoring : float, (low, high) or array
        A time for all, a uniform range, or a time for each subject.
    entry : str, optional
        The column of `subjects` with their times of entry.
    random_effects, population
        As for `JointModel`.
    """
    from .._model import JointModel, read_specification

    rng, times = np.random.default_rng(random_seed), read_times(visits)
    if col.is_table(subjects):
        subjects = (
            subjects if isinstance(subjects, pd.DataFrame) else col.tidy(subjects, "subjects")
        )
    else:
        check_count("subjects", subjects, 1, schedule.MAX_SUBJECTS)
        subjects = pd.DataFrame(index=range(subjects))
    table = subjects if "id" in subjects else subjects.assign(id=range(1, len(subjects) + 1))
    # A stand-in study gives the formulas their levels, and splines their knots.
    longest = max(float(np.max(censoring)), times[-1])
    frame = pd.DataFrame({"id": np.resize(table["id"], max(len(table), 50) * len(times))})
    frame[time] = np.repeat(times, len(frame) // len(times))
    for name, spec in read_specification(markers, hazards)[0].items():
        levels = 1 + sum(key.startswith(f"{name}_cutpoints[") for key in dict(params))
        value = np.arange(len(frame)) % levels if levels > 1 else FAMILIES[spec.family].example
        frame[response_columns(spec)] = np.reshape(value, (-1, 1)) * np.ones((len(frame), 1))
    names = {
        "id": "id",
        "time": time,
        "follow_up": "follow_up",
        "status": "status",
        "censored": "censored",
    }
    stand_in = Study(
        frame, table.assign(follow_up=longest, status="censored"), entry=entry, **names
    )
    model = JointModel(
        stand_in, markers, hazards, random_effects=random_effects, population=population
    )
    return model.simulate(params, rng, subjects=table, visits=times, censoring=censoring)
