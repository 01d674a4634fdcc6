"""The gauntlet's event histories: recurrences, states and informative visits."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from .design import choose, log_uniform
from .hazards import (
    Baseline,
    Hazard,
    cell_hazards,
    draw_event_times,
    draw_hazard,
    hazard_keywords,
    hazard_truth,
)

FIRST_STATE = "event-free"
MOST_COUNTED = 3
COUNT = f"minimum(count(flare), {MOST_COUNTED})"


@dataclass(frozen=True)
class Process:
    hazard: Hazard
    status: str
    after: tuple | None = None  # None is the first state or, if it is recurrent, every state
    recurrent: bool = False
    gap: bool = False
    frailty: float = 0.0  # its coefficient
    count: float = 0.0  # that of COUNT

    @property
    def name(self):
        return self.hazard.name

    @property
    def states(self):
        """Those in which it runs. No graph here has both recurrences and several living states."""
        return [state or FIRST_STATE for state in self.after or [None]]


@dataclass(frozen=True)
class Graph:
    kind: str
    processes: list[Process]
    frailty_sd: float = 0.0

    @property
    def transitions(self):
        return [process for process in self.processes if not process.recurrent]

    @property
    def states(self):
        return list(dict.fromkeys([FIRST_STATE, *(each.status for each in self.transitions)]))

    @property
    def living_states(self):
        return [each for each in self.states if self.running_in(each)]

    def running_in(self, state):
        return [process for process in self.processes if state in process.states]

    def process_of(self, state, status):
        """The process that gives an event of this status in this state."""
        return next(process for process in self.running_in(state) if process.status == status)

    def reachable(self, state):
        """The states that someone in `state` can be in, now or later."""
        found = {state}
        for _ in self.states:
            found |= {each.status for each in self.transitions if found & set(each.states)}
        return found


def draw_graph(rng, design, markers, pilot, effects):
    """Hazards for one kind of history, with rates that are set on a pilot cohort."""

    def process(name, expected, may_gap=False, **options):
        """`expected` is the cumulative hazard of a typical follow-up."""
        hazard = draw_hazard(rng, design, name, markers, pilot, effects)
        gap = may_gap and not design.last_entry and rng.random() < 0.6
        if gap:
            shape = choose(rng, {1.0: 1, log_uniform(rng, 0.6, 2): 2})
            hazard = replace(
                hazard, baseline=Baseline("weibull", "weibull" if shape != 1 else "spline", shape)
            )
        totals = cell_hazards(design, hazard, pilot, effects, pilot["entry"].to_numpy(), 20)[1]
        hazard = replace(hazard, log_rate=np.log(expected / totals.sum(axis=1).mean()))
        return Process(hazard, options.pop("status", name), gap=gap, **options)

    kind = choose(
        rng, {"recurrent": 45, "illness": 20, "unseen illness": 10, "cycle": 10, "visits": 15}
    )
    death = process("death", rng.uniform(0.25, 0.8))
    if kind == "recurrent":
        flare, sd = process("flare", log_uniform(rng, 0.7, 4), True, recurrent=True), 0.0
        if rng.random() < 0.7:
            flare, sd = replace(flare, frailty=1.0), rng.uniform(0.4, 0.9)
            death = replace(death, frailty=choose(rng, {0: 1, rng.uniform(-0.5, 1): 2}))
        elif rng.random() < 0.7:
            flare, death = (replace(each, count=rng.uniform(-0.2, 0.3)) for each in (flare, death))
        return Graph(kind, [flare, death], sd)
    if kind == "visits":
        return Graph(kind, [process("visit", rng.uniform(3, 8), recurrent=True), death])
    ill = process("ill", rng.uniform(0.7, 1.5))
    if kind == "cycle":
        well = process("well", rng.uniform(2, 5), True, after=("ill",))
        return Graph(
            kind,
            [replace(ill, after=(None, "well")), well, replace(death, after=(None, "ill", "well"))],
        )
    later = process("later", rng.uniform(1, 2.5), True, status="death", after=("ill",))
    return Graph(kind, [ill, death, later])


def draw_events(rng, design, graph, subjects, effects, most=np.inf):
    """Each one's events until censoring, death or the `most`, as a table: `id`, `t`, `status`."""
    size, found = len(subjects), []
    frailty, flares = graph.frailty_sd * rng.normal(size=size), np.zeros(size)
    now, restart = subjects["entry"].to_numpy(float).copy(), np.zeros(size)
    state, going = np.full(size, FIRST_STATE, object), np.arange(size)
    while len(going) and len(found) < most:
        times = np.full((len(graph.processes), size), np.inf)
        for times_of, each in zip(times, graph.processes, strict=True):
            who = going[np.isin(state[going], each.states)]
            own = subjects.iloc[who], {name: b[who] for name, b in effects.items()}
            offset = each.frailty * frailty[who] + each.count * np.minimum(
                flares[who], MOST_COUNTED
            )
            origin = restart[who] * each.gap
            times_of[who] = draw_event_times(
                rng, design, each.hazard, *own, now[who], origin, offset
            )
        going = np.flatnonzero(np.isfinite(times.min(axis=0)))
        winners = [graph.processes[k] for k in times.argmin(axis=0)[going]]
        status = np.array([each.status for each in winners], object)
        moves = np.array([not each.recurrent for each in winners], bool)
        # No graph here has both recurrences and states, so one restart serves every gap clock.
        now[going] = restart[going] = times.min(axis=0)[going]
        flares[going] += status == "flare"
        state[going[moves]] = status[moves]
        found.append(pd.DataFrame({"id": going, "t": now[going], "status": status}))
        going = going[status != "death"]
    return pd.concat(found, ignore_index=True)


def find_at_visits(events, visits):
    """Move each illness to the next visit with a value, and lose it if there is none."""
    times = visits[["id", "t"]].assign(event_after=visits.groupby("id")["t"].shift())
    later = events.merge(times, on="id", suffixes=("_true", ""))
    return later[later["t"] >= later["t_true"]].drop_duplicates("id").drop(columns="t_true")


def process_keywords(each):
    keywords = hazard_keywords(each.hazard)
    keywords["formula"] += " + frailty(flare)" * bool(each.frailty) + f" + {COUNT}" * bool(
        each.count
    )
    keywords |= {"after": each.after, "recurrent": each.recurrent}
    keywords |= {"visits": "y"} if each.status == "visit" else {"status": each.status}
    return keywords | {"clock": "gap" if each.gap else "study"}


def graph_truth(design, graph):
    truth = {"re_sd[flare:frailty]": graph.frailty_sd} if graph.frailty_sd else {}
    for each in graph.processes:
        name = each.hazard.name
        truth |= hazard_truth(design, each.hazard)
        if each.frailty and name != "flare":
            truth[f"{name}_coef[frailty(flare)]"] = each.frailty
        if each.count:
            truth[f"{name}_coef[{COUNT}]"] = each.count
    return truth
