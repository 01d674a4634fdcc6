"""The future of people whose effects are known, by following probability on a grid of times.

Each step is split into two cells, in which one hazard acts at a time: in order in the first, and
in reverse in the second. This is Strang splitting, whose error is of second order in the step.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

from ..simulator.histories import FIRST_STATE, MOST_COUNTED

# Where in its cell a recurrence may have come. The middle alone will not do, because a Weibull
# hazard on a gap clock is steep just after it: a count was then 1% too low.
WITHIN_CELL = (np.arange(64) + 0.5) / 64


class Occupancy:
    """Each person's probability of each state, count of flares and time of the last event.

    `mass[state, flares]` has a column for each person. It has one row or, if a gap clock runs in
    the state, a row for each row of `restarts[state, flares]`, which holds equally likely times.
    """

    def __init__(self, graph, stretch, time, size):
        self.graph, self.size = graph, size
        self.most = MOST_COUNTED * any(process.count for process in graph.processes)
        self.gap_clocks = {
            state: process.name
            for process in graph.processes
            if process.gap
            for state in process.states
        }
        self.acted_until = {process.name: time for process in graph.processes}
        self.mass, self.restarts = {}, {}
        self.add(stretch.state, min(stretch.flares, self.most), np.ones(size), stretch.restart)

    def add(self, state, flares, mass, restart):
        place, restart = (state, flares), np.broadcast_to(restart, (1, len(WITHIN_CELL)))
        if place not in self.mass:
            self.mass[place], self.restarts[place] = mass[None].copy(), restart
        elif state in self.gap_clocks:
            self.mass[place] = np.vstack([self.mass[place], mass])
            self.restarts[place] = np.vstack([self.restarts[place], restart])
        else:
            self.mass[place] += mass

    def probability(self, states):
        masses = (mass.sum(axis=0) for (state, _), mass in self.mass.items() if state in states)
        return sum(masses, np.zeros(self.size))

    def keep(self, states):
        self.mass = {place: mass for place, mass in self.mass.items() if place[0] in states}

    def act(self, process, relative, start, stop, is_final):
        """Let one hazard act from `start` to `stop`, and return the expected number of its events.

        If its event `is_final`, whoever has it is followed no further.
        """
        cumulative, leaving = (
            process.hazard.baseline.cumulative,
            np.zeros((self.most + 1, self.size)),
        )
        for (state, flares), mass in self.mass.items():
            if state in process.states:
                origin = self.restarts[state, flares] if process.gap else np.zeros((1, 1))
                baseline = cumulative(stop - origin) - cumulative(start - origin)
                baseline = baseline.mean(axis=1, keepdims=True)
                change = np.expm1(-baseline * np.exp(process.count * flares) * relative) * mass
                mass += change
                leaving[flares] -= change.sum(axis=0)
        self.acted_until[process.name] = stop
        if process.recurrent:
            return self.recur(process, relative, start, stop, leaving)
        if not is_final:
            # They arrive where the new state's own hazard has got to, so it misses no exposure.
            restart = self.acted_until.get(self.gap_clocks.get(process.status), stop)
            for flares, mass in enumerate(leaving):
                self.add(process.status, flares, mass, restart)
        return leaving.sum(axis=0)

    def recur(self, process, relative, start, stop, leaving):
        """Put back those who had a recurrence in the cell, and count any more in the same cell."""
        baseline = process.hazard.baseline
        if process.gap:
            exposure, shape = baseline.cumulative(stop - start), baseline.shape
        else:
            exposure, shape = baseline.cumulative(stop) - baseline.cumulative(start), 1.0
        events = again = 0.0
        for flares in range(min(1, self.most), self.most + 1):
            quiet = chance_of_no_more(exposure * np.exp(process.count * flares) * relative, shape)
            if flares < self.most:
                arriving = again + leaving[flares - 1]
            else:  # from here, each further event leads back here
                arriving = (again + leaving[max(flares - 1, 0) :].sum(axis=0)) / quiet
            self.add(FIRST_STATE, flares, arriving * quiet, start + (stop - start) * WITHIN_CELL)
            events, again = events + arriving, arriving * (1 - quiet)
        return events


def chance_of_no_more(hazard, shape):
    """The mean of exp(-hazard * u ** shape), for a uniform share u of a cell that is left."""
    if shape == 1:
        return special.exprel(-hazard)
    hazard = np.maximum(hazard, 1e-30)
    return (
        special.gammainc(1 / shape, hazard) * special.gamma(1 + 1 / shape) / hazard ** (1 / shape)
    )


@dataclass(frozen=True)
class Course:
    """Each array is joint with passing the evidence's checks, and has shape (grid, people)."""

    grid: np.ndarray  # from the landmark on
    states: dict[str, np.ndarray]  # probabilities
    events: dict[str, np.ndarray]  # expected numbers since the landmark


def time_grid(start, stops, steps):
    """`steps` until each stop. They are shorter near 0, where a Weibull hazard is not smooth."""
    grid = [start]
    for left, right in pairwise(np.unique([start, *stops])):
        fractions = np.linspace(0, 1, steps + 1)[1:-1] ** (2 if left == 0 else 1)
        grid += [*(left + (right - left) * fractions), right]
    return np.array(grid)


def follow(graph, people, size, evidence, times, steps, final=()):
    """The `Course` of `size` people. After the landmark, the hazards named in `final` end it."""
    checks, landmark = dict(evidence.checks), evidence.landmark
    grid = time_grid(evidence.complete_until, [*checks, *times], steps)
    edges = np.union1d(grid, (grid[1:] + grid[:-1]) / 2)
    middles = (edges[1:] + edges[:-1]) / 2
    relative = {
        each.name: people.relative_hazard(each, middles).T.copy() for each in graph.processes
    }
    occupancy = Occupancy(graph, evidence.stretches(graph)[-1], grid[0], size)
    totals = {process.name: np.zeros(size) for process in graph.processes}
    states, events = {state: [] for state in graph.states}, {name: [] for name in totals}

    def cross(cell, processes):
        start, stop = edges[cell], edges[cell + 1]
        for process in processes:
            is_future = start >= landmark
            is_final = is_future and process.name in final
            count = occupancy.act(process, relative[process.name][cell], start, stop, is_final)
            if is_future:
                totals[process.name] = totals[process.name] + count

    for step, time in enumerate(grid):
        if step:
            cross(2 * step - 2, graph.processes)
            cross(2 * step - 1, reversed(graph.processes))
        if time in checks:
            occupancy.keep(checks[time])
        if time >= landmark:
            for state, rows in states.items():
                rows.append(occupancy.probability([state]))
            for name, rows in events.items():
                rows.append(totals[name])
    return Course(
        grid[grid >= landmark],
        {state: np.array(rows) for state, rows in states.items()},
        {name: np.array(rows) for name, rows in events.items()},
    )


def outcomes(graph, people, size, evidence, times, steps):
    """Each person's chance of passing the checks, and jointly with that, their future at `times`.

    The second is keyed by a contrast's quantity and name, with arrays of shape (times, people).
    """

    def course(*final):
        return follow(graph, people, size, evidence, times, steps, final)

    whole, risks = course(), {}
    for process in graph.transitions:
        can_repeat = graph.reachable(process.status) & set(process.states)
        risks[process.name] = (course(process.name) if can_repeat else whole).events[process.name]
    # A risk's "event-free" is no change of state, which is more than the first state's probability
    # only for someone who may have left that.
    risks[FIRST_STATE] = whole.states[FIRST_STATE]
    if evidence.checks[-1][1] != [FIRST_STATE]:
        risks[FIRST_STATE] = sum(course(*(each.name for each in graph.transitions)).states.values())

    asked = np.searchsorted(whole.grid, times)
    halves = np.diff(whole.grid) / 2 * (whole.grid[1:] <= np.reshape(times, (-1, 1)))
    trapezoids = np.pad(halves, [(0, 0), (1, 0)]) + np.pad(halves, [(0, 0), (0, 1)])
    found = {}
    for quantity, area, curves in [
        ("risk", "rmst", risks),
        ("state", "time in state", whole.states),
    ]:
        for name, curve in curves.items():
            found[quantity, name], found[area, name] = curve[asked], trapezoids @ curve
    for process in graph.processes:
        if process.recurrent:
            found["count", process.name] = whole.events[process.name][asked]
    return sum(curve[0] for curve in whole.states.values()), found
