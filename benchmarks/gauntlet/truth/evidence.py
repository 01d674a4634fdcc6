"""What is known of a subject's events at a landmark, and its likelihood."""

from dataclasses import dataclass, field

import numpy as np

from ..simulator.histories import FIRST_STATE, MOST_COUNTED

CELLS = 100  # of the midpoint rule over the past, besides those that events add


@dataclass(frozen=True)
class Evidence:
    """Every event is known from `start` until `complete_until`. After that, only `checks` are."""

    start: float  # the time from which hazards run
    complete_until: float
    checks: list[
        tuple[float, list[str]]
    ]  # times, and the possible states. The last is the landmark.
    events: list[tuple[float, str]] = field(default_factory=list)  # times and statuses

    @property
    def landmark(self):
        return self.checks[-1][0]

    def stretches(self, graph):
        """The time before each event and after the last, as `Stretch`es."""
        found = [Stretch(self.start, FIRST_STATE, restart=0.0, flares=0)]
        for time, status in self.events:
            last = found[-1]
            state = last.state if graph.process_of(last.state, status).recurrent else status
            flares = min(last.flares + (status == "flare"), MOST_COUNTED)
            found.append(Stretch(time, state, restart=time, flares=flares))
        return found


@dataclass(frozen=True)
class Stretch:
    start: float
    state: str
    restart: float  # of any gap clock
    flares: int  # so far, up to the most that a hazard counts


def hazards_start(design, entry):
    return 0.0 if design.is_selected else entry


def of_profile(design, landmark, entry=None):
    """A profile is in the first state at the landmark. Its recurrences and visits are unknown."""
    start = hazards_start(design, landmark if entry is None else entry)
    if design.has_common_start:
        start = 0.0
    return Evidence(start, start, [(landmark, [FIRST_STATE])])


def of_subject(population, entry, visits, events, landmark):
    """A living subject, whose `visits` and `events` are the rows until the landmark."""
    graph, start = population.graph, hazards_start(population.design, entry)
    alive = (landmark, graph.living_states)
    if graph.kind == "unseen illness":
        if events.empty:
            return Evidence(start, visits["t"].max(), [alive])
        return Evidence(start, events["event_after"].item(), [(events["t"].item(), ["ill"]), alive])
    history = []
    if graph.kind == "visits":
        history = [(time, "visit") for time in visits["t"] if time > entry]
    elif events is not None:
        history = list(zip(events["t"], events["status"], strict=True))
    return Evidence(start, landmark, [alive], sorted(history))


def log_likelihood(graph, evidence, people):
    """That of the complete part of the evidence, up to a constant, for each of the `people`."""
    stretches = evidence.stretches(graph)
    starts = np.array([each.start for each in stretches])
    edges = np.union1d(np.linspace(evidence.start, evidence.complete_until, CELLS + 1), starts)
    middles = (edges[1:] + edges[:-1]) / 2
    cells = [stretches[i] for i in np.searchsorted(starts, edges[:-1], side="right") - 1]
    causes = [
        graph.process_of(before.state, status).name
        for before, (_, status) in zip(stretches, evidence.events, strict=False)
    ]
    total = 0.0
    for process in graph.processes:
        origin = np.array([cell.restart * process.gap for cell in cells])
        cumulative = process.hazard.baseline.cumulative
        exposure = cumulative(edges[1:] - origin) - cumulative(edges[:-1] - origin)
        exposure *= [cell.state in process.states for cell in cells]
        exposure *= np.exp([process.count * cell.flares for cell in cells])
        total = total - people.relative_hazard(process, middles) @ exposure
        # At an event, the baseline and the count are the same whatever the effects are.
        times = starts[1:][[cause == process.name for cause in causes]]
        total = total + np.log(people.relative_hazard(process, times)).sum(axis=1)
    return total
