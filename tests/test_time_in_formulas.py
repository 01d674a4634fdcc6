"""Formulas that jump or bend in time, and time as a factor."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from pmjoint._formula.breaks import find_breaks
from pmjoint._formula.formula import Formula
from pmjoint._formula.parsing import parse

from .studies import SIMULATED, fixed

VISITS = pd.DataFrame({"id": np.repeat([0, 1, 2], 3), "t": [0.0, 2, 7] * 3, "y": np.arange(9) % 4})
SUBJECTS = pd.DataFrame(
    {"id": range(3), "follow_up": 10.0, "status": "a", "sw": [0.33, 8.6, 25], "arm": list("pqp")}
)
STUDY = pj.Study(VISITS.assign(due=[1.0, 5, 3, 4, 4, 4, 3, 1, 9]), SUBJECTS, **SIMULATED)
NOISE = {"y_sigma": 1.0, "re_sd[y:Intercept]": 1e-6, "a_log_rate": -2.0}


def breaks(text, lag=0.0, at_knots=False):
    """Return each subject's breaks."""
    cohort = STUDY._data.cohort
    formula = Formula.read(parse(text)).learn(cohort, cohort.visits.subject, cohort.visits.time)
    found = find_breaks(cohort, [(formula, lag)], 10.0, at_knots, [])
    return [sorted([*found.common, *found.time[found.subject == i]]) for i in range(3)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I(t * 12 > 24)", [2]),
        ("I(scale(t) > 0)", [3]),
        ("I(log(t + 1) >= 4)", [np.exp(4) - 1]),
        ("minimum(2 * t, 5) + maximum(t - 3, 0) + abs(t / 2 - 2)", [2.5, 3, 4]),
        ("C(t > 2)", [2]),
        ("I((t > 2) & (t < 2.05))", [2, 2.05]),
        ("I((t - 2.1) ** 2 < 0.0001)", [2.09, 2.11]),
        ("I(abs(t - 2.1) < 0.001)", [2.099, 2.1, 2.101]),
        ("I(t * (2.04 < t < 2.06) > 2.05)", [2.04, 2.05, 2.06]),
        ("C(t)", [2, 7]),
        ("C(minimum(7 * t, 21))", [2, 3]),
        ("t + I(sw > 3) + ns(t, 2)", []),
    ],
)
def test_breaks_are_where_the_values_jump(text, expected):
    for found in breaks(text):
        assert np.unique(np.round(found, 12)) == pytest.approx(expected, abs=1e-11)


def test_breaks_follow_subjects_lags_and_changing_covariates():
    assert breaks("I(t > sw)") == [[0.33], [8.6], [25]]
    assert breaks("I(t > sw)", lag=1) == [[1, 1.33], [1, 9.6], [1, 26]]
    assert breaks("I(t > 2 + (arm == 'q'))") == [[2], [3], [2]]
    # `due` changes at 2 and 7, and counts only while it holds.
    assert breaks("I(t > due)") == [[1, 2, 5, 7], [4], [2, 7, 9]]


def test_knots_are_those_of_splines_of_time_on_its_own_scale():
    assert breaks("ns(sqrt(sw), 2)", at_knots=True)[0] == []
    assert breaks("ns(12 * t, knots=[36])", at_knots=True)[0] == pytest.approx([3, 7])


def test_a_risk_follows_each_subjects_own_switch():
    model = pj.JointModel(STUDY, {"y": "y ~ 1"}, {"a": pj.Hazard("I(t > sw)", "constant")})
    fit = fixed(model, NOISE | {"y_coef[Intercept]": 0.0, "a_coef[I(t > sw)]": -3.0})
    sw = np.array([0.33, 8.0, 8.2, 8.6, 12.5])
    risks = fit.population_risk(pd.DataFrame({"sw": sw}), times=14).query("cause == 'a'")
    expected = 1 - np.exp(-np.exp(-2) * sw - np.exp(-5) * (14 - sw))
    assert risks["mean"].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_a_step_at_the_time_of_an_event_is_no_slope():
    marker, hazard = "y ~ t + I(t >= 10)", pj.Hazard("slope(y)", "constant")
    model = pj.JointModel(STUDY, {"y": marker}, {"a": hazard})
    params = dict.fromkeys(model.parameters, 0.5) | NOISE
    with_slope, without = (model.log_likelihood(params | {"a_coef[slope(y)]": a}) for a in (1, 0))
    expected = 0.5 - 10 * np.exp(-2) * (np.exp(0.5) - 1)
    assert (with_slope - without).to_numpy() == pytest.approx(expected, abs=1e-5)


MEANS = {"p": [1.0, 2.0, 0.5], "q": [0.5, 1.75, 1.0]}  # at times 0, 2 and 7
BY_VISIT = NOISE | {
    "y_coef[Intercept]": 1.0,
    "y_coef[C(t)[T.2]]": 1.0,
    "y_coef[C(t)[T.7]]": -0.5,
    "y_coef[arm[T.q]]": -0.5,
    "y_coef[C(t)[T.2]:arm[T.q]]": 0.25,
    "y_coef[C(t)[T.7]:arm[T.q]]": 1.0,
}


def by_visit(kind):
    hazard = pj.Hazard(f"{kind}(y)", "constant")
    model = pj.JointModel(STUDY, {"y": "y ~ C(t) * arm"}, {"a": hazard})
    return model, BY_VISIT | {f"a_coef[{kind}(y)]": 0.1}


@pytest.mark.parametrize("kind", ["value", "slope", "area", "mean"])
def test_time_as_a_factor_runs_straight_between_visits(kind):
    fit = fixed(*by_visit(kind))
    step = 1e-4
    time = np.arange(step / 2, 9, step)
    for arm, means in MEANS.items():
        value = np.interp(time, [0, 2, 7], means)
        area = (np.cumsum(value) - value / 2) * step
        path = {"value": value, "slope": np.gradient(value, step), "area": area}
        hazard = np.exp(-2 + 0.1 * path.get(kind, area / time))
        risk = fit.population_risk(pd.DataFrame({"arm": [arm]}), times=9).query("cause == 'a'")
        assert risk["mean"].item() == pytest.approx(1 - np.exp(-hazard.sum() * step), abs=1e-5)


def test_time_as_a_factor_is_predicted_and_simulated_off_schedule():
    model, params = by_visit("value")
    fit, times = fixed(model, params), [1.0, 2.0, 4.5, 9.0]
    found = fit.predict_marker(VISITS[3:6], SUBJECTS[1:2], times=times)
    assert found["mean"].tolist() == pytest.approx([1.125, 1.75, 1.375, 1.0], abs=1e-4)
    exact = params | {"y_sigma": 1e-6, "a_log_rate": -30.0}
    simulated = model.simulate(exact, 0, visits=times, censoring=10).visits
    assert simulated["y"][:4].tolist() == pytest.approx([1.5, 2, 1.25, 0.5], abs=1e-4)
