"""The scores that predictions would get if every outcome were known exactly."""

import numpy as np
import pandas as pd
from scipy import stats

from ..simulator.histories import FIRST_STATE

FEWEST = 10  # cases, and controls, below which a score's normal interval is not judged


def states_and_next_events(graph, cohort, landmark, horizon):
    """For those who are alive and followed at the landmark: their `state`, and what came next.

    A column for each hazard says if it gave an event by the horizon.
    """
    subjects = cohort.subjects
    is_followed = (subjects.get("entry", 0) <= landmark) & (cohort.censoring > landmark)
    state = dict.fromkeys(subjects["id"], FIRST_STATE)
    at_landmark, cases = dict(state), {process.name: set() for process in graph.processes}
    events = cohort.true_events[cohort.true_events["t"] <= horizon].sort_values("t")
    for subject, time, status in events[["id", "t", "status"]].itertuples(index=False):
        process = graph.process_of(state[subject], status)
        if not process.recurrent:
            state[subject] = status
        if time <= landmark:
            at_landmark[subject] = state[subject]
        else:
            cases[process.name].add(subject)
    table = pd.Series(at_landmark, name="state").to_frame()[np.asarray(is_followed)]
    table = table[table["state"].isin(graph.living_states)]
    return table.assign(**{name: table.index.isin(ids) for name, ids in cases.items()})


def uncensored_scores(graph, outcomes, hazards, risks):
    """Score the event that any of the `hazards` gives, among those who can still have it.

    `risks` has a row for each subject, and a column for each hazard that has a predicted risk.
    """
    at_risk = {state for each in graph.processes if each.name in hazards for state in each.states}
    outcomes = outcomes[[bool(graph.reachable(state) & at_risk) for state in outcomes["state"]]]
    is_case = outcomes[hazards].any(axis=1).to_numpy()
    if min(is_case.sum(), (~is_case).sum()) < FEWEST:
        return {}
    scores = {"observed risk": is_case.mean()}
    if set(hazards) <= set(risks):
        risk = risks.loc[outcomes.index, hazards].sum(axis=1).to_numpy()
        wins = stats.mannwhitneyu(risk[is_case], risk[~is_case], method="asymptotic").statistic
        scores["auc"] = wins / (is_case.sum() * (~is_case).sum())
        scores["brier"] = np.mean((is_case - risk) ** 2)
    return scores
