"""What is known at a landmark: what counts as evidence, and that nothing reads the future."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import pmjoint as pj

from .histories import NAMES
from .studies import fixed

U = np.linspace(-8, 8, 801)
PRIOR = special.softmax(-(U**2) / 2)
X = pd.DataFrame({"x": [0, 1]})


def small_study(events=(), visits=None, **columns):
    subjects = pd.DataFrame({"id": range(4), "end": 9.0, "status": ["dead", "censored"] * 2})
    subjects = subjects.assign(x=[0, 0, 1, 1], **columns)
    listed = pd.DataFrame(events, columns=["id", "t", "status"]) if events else None
    return pj.Study(visits, subjects, events=listed, **NAMES)


def marker_values():
    return pd.DataFrame({"id": np.repeat(range(4), 2), "t": [0, 1] * 4, "y": np.arange(8) - 3.0})


def means(table, *keys):
    return table.set_index(list(keys))["mean"].sort_index()


def death_between(start, stop, prior=PRIOR):
    rate = np.exp(-2.5 + 0.8 * U)
    return 1 - (prior @ np.exp(-stop * rate)) / (prior @ np.exp(-start * rate))


def test_a_population_has_unknown_visits_and_a_patient_has_none():
    hazards = {
        "visit": pj.Hazard("value(y)", "constant", visits="y"),
        "dead": pj.Hazard("x + value(y)", "constant"),
    }
    model = pj.JointModel(small_study(visits=marker_values()), {"y": "y ~ 1"}, hazards)
    truth = {"y_coef[Intercept]": 0, "y_sigma": 0.5, "re_sd[y:Intercept]": 1, "dead_coef[x]": 0}
    truth |= {"visit_log_rate": 0.3, "visit_coef[value(y)]": 0.6}
    fit = fixed(model, truth | {"dead_log_rate": -2.5, "dead_coef[value(y)]": 0.8})
    assert death_between(3, 8) == pytest.approx(0.329, abs=0.001)
    population = fit.population_risk(X[:1], landmark=3, times=8)["mean"][0]
    levels = fit.contrast({"x": [0, 1]}, landmark=3, times=8, kind="levels")["mean"][0]
    assert [population, levels] == pytest.approx([death_between(3, 8)] * 2, abs=5e-4)
    never_came = PRIOR * np.exp(-3 * np.exp(0.3 + 0.6 * U))
    patient = fit.predict_risk(None, X[:1].assign(id=1), landmark=3, times=8)["mean"][0]
    assert patient == pytest.approx(death_between(3, 8, never_came), abs=5e-4)


@pytest.fixture(scope="module")
def flaring():
    hazards = {
        "flare": pj.Hazard("x + frailty(flare)", "constant", recurrent=True),
        "dead": pj.Hazard("frailty(flare)", "constant"),
    }
    model = pj.JointModel(small_study([(0, 1, "flare"), (2, 1, "flare")]), {}, hazards)
    truth = {"flare_log_rate": 0, "flare_coef[x]": -0.7, "re_sd[flare:frailty]": 1}
    return fixed(model, truth | {"dead_log_rate": -2.5, "dead_coef[frailty(flare)]": 0.8})


def flares_between(start, stop, prior):
    rate = np.exp(-2.5 + 0.8 * U)
    years = (np.exp(-start * rate) - np.exp(-stop * rate)) / rate
    return (prior @ (np.exp(U) * years)) / (prior @ np.exp(-start * rate))


def test_a_treatment_that_only_prevents_flares_leaves_death_alone(flaring):
    question = {"landmark": 3, "times": 8}
    ratios = flaring.contrast({"x": [0, 1]}, kind="ratio", **question)
    assert ratios.set_index(["quantity", "name"])["median"]["risk", "dead"] == pytest.approx(
        1, 1e-3
    )
    levels = means(flaring.contrast({"x": [0, 1]}, kind="levels", **question), "quantity", "name")
    expected = flares_between(3, 8, PRIOR) * np.exp([0, -0.7])
    assert levels["count", "flare"].tolist() == pytest.approx(expected, rel=1e-3)
    assert expected[0] == pytest.approx(4.3, abs=0.05)


def test_recurrences_after_censoring_are_unknown(flaring):
    left = pd.DataFrame({"id": [1], "x": 0, "end": 1.0, "status": "censored"})
    found = flaring.predict_count(None, left, landmark=3, times=8)["mean"].item()
    assert found == pytest.approx(flares_between(3, 8, PRIOR * np.exp(-np.exp(U))), rel=1e-3)


def test_unknown_recurrences_set_the_counts_and_clocks_at_the_landmark():
    counted = "minimum(count(flare), 2)"
    hazards = {
        "flare": pj.Hazard(f"x + {counted}", "weibull", recurrent=True, clock="gap"),
        "dead": pj.Hazard(counted, "constant"),
    }
    events = [(0, 1, "flare"), (0, 2, "flare"), (2, 1, "flare")]
    truth = {"flare_log_rate": -1.5, "flare_shape": 2, "flare_coef[x]": 0, "dead_log_rate": -3}
    truth |= {f"flare_coef[{counted}]": 0.4, f"dead_coef[{counted}]": 0.7}
    fit = fixed(pj.JointModel(small_study(events), {}, hazards), truth)

    rng, size = np.random.default_rng(0), 400_000
    rates = np.exp(-1.5 + 0.4 * np.minimum(np.arange(25), 2))
    flares = np.sqrt(rng.exponential(size=(size, 25)) / rates).cumsum(axis=1)
    level, first, second = rng.exponential(size=size) / np.exp(-3), flares[:, 0], flares[:, 1]
    by_second = first + np.exp(0.7) * (second - first)
    death = np.select(
        [level < first, level < by_second],
        [level, first + (level - first) / np.exp(0.7)],
        second + (level - by_second) / np.exp(1.4),
    )
    flares, death = flares[death > 3], death[death > 3]
    count = ((flares > 3) & (flares < np.minimum(death, 5)[:, None])).sum(axis=1)

    table = fit.contrast({"x": [0, 1]}, landmark=3, times=5, kind="levels", subjects=X[:1])
    found = means(table[table["setting"] == "0"], "quantity", "name")
    assert found["count", "flare"] == pytest.approx(count.mean(), abs=0.006)
    assert found["risk", "dead"] == pytest.approx(np.mean(death < 5), abs=0.003)
    assert found["rmst", "event-free"] == pytest.approx(np.minimum(death, 5).mean() - 3, abs=0.004)
    any_flare = fit.population_risk(X[:1], landmark=3, times=5, causes="flare")["mean"].item()
    assert any_flare == pytest.approx(np.mean(count > 0), abs=0.003)


def test_nobody_in_a_population_is_ill_unseen_at_the_landmark():
    hazards = {
        "ill": pj.Hazard("x", "constant"),
        "dead": pj.Hazard("1", "constant", after=[None, "ill"]),
    }
    subjects = small_study().subjects.assign(seen=8.0)
    events = pd.DataFrame({"id": [0, 2], "after": 1.0, "t": 2.0, "status": "ill"})
    study = pj.Study(None, subjects, events=events, event_after="after", last_seen="seen", **NAMES)
    truth = {"ill_log_rate": np.log(0.2), "ill_coef[x]": 0, "dead_log_rate": np.log(0.1)}
    fit = fixed(pj.JointModel(study, {}, hazards), truth)
    table = fit.contrast({"x": [0, 1]}, landmark=4, times=[4, 6], kind="levels")
    ill = means(table[table["setting"] == "0"], "quantity", "name", "time")["state", "ill"]
    assert ill.tolist() == pytest.approx([0, np.exp(-0.2) - np.exp(-0.6)], abs=5e-4)


@pytest.fixture(scope="module")
def relapsing():
    """A relapse multiplies the hazard by 8. Those who die first never have one."""
    rng = np.random.default_rng(0)
    switch, level = rng.exponential(4, 1500), rng.exponential(size=1500) / 0.05
    death = np.where(level < switch, level, switch + (level - switch) / 8)
    subjects = pd.DataFrame({"id": range(1500), "end": np.minimum(death, 8), "switch": switch})
    subjects["status"] = np.where(death < 8, "dead", "censored")
    subjects["switch"] = subjects["switch"].where(subjects["switch"] < subjects["end"], np.inf)
    return subjects.assign(x=rng.integers(2, size=1500), months=12 * subjects["switch"])


@pytest.mark.parametrize("term", ["I(t > switch)", "I(12 * t > months)"])
def test_scores_ask_if_a_switch_was_known_ahead(relapsing, term):
    study, name = pj.Study(None, relapsing, **NAMES), term.removesuffix(")").split()[-1]
    model = pj.JointModel(study, {}, {"dead": pj.Hazard(f"x + {term}", "constant")})
    estimate = model.maximize().params
    assert estimate[f"dead_coef[{term}]"] == pytest.approx(np.log(8), abs=0.2)
    fit, window = fixed(model, {**estimate, "dead_coef[x]": 0}), {"landmark": 0, "horizon": 5}
    for ask in (
        lambda: fit.score(**window),
        lambda: pj.cross_validate(model, folds=2, draws=100, **window),
        lambda: fit.contrast({"x": [0, 1]}, times=5),
    ):
        with pytest.raises(pj.SpecificationError, match=f"(?s){name}': False.*{name}': True"):
            ask()
    unknown, planned = (pj.Assume(known_ahead={name: each}) for each in (False, True))
    assert fit.score(**window, assume=unknown)["auc"].item() == 0.5
    assert fit.score(**window, assume=planned)["auc"].item() > 0.65

    # From a later landmark, those who have relapsed are told from those who have not.
    later = relapsing[relapsing["end"] > 2]
    has_relapsed, dies = later["switch"] <= 2, later["end"] < 5
    expected = (1 + has_relapsed[dies].mean() - has_relapsed[~dies].mean()) / 2
    found = fit.score(landmark=2, horizon=5, assume=unknown)["auc"].item()
    assert found == pytest.approx(expected)


def test_in_a_prediction_a_switch_that_is_given_is_known(relapsing):
    study = pj.Study(None, relapsing, **NAMES)
    terms = "I(t > switch) + maximum(t - switch, 0)"
    model = pj.JointModel(study, {}, {"dead": pj.Hazard(terms, "constant")})
    fit = fixed(model, dict(zip(model.parameters, [np.log(8), 0, np.log(0.05)], strict=True)))
    found = fit.population_risk(pd.DataFrame({"switch": [2, np.inf]}), times=5, causes="dead")
    assert found["mean"].tolist() == pytest.approx(-np.expm1([-1.3, -0.25]))


def test_a_missing_or_misused_switch_time_says_what_to_write(relapsing):
    def model(subjects, formula):
        return pj.JointModel(pj.Study(None, subjects, **NAMES), {}, {"dead": formula})

    with pytest.raises(pj.DataError, match=r"'switch' is missing.*fillna\(np.inf\)"):
        model(relapsing.replace(np.inf, np.nan), "I(t > switch)")
    for formula in ("switch", "log(switch) + I(t > switch)", "abs(t - switch)"):
        with pytest.raises(pj.DataError, match="'switch' is infinite"):
            model(relapsing, formula)


def test_having_dropped_out_is_evidence_about_the_marker():
    hazards = {"dead": pj.Hazard("value(y)", "constant")}
    model = pj.JointModel(small_study(visits=marker_values()), {"y": "y ~ 1"}, hazards)
    truth = {"y_coef[Intercept]": 0, "y_sigma": 1, "re_sd[y:Intercept]": 1}
    fit = fixed(model, truth | {"dead_log_rate": -2.5, "dead_coef[value(y)]": 1.5}, draws=2000)
    visit = pd.DataFrame({"id": [1], "t": 0.0, "y": 0.5})
    given_value = PRIOR * np.exp(-((0.5 - U) ** 2) / 2)
    stayed = given_value * np.exp(-2 * np.exp(-2.5 + 1.5 * U))
    for status, landmark, weights in [
        ("dead", None, stayed * np.exp(1.5 * U)),
        ("dead", 2, stayed * np.exp(1.5 * U)),
        ("dead", 5, stayed * np.exp(1.5 * U)),
        ("dead", 0, given_value),
        ("censored", None, stayed),
        ("censored", 5, stayed),
    ]:
        subject = pd.DataFrame({"id": [1], "end": 2.0, "status": status})
        found = fit.predict_marker(visit, subject, landmark=landmark, times=6)["mean"].item()
        assert found == pytest.approx(np.average(U, weights=weights), abs=0.02)
    with pytest.raises(pj.DataError, match="its time is not given"):
        fit.predict_marker(visit, pd.DataFrame({"id": [1], "status": "dead"}), times=6)


def test_a_list_of_landmarks_is_each_on_its_own(marginal):
    patient = [table[table["id"] == 11] for table in pj.datasets.pbc()]
    both = marginal.predict_risk(*patient, landmark=[2, 6], times=[4, 8], draws=20)
    for landmark, times in [(2, [4, 8]), (6, 8)]:
        alone = marginal.predict_risk(*patient, landmark=landmark, times=times, draws=20)
        own = both[both["landmark"] == landmark].drop(columns="landmark")
        pd.testing.assert_frame_equal(own.reset_index(drop=True), pd.DataFrame(alone))
    paired = marginal.predict_risk(*patient, landmark=[6, 2], horizon=[9, 5], draws=20)
    assert paired.groupby("landmark")["time"].first().to_dict() == {2: 5, 6: 9}
    draws = marginal.predict_risk(*patient, landmark=[2, 6], times=[4, 8], return_draws=True)
    assert draws.dims == ("draw", "subject", "landmark", "cause", "time")
    assert len(both.plot().axes[0].lines) == 2


@pytest.mark.parametrize("term", ["expit((t - switch) / 0.2)", "expit(5 * t - 4 * switch)"])
def test_a_smooth_switch_is_not_read_ahead(term):
    study = small_study(switch=[1.0, 7, 3, 8])
    model = pj.JointModel(study, {}, {"dead": pj.Hazard(term, "constant")})
    fit = fixed(model, dict(zip(model.parameters, [2, -2], strict=True)))
    with pytest.raises(pj.SpecificationError, match="known_ahead"):
        fit.score(landmark=0, horizon=9)
    unknown = pj.Assume(known_ahead={"switch": False})
    (window,) = fit.score(landmark=0, horizon=9, assume=unknown)._windows
    assert window.risk[:, 0] == pytest.approx(-np.expm1(-9 * np.exp(-2)), abs=4e-4)


def test_a_subject_who_left_before_the_landmark_may_have_changed_state():
    hazards = {"ill": pj.Hazard("1", "constant")}
    hazards["dead"] = pj.Hazard("1", "constant", after=[None, "ill"])
    model = pj.JointModel(small_study([(0, 1, "ill"), (3, 2, "ill")]), {}, hazards)
    fit = fixed(model, {"ill_log_rate": -1, "dead_log_rate": -2})
    left = pd.DataFrame({"id": [1], "end": 1.0, "status": "censored"})
    with pytest.raises(pj.DataError, match=r"state at the landmark is not known.*landmark='end'"):
        fit.predict_state(None, left, landmark=5, times=7)
    # The ill have no other state to go to while they live.
    ill = pd.DataFrame({"id": [1], "t": 0.5, "status": "ill"})
    found = means(fit.predict_state(None, left, events=ill, landmark=5, times=7), "state")
    assert found["ill"] == pytest.approx(np.exp(-2 * np.exp(-2)), abs=4e-4)


@pytest.mark.parametrize(
    "time",
    [pd.Timedelta(days=365), np.timedelta64(365, "D"), np.timedelta64(10**16, "ns")],
    ids=str,
)
def test_a_duration_is_not_read_as_nanoseconds(flaring, time):
    new = X[:1].assign(id=1)
    for ask in (
        lambda: flaring.predict_risk(None, new, landmark=0, times=[time]),
        lambda: flaring.predict_risk(None, new, landmark=time, times=5),
        lambda: flaring.predict_risk(None, new, landmark=0, horizon={1: time}),
        lambda: flaring.predict_risk(None, new, landmark=0, times=pd.date_range("2020", "2021")),
        lambda: flaring.contrast({"x": [0, 1]}, landmark=time, times=5),
        lambda: flaring.score(landmark=0, horizon=time),
        lambda: flaring.baseline_hazard([time]),
    ):
        with pytest.raises(pj.SpecificationError, match="not as dates or durations"):
            ask()
