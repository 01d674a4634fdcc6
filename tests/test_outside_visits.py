"""Visits before time 0, after follow-up, or at no stated time."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import pmjoint as pj

from .files import savable
from .studies import fixed

NAMES = {"id": "id", "time": "t", "follow_up": "end", "status": "status", "censored": "no"}
SUBJECTS = pd.DataFrame({"id": [1, 2, 3, 4], "end": [2.0, 3, 1, 2], "status": ["e", "no"] * 2})
# Subject 3 has only early visits, and subject 4 only a late one.
VISITS = pd.DataFrame(
    [
        (1, -2.0, 0.3, 5.0),
        (1, -1.0, 0.1, 1.0),
        (1, 1.0, 0.9, 2.0),
        (1, 2.5, 1.7, 9.0),
        (2, 0.0, -0.4, 0.0),
        (2, 2.0, 0.2, 1.0),
        (3, -3.0, -1.0, 0.0),
        (3, -0.5, 0.5, 3.0),
        (4, 4.0, 2.0, 1.0),
    ],
    columns=["id", "t", "y", "dose"],
)
PARAMS = {
    "y_coef[Intercept]": 0.2,
    "y_coef[t]": 0.3,
    "y_sigma": 0.5,
    "re_sd[y:Intercept]": 0.8,
    "e_log_rate": -1.5,
    "e_coef[dose]": 0.4,
}
CHOICES = [(early, late) for early in ("keep", "drop") for late in ("keep", "drop")]


def model(visits=VISITS, subjects=SUBJECTS, early=None, late=None):
    study = pj.Study(visits, subjects, early_visits=early, late_visits=late, **NAMES)
    return pj.JointModel(
        study, {"y": pj.Marker("y ~ t", "1")}, {"e": pj.Hazard("dose", "constant")}
    )


def by_hand(early, late):
    rate = np.exp(-1.5 + 0.4 * np.arange(4))  # by dose
    events = [
        np.log(rate[2]) - rate[1] - rate[2],
        -2 * rate[0] - rate[1],
        np.log(rate[3]) - rate[3],
        -2 * rate[1],
    ]
    rows = VISITS.merge(SUBJECTS)
    rows = rows[((rows.t >= 0) | (early == "keep")) & ((rows.t <= rows.end) | (late == "keep"))]
    for i, own in rows.groupby("id"):
        covariance = 0.64 + 0.25 * np.eye(len(own))
        events[i - 1] += multivariate_normal.logpdf(own.y, 0.2 + 0.3 * own.t, covariance)
    return np.array(events)


@pytest.mark.parametrize("one_table", [False, True])
@pytest.mark.parametrize(("early", "late"), CHOICES)
def test_the_choice_holds_in_every_copy_of_a_study(early, late, one_table, tmp_path):
    tables = (VISITS.merge(SUBJECTS), None) if one_table else (VISITS, SUBJECTS)
    built, expected = model(*tables, early, late), by_hand(early, late)
    savable(built, PARAMS).save(tmp_path / "fit.nc")
    for copy in (built, pickle.loads(pickle.dumps(built)), pj.load(tmp_path / "fit.nc").model):
        assert copy.log_likelihood(PARAMS).to_numpy() == pytest.approx(expected)
    some = pj.JointModel(built.study.select([1, 3, 4]), built.markers, built.hazards)
    assert some.log_likelihood(PARAMS).to_numpy() == pytest.approx(expected[[0, 2, 3]])


def test_without_a_choice_the_error_names_the_option():
    with pytest.raises(pj.DataError, match=r"subjects 1, 3\..*early_visits"):
        pj.Study(VISITS, SUBJECTS, late_visits="keep", **NAMES)
    with pytest.raises(pj.DataError, match=r"subjects 1, 4\..*late_visits"):
        pj.Study(VISITS, SUBJECTS, early_visits="keep", **NAMES)
    with pytest.raises(pj.SpecificationError, match="late_visits"):
        model(late=True)
    # One value a subject looks like a covariate, until a formula names it as a marker.
    with pytest.raises(pj.DataError, match="late_visits"):
        model(VISITS.drop_duplicates("id", keep="last"), early="keep")


@pytest.mark.parametrize("timed", [True, False])
def test_a_melted_table_needs_no_choice(timed):
    wide = SUBJECTS.assign(
        dose=[0, 1, 2, 1],
        y0=[0.1, 0.5, 0.2, None],
        y2=[1, 0.7, None, None],
        y3=[None, 2] + [None] * 2,
    )
    long = wide.melt([*SUBJECTS, "dose"], var_name="visit", value_name="y")
    long["t"] = long["visit"].str[1:].astype(float).where(timed | long["y"].notna())
    clean = model(long.dropna()[["id", "t", "y"]], wide[[*SUBJECTS, "dose"]])
    melted = model(long, None)
    assert melted.log_likelihood(PARAMS).to_numpy() == pytest.approx(clean.log_likelihood(PARAMS))
    assert len(melted.simulate(PARAMS, 1)) == 4


@pytest.mark.parametrize(("early", "late"), CHOICES)
def test_predictions_follow_the_choice(early, late):
    fit = fixed(model(early=early, late=late), PARAMS)
    rows = VISITS[VISITS["id"] == 1]
    subject = SUBJECTS[:1].assign(status="no")
    found = fixed(fit.model, PARAMS, 2000).predict_marker(rows, subject, landmark=3, times=3)
    rows = rows[((rows.t >= 0) | (early == "keep")) & ((rows.t <= 2) | (late == "keep"))]
    effect = (rows.y - 0.2 - 0.3 * rows.t).sum() / (len(rows) + 0.25 / 0.64)
    assert found["mean"].item() == pytest.approx(1.1 + effect, abs=0.01)


def test_a_prediction_refuses_early_values_if_the_study_made_no_choice():
    fit = fixed(model(VISITS[4:6], SUBJECTS[1:2]), PARAMS)
    with pytest.raises(pj.DataError, match="early_visits"):
        fit.predict_risk(VISITS[:3], landmark=1, times=3)


@pytest.mark.parametrize(("early", "late"), CHOICES)
def test_simulations_and_checks_compare_like_with_like(early, late):
    built = model(early=early, late=late)
    simulated = built.simulate(PARAMS, 1, subjects=50)
    visits = simulated.visits.dropna(subset="y")
    assert (visits["t"] < 0).any() == (early == "keep")
    assert not simulated.visits["dose"].isna().any()
    assert len(built.simulate(PARAMS, 1, visits=[0, 1])) == 4
    curves = built.prior_predictive(draws=20, random_seed=1).curves
    means = curves[curves["statistic"] == "mean"]
    assert means["observed"].max() <= 0.9  # the late values are 1.7 and 2
    assert (means["time"].min() < 0) == (early == "keep")


def test_a_covariates_change_needs_a_time():
    visits = pd.DataFrame({"id": 2, "t": [0, 1, None], "y": [0.1, 0.2, None], "dose": [0, 0, 1]})
    with pytest.raises(pj.DataError, match=r"'t' is missing for subjects 2.*'dose'"):
        model(visits, SUBJECTS[1:2])


def test_a_hazard_is_never_evaluated_outside_follow_up():
    built = model(early="keep", late="keep")
    timed = pj.JointModel(built.study, built.markers, {"e": pj.Hazard("dose + log(t)", "constant")})
    found = timed.log_likelihood(PARAMS | {"e_coef[log(t)]": 0.0})
    assert found.to_numpy() == pytest.approx(by_hand("keep", "keep"))
