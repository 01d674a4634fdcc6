"""Prior and posterior predictive checks: the study beside studies simulated like it."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from .._data.outcomes import Outcomes
from .._data.outside import is_late
from .._errors import SpecificationError, few
from .._inference.bound import BoundModel
from .._model.records import Records
from .._report.table import tails
from .._simulate import schedule
from .._simulate.priors import FEWEST_STUDIES
from .._simulate.rounding import DOWN, NEAREST, UP
from .._simulate.schedule import Schedule
from .._simulate.simulation import Simulator, runs
from .._simulate.times import tolerance
from .._threads import spread
from .._typing import Floats, Ints, Seed
from .event_curves import EventCurves
from .multiplicity import adjusted_p_values

_LEVEL = 0.01
# If a p is as low as `_DOUBT`, simulating goes on to this many studies, or subjects in all.
_DOUBT, _STUDIES_IN_DOUBT, _SUBJECTS_IN_DOUBT = 0.1, 500, 2_000_000
_BINS = 8
_EVENTS_FACTOR = 3  # times the most that a subject of the study had, at which one is censored
# The tables do not say which way their times were rounded, so the simulations take turns.
_ROUNDINGS = (NEAREST, UP, DOWN)


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """Summaries of a study over time, beside the same summaries of simulated studies.

    Attributes
    ----------
    curves : DataFrame
        For each marker (its mean, its change from a subject's first value, and its sd) and each
        cause (its Aalen-Johansen incidence): the `observed` curve, and the `median`, `lower` and
        `upper` of 95% of the simulated ones. With recurrences or states, each hazard has its
        Nelson-Aalen cumulative hazard instead, and a recurrent one the sd of subjects' counts too.
        Events in an interval are spread evenly over it.
    summary : DataFrame
        For each curve, `p`: the share of all the studies, the real one included, in which some
        curve strays as far as this one does. It allows for looking at every curve and time
        (Westfall and Young's step-down method). A curve is `flagged` if `p` is at most 0.01, so
        a true model has a flag about 1 time in 100 or less.
    """

    curves: pd.DataFrame
    summary: pd.DataFrame
    _clock: str

    @property
    def verdict(self) -> str:
        flagged = [
            f"{name}: {statistic}"
            for name, statistic in self.summary.index[self.summary["flagged"]]
        ]
        if flagged:
            return f"The study differs from the simulated ones in {few(flagged)}."
        return "The study looks like the simulated ones."

    def plot(self, ax: Any = None) -> Any:
        from .._report.plots import axes, checks

        with axes.drawing_on(ax):
            return checks.predictive(self.curves, self.summary, self._clock)

    def __repr__(self) -> str:
        return f"{self.verdict}\n{self.summary}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.verdict)}</p>{self.summary.to_html()}"


class _Curve(NamedTuple):
    times: Floats
    values: Floats  # (1 + simulations, times), with the observed study first


class _MarkerBins(NamedTuple):
    """Summarises a marker's values in bins of time, by sums that add up over runs of subjects."""

    edges: Floats
    middles: Floats
    centre: float  # taken off the values, so that their squares keep their precision
    scores: Floats | None  # those of an ordinal marker's levels, if they are numbers
    limits: Floats  # (2, planned visits): the detection limits
    observed: Floats  # the study's own sums

    @classmethod
    def of(cls, records: Records, plan: Schedule, name: str) -> Self:
        marker, values = records.design.markers[name], records.values[name]
        # Simulated visits stop at the end of follow-up, so the study's are compared only that far.
        values = values.take(~is_late(values.time, records.outcomes.end[values.subject]))
        # Leaving out the last edge keeps the last bin from being empty.
        edges = np.quantile(values.time, np.arange(1, _BINS) / _BINS, method="lower")
        edges = np.unique(edges) + tolerance(records.outcomes)
        edges = edges[edges < values.time.max()]
        middles = pd.Series(values.time).groupby(np.searchsorted(edges, values.time)).mean()
        edges = edges[middles.index[:-1]]
        scores, y = None, values.y
        if marker.categories and all(map(pd.api.types.is_number, marker.categories)):
            scores = np.array(marker.categories, float)
            y = scores[y.astype(np.intp)]
        limits = np.full((2, len(plan.cohort.visits.time)), [[-np.inf], [np.inf]])
        if marker.spec.has_limits:
            # A value that an event brings may take the limits of any planned visit.
            is_used = plan.measured[name] | plan.recording.attendance.brings[name].any()
            limits[:, is_used] = marker.response_limits(plan.cohort, np.flatnonzero(is_used))
        observed = _sums(values.subject, values.time, y - y.mean(), edges)
        return cls(edges, middles.to_numpy(), float(y.mean()), scores, limits, observed)

    def sums(self, subject: Ints, time: Floats, visit: Ints, y: Floats) -> Floats:
        y = np.clip(y, *self.limits[:, visit])
        if self.scores is not None:
            y = self.scores[y.astype(np.intp)]
        return _sums(subject, time, y - self.centre, self.edges)

    def curves(self, sums: Floats) -> dict[str, _Curve]:
        """`sums` has shape (studies, 4, bins)."""
        with np.errstate(invalid="ignore"):
            mean, change, square = (sums[:, 1:] / sums[:, :1]).swapaxes(0, 1)
        return {
            "mean": _Curve(self.middles, mean + self.centre),
            "change from first value": _Curve(self.middles, change),
            "sd": _Curve(self.middles, np.sqrt(np.abs(square - mean**2))),
        }


def _sums(subject: Ints, time: Floats, y: Floats, edges: Floats) -> Floats:
    """Return each bin's count, and its sums of values, changes and squares, shape (4, bins)."""
    first, y = np.searchsorted(subject, subject), np.clip(y, -1e100, 1e100)
    bins = np.searchsorted(edges, time)
    return np.array(
        [np.bincount(bins, w, len(edges) + 1) for w in (np.ones(len(y)), y, y - y[first], y**2)]
    )


class _Part(NamedTuple):
    """One simulation of a run of subjects."""

    sums: dict[str, Floats]  # by marker
    outcomes: Outcomes


class _Study(NamedTuple):
    """What the check keeps of a study."""

    sums: dict[str, Floats]
    events: dict[tuple[str, str], Floats]


def check(sources: Sequence[tuple[BoundModel, Floats]], seed: Seed) -> PredictiveCheck:
    """Simulate a study from each draw of each model. If more are needed, draws are used again."""
    rng = np.random.default_rng(seed)
    replicators = [_Replicator(model, draws, rng) for model, draws in sources]
    first, sizes = replicators[0], np.array([len(draws) for _, draws in sources])
    if not all(_are_same(each.curves(), first.curves()) for each in replicators):
        raise SpecificationError(
            "The fits differ in their markers' values or their events, so they have no one study "
            "to compare with. Check each of `.fits` on its own."
        )

    def with_more(count: int) -> PredictiveCheck:
        counts = np.diff(np.round(np.r_[0, np.cumsum(sizes)] * count / sizes.sum())).astype(int)
        for each, share in zip(replicators, counts.tolist(), strict=True):
            each.simulate(share)
        curves = first.curves()
        for each in replicators[1:]:
            for key, (times, values) in each.curves().items():
                curves[key] = _Curve(times, np.vstack([curves[key].values, values[1:]]))
        return _compare(curves, first.records.design.names.time)

    count = max(int(sizes.sum()), FEWEST_STUDIES)
    result = with_more(count)
    # Among 100 studies, a single wild one would keep every curve from being flagged.
    more = min(_STUDIES_IN_DOUBT, _SUBJECTS_IN_DOUBT // len(first.records.cohort)) - count
    return result if result.summary["p"].min() > _DOUBT or more <= 0 else with_more(more)


class _Replicator:
    """One model's study, followed by those that have been simulated from its draws."""

    def __init__(self, model: BoundModel, draws: Floats, rng: np.random.Generator) -> None:
        self.records = records = model.records
        self._draws, self._rng = draws, rng
        self._plan = plan = schedule.plan(records, model.study, rng)
        self._bins = {name: _MarkerBins.of(records, plan, name) for name in records.design.markers}
        self._events = EventCurves.of(records.design, records.outcomes)
        sums = {name: own.observed for name, own in self._bins.items()}
        self._studies = [_Study(sums, self._events.compute(records.outcomes))]

    def simulate(self, count: int) -> None:
        draws = self._draws[np.arange(count) % len(self._draws)]
        self._studies += _simulate(
            self.records, self._plan, self._bins, self._events, draws, self._rng
        )

    def curves(self) -> dict[tuple[str, str], _Curve]:
        curves, studies = {}, self._studies
        for name, own in self._bins.items():
            for statistic, curve in own.curves(np.array([s.sums[name] for s in studies])).items():
                curves[name, statistic] = curve
        for key in studies[0].events:
            values = np.array([s.events[key] for s in studies])
            curves[key] = _Curve(self._events.times[key[0]], values)
        return curves


def _are_same(ours: dict[Any, _Curve], theirs: dict[Any, _Curve]) -> bool:
    return ours.keys() == theirs.keys() and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, equal_nan=True)
        for key in ours
        for a, b in zip(ours[key], theirs[key], strict=True)
    )


def _simulate(
    records: Records,
    plan: Schedule,
    bins: dict[str, _MarkerBins],
    events: EventCurves,
    draws: Floats,
    rng: np.random.Generator,
) -> list[_Study]:
    most = _EVENTS_FACTOR * int(np.bincount(records.outcomes.events.subject).max(initial=10))

    def replicate(work: tuple[range, np.random.Generator]) -> list[_Part]:
        run, own_rng = work
        simulator, found = Simulator(records, plan, run), []
        for params, rounding in zip(draws, cycle(_ROUNDINGS)):
            simulated = simulator.draw(params, own_rng, most, rounding)
            sums = {name: bins[name].sums(*values) for name, values in simulated.values.items()}
            found.append(_Part(sums, simulated.outcomes))
        return found

    every, studies = runs(records.design, plan), []
    by_run = spread(replicate, zip(every, rng.spawn(len(every)), strict=True))
    for parts in zip(*by_run, strict=True):
        sums = {name: np.sum([part.sums[name] for part in parts], axis=0) for name in bins}
        outcomes = Outcomes.join([part.outcomes for part in parts])
        studies.append(_Study(sums, events.compute(outcomes)))
    return studies


def _steadied(statistic: str, values: Floats) -> Floats:
    """Put a curve on a scale where its noise is nearly symmetric, whatever its level."""
    if statistic == "incidence":
        return np.arcsin(np.sqrt(np.clip(values, 0, 1)))
    if statistic in ("cumulative hazard", "sd", "sd of the count"):
        return np.sqrt(values)
    return values


def _compare(curves: dict[tuple[str, str], _Curve], clock: str) -> PredictiveCheck:
    frames = {}
    for key, (times, values) in curves.items():
        simulated = pd.DataFrame(values[1:], columns=pd.Index(times, name="time"))
        bands = simulated.quantile([0.5, *tails(0.95)]).set_axis(["median", "lower", "upper"])
        frames[key] = bands.T.assign(observed=values[0])[["observed", *bands.index]]
    p = adjusted_p_values([_steadied(key[1], curve.values) for key, curve in curves.items()])
    names = ["name", "statistic"]
    summary = pd.DataFrame(
        {"p": p, "flagged": p <= _LEVEL}, pd.MultiIndex.from_tuples(list(curves), names=names)
    )
    return PredictiveCheck(pd.concat(frames, names=names).reset_index(), summary, clock)
