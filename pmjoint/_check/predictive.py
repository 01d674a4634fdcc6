"""Prior and posterior predictive checks: the study beside studies simulated like it."""

from dataclasses import dataclass
from html import escape
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from .._data.incidence import product_limit
from .._data.outcomes import Outcomes
from .._data.outside import is_late
from .._errors import few
from .._inference.bound import BoundModel
from .._model.courses import Courses
from .._model.graph import Graph
from .._report.table import tails
from .._simulate import schedule
from .._simulate.simulation import Simulator, runs
from .._threads import spread
from .._typing import Floats, Ints, Seed

_BINS = 8
_EVENTS_FACTOR = 3  # times the most that a subject of the study had, at which one is censored
_STATISTICS = ("mean", "change from first value", "sd")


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
    summary : DataFrame
        For each curve, `p`: the share of simulated curves that stray further from the median,
        at their furthest, than the observed one. It is `flagged` if that is below 0.01.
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


def _sums(subject: Ints, time: Floats, y: Floats, edges: Floats, centre: float) -> Floats:
    """Return the count and the sums that make the `_STATISTICS`, shape (4, bins)."""
    first = np.searchsorted(subject, subject)
    y = np.clip(y - centre, -1e100, 1e100)
    bins = np.searchsorted(edges, time)
    return np.array(
        [np.bincount(bins, w, len(edges) + 1) for w in (np.ones(len(y)), y, y - y[first], y**2)]
    )


def check(model: BoundModel, draws: Floats, seed: Seed) -> PredictiveCheck:
    records, design, rng = model.records, model.design, np.random.default_rng(seed)
    plan = schedule.plan(design, model.study, records.outcomes, rng)
    visits, markers = plan.cohort.visits, design.markers
    # Simulated visits stop at the end of follow-up, so the study's are compared only that far.
    observed = {
        name: values.take(~is_late(values.time, records.outcomes.end[values.subject]))
        for name, values in records.values.items()
    }
    quantiles = np.arange(1, _BINS) / _BINS
    # Leaving out the last edge keeps the last bin from being empty.
    edges = {
        k: np.setdiff1d(np.quantile(v.time, quantiles), v.time.max()) for k, v in observed.items()
    }
    centres = {name: float(values.y.mean()) for name, values in observed.items()}
    limits = {name: np.full((2, len(visits.time)), [[-np.inf], [np.inf]]) for name in markers}
    for name, marker in markers.items():
        if marker.spec.has_limits:
            limits[name][:, plan.measured[name]] = marker.response_limits(
                plan.cohort, np.flatnonzero(plan.measured[name])
            )

    most = _EVENTS_FACTOR * int(np.bincount(records.outcomes.events.subject).max(initial=10))

    def replicate(work: tuple[range, np.random.Generator]) -> list[tuple[Any, ...]]:
        simulator, found = Simulator(records, plan, work[0]), []
        for params in draws:
            outcomes, values, _ = simulator.draw(params, work[1], most)
            sums = [
                _sums(subject, time, np.clip(y, *limits[k][:, visit]), edges[k], centres[k])
                for k, (subject, time, visit, y) in values.items()
            ]
            found.append((outcomes, *sums))
        return found

    every = runs(design, plan)
    parts = spread(replicate, zip(every, rng.spawn(len(every)), strict=True))
    curves: dict[tuple[str, str], tuple[Floats, Floats]] = {}
    for j, (name, (subject, time, y, *_)) in enumerate(observed.items(), 1):
        simulated = np.sum([[each[j] for each in part] for part in parts], axis=0)
        sums = np.concatenate([[_sums(subject, time, y, edges[name], centres[name])], simulated])
        with np.errstate(invalid="ignore"):
            mean, change, square = (sums[:, 1:] / sums[:, :1]).swapaxes(0, 1)
            middles = _sums(subject, time, time, edges[name], 0.0)[1] / sums[0, 0]
        statistics = mean + centres[name], change, np.sqrt(np.abs(square - mean**2))
        curves |= {
            (name, s): (middles, values) for s, values in zip(_STATISTICS, statistics, strict=True)
        }

    entry, end = records.outcomes.entry, records.outcomes.end
    grid = np.linspace(entry.min(), np.quantile(end, 0.95), 41)[1:]
    has_unknown = bool((records.outcomes.cause == len(design.graph.statuses)).any())
    studies = (Outcomes.join([part[i][0] for part in parts]) for i in range(len(draws)))
    found = [
        _event_curves(design.graph, each, grid, has_unknown)
        for each in chain([records.outcomes], studies)
    ]
    curves |= {key: (grid, np.array([each[key] for each in found])) for key in found[0]}
    return _compare(curves, design.names.time)


def _event_curves(
    graph: Graph, outcomes: Outcomes, grid: Floats, has_unknown: bool
) -> dict[tuple[str, str], Floats]:
    """Summarise a study's events as they were recorded."""
    if not graph.hazards:
        return {}
    if graph.is_competing:
        causes = [*graph.hazards, *["unknown cause"] * has_unknown]
        ended = 1.0 * (outcomes.cause == np.arange(len(causes))[:, None])
        incidence = product_limit(outcomes.end, ended, outcomes.entry).incidence(grid)
        return {(name, "incidence"): each for name, each in zip(causes, incidence, strict=True)}
    courses, curves = Courses(graph, outcomes), {}
    for k, name in enumerate(graph.hazards):
        episodes = courses.episodes(graph.risk_set(k), outcomes.entry)
        own = episodes.where(episodes.event == k)
        steps = product_limit(episodes.stop, 1.0 * (episodes.event == k)[None], episodes.start)
        curves[name, "cumulative hazard"] = steps.cumulative_hazard(grid)[0]
        if graph.is_recurrent[graph.kind[k]]:
            # A missing frailty or count shows in how unevenly the events fall among subjects.
            counts = np.zeros((len(outcomes.end), len(grid) + 1))
            np.add.at(counts, (own.history, np.searchsorted(grid, own.stop)), 1)
            curves[name, "sd of the count"] = counts.cumsum(axis=1)[:, :-1].std(axis=0)
    return curves


def _compare(curves: dict[tuple[str, str], tuple[Floats, Floats]], clock: str) -> PredictiveCheck:
    """Each curve's values have shape (1 + simulations, times), with the observed one first."""
    frames, p = {}, []
    for key, (time, values) in curves.items():
        frame = pd.DataFrame(values, columns=pd.Index(time, name="time")).dropna(axis=1, subset=[0])
        # All curves set the scale, so that the observed one is treated like the rest.
        furthest = ((frame - frame.median()) / frame.std()).abs().max(axis=1).fillna(0).to_numpy()
        p.append(np.mean(furthest[1:] >= furthest[0]))
        bands = frame.iloc[1:].quantile([0.5, *tails(0.95)]).set_axis(["median", "lower", "upper"])
        frames[key] = bands.T.assign(observed=frame.iloc[0])[["observed", *bands.index]]
    names = ["name", "statistic"]
    summary = pd.DataFrame(
        {"p": p, "flagged": np.array(p) < 0.01},
        pd.MultiIndex.from_tuples(list(curves), names=names),
    )
    return PredictiveCheck(pd.concat(frames, names=names).reset_index(), summary, clock)
