"""The curves by which a predictive check summarises a study's events."""

from typing import NamedTuple

import numpy as np

from .._data.episodes import Episodes
from .._data.incidence import product_limit
from .._data.outcomes import Outcomes
from .._model.courses import Courses
from .._model.design import Design
from .._simulate.intervals import spread_evenly
from .._simulate.times import tolerance
from .._typing import Floats

_POINTS = 30
_UNKNOWN = "unknown cause"


class EventCurves(NamedTuple):
    """Computes the same curves, at the same times, for the study and for each simulated one.

    Events in an interval are spread evenly over it. Taking them at its end would make the curves
    depend far more on when the checks were, which a simulation can only estimate.
    """

    design: Design
    times: dict[str, Floats]  # for each hazard, and for events of unknown cause

    @classmethod
    def of(cls, design: Design, observed: Outcomes) -> EventCurves:
        graph, observed = design.graph, spread_evenly(design.graph, observed)
        if graph.is_competing:
            names = [
                *graph.hazards,
                *[_UNKNOWN] * bool((observed.cause == len(graph.hazards)).any()),
            ]
            events = {name: observed.end[observed.cause == k] for k, name in enumerate(names)}
        else:
            at_risk = _episodes(design, observed)
            events = {
                name: own.stop[own.event == k] for k, (name, own) in enumerate(at_risk.items())
            }
        return cls(design, {name: _times(own, observed) for name, own in events.items()})

    def compute(self, outcomes: Outcomes) -> dict[tuple[str, str], Floats]:
        graph, curves = self.design.graph, {}
        if not graph.hazards:
            return {}
        outcomes = spread_evenly(graph, outcomes)
        if graph.is_competing:
            ended = 1.0 * (outcomes.cause == np.arange(len(self.times))[:, None])
            steps = product_limit(outcomes.end, ended, outcomes.entry)
            for k, (name, times) in enumerate(self.times.items()):
                curves[name, "incidence"] = steps.incidence(times)[k]
            return curves
        for k, (name, episodes) in enumerate(_episodes(self.design, outcomes).items()):
            times, own = self.times[name], episodes.where(episodes.event == k)
            steps = product_limit(episodes.stop, 1.0 * (episodes.event == k)[None], episodes.start)
            curves[name, "cumulative hazard"] = steps.cumulative_hazard(times)[0]
            if graph.is_recurrent[graph.kind[k]]:
                # A missing frailty or count shows in how unevenly the events fall among subjects.
                counts = np.zeros((len(outcomes.end), len(times) + 1))
                np.add.at(counts, (own.history, np.searchsorted(times, own.stop)), 1)
                curves[name, "sd of the count"] = counts.cumsum(axis=1)[:, :-1].std(axis=0)
        return curves


def _episodes(design: Design, outcomes: Outcomes) -> dict[str, Episodes]:
    """Return the time in which each hazard's events would have been recorded."""
    graph, found = design.graph, {}
    courses = Courses(graph, outcomes)
    for k, name in enumerate(graph.hazards):
        episodes = courses.episodes(graph.risk_set(k), outcomes.entry)
        if graph.kind[k] in design.hidden:
            stop = np.minimum(episodes.stop, outcomes.seen[episodes.history])
            episodes = episodes._replace(stop=stop)
            episodes = episodes.where((stop > episodes.start) | (episodes.event == k))
        found[name] = episodes
    return found


def _times(events: Floats, observed: Outcomes) -> Floats:
    """Place a curve's points at quantiles of its own events' times, so that it follows any peak.

    Each lies halfway between two events, where the rounding of times matters least. One more,
    late in follow-up, shows events that a model expects after the study's last.
    """
    late = np.quantile(observed.end, 0.95)
    distinct = np.unique(events)
    distinct = distinct[np.diff(distinct, append=np.inf) > tolerance(observed)]
    if len(distinct) < 2:
        return np.linspace(observed.entry.min(), late, 5)[1:] + tolerance(observed)
    quantiles = np.quantile(events, np.arange(1, _POINTS) / _POINTS, method="lower")
    before = np.unique(np.minimum(np.searchsorted(distinct, quantiles), len(distinct) - 2))
    times = (distinct[before] + distinct[before + 1]) / 2
    return np.append(times, late + tolerance(observed)) if late > times[-1] else times
