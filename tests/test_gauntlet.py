"""The gauntlet's true answers, against plain simulation and against fits at the true parameters."""

import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gauntlet
from benchmarks.gauntlet import exact
from benchmarks.gauntlet.answer_report import report_answers
from benchmarks.gauntlet.simulator.histories import FIRST_STATE, draw_events
from benchmarks.gauntlet.simulator.markers import draw_random_effects
from benchmarks.gauntlet.truth import averages, evidence

# Seeds whose studies have these features.
HISTORIES = {"counts": 7, "gap clock": 23, "unseen illness": 27, "cycle": 37, "visits": 57}
OTHERS = {"classes and centres": 4, "origin and ar1": 29, "zeros": 51}


def simulate_futures(rng, population, profile, landmark, horizon, size):
    """Simulate from 0. Return the futures of those who are event-free at the landmark."""
    graph = population.graph
    subjects = profile.iloc[np.zeros(size, int)].assign(entry=0.0, censoring=horizon)
    effects = draw_random_effects(rng, population.markers, population.factor, size)
    events = draw_events(rng, population.design, graph, subjects, effects)
    moves = events[events["status"].isin(graph.states)]
    kept = np.setdiff1d(range(size), moves["id"][moves["t"] <= landmark])
    state = moves.groupby("id")["status"].last().reindex(kept, fill_value=FIRST_STATE)
    found = {("state", name): state == name for name in graph.states}
    for process in graph.processes:
        if process.recurrent:
            later = events[(events["t"] > landmark) & (events["status"] == process.status)]
            found["count", process.name] = later["id"].value_counts().reindex(kept, fill_value=0)
    return found


@pytest.mark.parametrize("seed", HISTORIES.values(), ids=HISTORIES)
def test_a_profiles_true_future_is_that_of_simulated_subjects(seed):
    case, rng = gauntlet.draw(seed), np.random.default_rng(0)
    population, profile = case.population, case.subjects[:1]
    landmark, horizon = population.design.times([0.3, 0.7])
    known = evidence.of_profile(population.design, landmark)
    (truth,) = averages.of_population(rng, population, profile, [{}], known, np.array([horizon]))
    for key, each in simulate_futures(rng, population, profile, landmark, horizon, 3000).items():
        value, _ = truth[key].value_and_error()
        assert value.item() == pytest.approx(each.mean(), abs=4 * each.astype(float).sem()), key


@pytest.mark.slow
@pytest.mark.parametrize("seed", (HISTORIES | OTHERS).values(), ids=HISTORIES | OTHERS)
def test_a_subjects_answers_at_the_true_parameters_are_the_true_ones(seed):
    records = [record for record in exact.compare(seed) if record["kind"] == "subject"]
    assert records
    assert [record["worst"] for record in records if not record["agrees"]] == []


def test_the_simulator_and_the_truth_import_nothing_from_pmjoint():
    paths = list(Path(gauntlet.__file__).parent.glob("*/*.py"))
    assert paths
    for path in paths:
        assert not re.search(r"(import|from) pmjoint\b(?!\.$)", path.read_text(), re.M), path


def test_a_study_that_is_stopped_counts_as_a_failure(capsys):
    call = {"kind": "subject", "method": "predict_risk", "about": "", "outcome": "timeout"}
    study = {"traits": "", "asks_answers": True, "has_typos": False, "import_seconds": 1.0}
    report_answers(
        [
            study | {"seed": 0, "outcome": "timeout", "calls": []},
            study | {"seed": 1, "outcome": "passed", "calls": [call]},
        ]
    )
    assert "0 passed, 2 failed; 2 were stopped" in capsys.readouterr().out
