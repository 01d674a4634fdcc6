"""A simulated study is recorded as the real one was. The real ones here come from `recorded.py`."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .recorded import DESIGNS, Design, true_model
from .studies import assert_recovers


def real_and_simulated(design, size=600, **options):
    model, truth = true_model(DESIGNS.get(design, design), size, 0)
    simulated = model.simulate(truth, 1, **options)
    model.with_study(simulated)  # which refuses a history that cannot happen
    return model.study, simulated


def is_multiple(times, unit):
    return np.allclose(times / unit, np.round(times / unit))


@pytest.mark.parametrize(
    ("name", "from_entry"),
    [("two-yearly checks", 0), ("checks from entry", 1), ("checks on the study's clock", 0)],
)
def test_events_are_found_on_a_common_schedule(name, from_entry):
    found = real_and_simulated(name)[1].subjects.query("status != 'censored'")
    assert is_multiple(found["end"] - from_entry * found["entry"], 2)
    assert found["after"].to_numpy() == pytest.approx(np.maximum(found["end"] - 2, found["entry"]))


def test_a_schedule_goes_on_where_the_study_had_no_event():
    model, truth = true_model(Design(checks="quarterly", censoring="last check"), 30, 0)
    found = model.simulate(truth, 1, subjects=500, censoring=12).subjects.dropna(subset="after")
    assert found["end"].max() > 10
    assert is_multiple(found["end"], 0.25)
    assert (found["end"] - found["after"]).to_numpy() == pytest.approx(0.25)


@pytest.mark.parametrize("name", ["own gap checks", "irregular checks", "one check"])
def test_intervals_are_as_wide_and_as_late_as_the_real_ones(name):
    real, simulated = (
        each.subjects.dropna(subset="after") for each in real_and_simulated(name, 1500)
    )
    for summary in ("end - after", "end"):
        assert simulated.eval(summary).mean() == pytest.approx(real.eval(summary).mean(), rel=0.08)


def test_only_the_causes_that_were_found_at_checks_are():
    subjects = real_and_simulated("one cause at checks")[1].subjects
    is_found = subjects["after"].notna().groupby(subjects["status"]).mean()
    assert is_found[["a", "b", "censored"]].tolist() == [1, 0, 0]
    assert 0 < is_found["unknown"] < 1


@pytest.mark.parametrize(("stop", "inside"), [("clean check", 0), ("event", 3.5), ("finding", 8)])
def test_values_stop_where_the_real_ones_did(stop, inside):
    # Of the 8 quarterly visits in an interval, an event at a uniform time leaves 3.5.
    study = real_and_simulated(f"values until the {stop}")[1]
    visits = study.visits.merge(study.subjects.dropna(subset="after"))
    counts = (visits["t"] > visits["after"]).groupby(visits["id"]).sum()
    assert counts.mean() == pytest.approx(inside, rel=0.15)


def test_an_event_is_found_at_the_next_visit():
    study = real_and_simulated("found at visits, values until the finding")[1]
    visits = study.visits.merge(study.subjects.dropna(subset="after")).groupby("id")
    assert (visits["t"].nth(-1) == visits["end"].nth(-1)).all()
    assert (visits["t"].nth(-2) == visits["after"].nth(-2)).all()


def test_an_illness_that_ended_the_real_visits_ends_the_simulated_ones():
    real, study = real_and_simulated("illness at visits, which it ends")
    last = study.visits.groupby("id")["t"].max()
    assert last[study.events["id"]].tolist() == study.events["t"].tolist()
    assert len(study.events) == pytest.approx(len(real.events), rel=0.15)


def test_an_illness_is_found_at_checks_that_are_not_visits():
    real, study = real_and_simulated("illness at two-yearly checks")
    assert is_multiple(study.subjects["last_seen"], 2)
    assert is_multiple(study.events["t"], 2)
    assert len(study.events) == pytest.approx(len(real.events), rel=0.15)


@pytest.mark.parametrize(
    "name", ["days", "months, up", "quarters from entry, down", "stays in weeks"]
)
def test_times_are_rounded_to_the_same_unit(name):
    study, unit = real_and_simulated(name)[1], DESIGNS[name].unit
    assert is_multiple(study.subjects["end"] - study.subjects["entry"], unit)
    if DESIGNS[name].stays:
        assert is_multiple(study.events[["t", "resume"]], unit)


def test_rounding_keeps_a_subjects_transitions_apart():
    # A Weibull hazard on a gap clock cannot have an event just as that clock starts.
    study = real_and_simulated(Design("illness", unit=1.0), 2000)[1]
    both = study.events.merge(study.subjects.query("status == 'dead'"), on="id")
    assert (both["t"] < both["end"]).all()


def test_exact_times_are_not_rounded():
    assert real_and_simulated("exact")[1].subjects.query("status == 'a'")["end"].is_unique


def test_values_come_with_the_simulated_events_and_not_with_the_real_ones():
    study = real_and_simulated("a value at each flare")[1]
    deaths = study.subjects.query("status == 'dead'").rename(columns={"end": "t"})
    events = pd.concat([study.events, deaths])[["id", "t"]]
    extra = study.visits[study.visits["t"] % 1 > 0][["id", "t"]]
    assert sorted(extra.to_numpy().tolist()) == sorted(events.to_numpy().tolist())


def test_visits_keep_their_schedule_and_censoring_stays_at_the_last_one():
    study = real_and_simulated("widening visits")[1]
    assert (study.visits["t"] == 0.25 * study.visits.groupby("id").cumcount() ** 2).all()
    censored = study.subjects.query("status == 'censored'")
    assert (
        study.visits.groupby("id")["t"].max()[censored["id"]].tolist() == censored["end"].tolist()
    )


def test_censoring_after_a_real_event_keeps_its_tie_to_covariates():
    # Follow-up lasts 1 to 3 years if x is 1, and otherwise 5 to 8.
    model, truth = true_model(DESIGNS["censoring by x"], 2000, 0)
    subjects = model.simulate(truth | {"a_log_rate": -30, "b_log_rate": -30}, 1).subjects
    assert ((subjects["end"] < 4) == (subjects["x"] == 1)).mean() > 0.97
    assert subjects.groupby("x")["end"].median().tolist() == pytest.approx([6.5, 2], abs=0.2)


@pytest.mark.parametrize("table", ["visits", "rows"])
def test_a_covariate_goes_on_changing_after_a_real_event(table):
    # At each yearly visit, x turns to 1 for good with a chance of 0.3.
    model, truth = true_model(DESIGNS[f"a switch in the {table}"], 1500, 0)
    study = model.simulate(truth | {"a_log_rate": -30, "b_log_rate": -30}, 1)
    rows = study.visits if table == "visits" else study.subjects.eval("t = start")
    has_switched = rows.query("t <= 3").groupby("id")["x"].max()
    assert has_switched.mean() == pytest.approx(1 - 0.7**3, abs=0.04)


def test_a_closing_date_stays_one():
    model, truth = true_model(DESIGNS["closing date"], 200, 0)
    study = model.simulate(truth | {"a_log_rate": -30, "b_log_rate": -30}, 1)
    assert (study.subjects["end"] == 8).all()
    visits = study.visits.merge(study.subjects)
    assert (visits["t"] - visits["entry"]).to_numpy() == pytest.approx(
        visits.groupby("id").cumcount()
    )


def test_a_gap_clock_is_simulated_with_a_covariate_far_from_0():
    hazards = {"flare": pj.Hazard("year", "weibull", recurrent=True, clock="gap")}
    truth = {"flare_log_rate": -1000.0, "flare_coef[year]": 0.5, "flare_shape": 1.0}
    subjects = pd.DataFrame({"year": np.full(200, 2000.0)})
    study = pj.simulate_study(
        {}, hazards, truth, subjects=subjects, visits=[0], censoring=5, random_seed=0
    )
    assert len(study.events) == pytest.approx(200 * 5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, design in DESIGNS.items() if design.checks])
def test_the_truth_is_recovered_from_a_simulated_study(name):
    model, truth = true_model(DESIGNS[name], 800, 0)
    assert_recovers(model.with_study(model.simulate(truth, 1)).maximize(), truth)
