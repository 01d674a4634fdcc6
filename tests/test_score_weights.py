"""Scores of censored and coarsely timed data, against those of the outcomes as they really were."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj

from .histories import NAMES
from .studies import QUIET, fixed


def ended(subjects, death, censoring):
    status = np.where(death <= censoring, "dead", "censored")
    return subjects.assign(end=np.minimum(death, censoring), status=status)


def auc(risk, dies):
    return stats.mannwhitneyu(risk[dies], risk[~dies]).statistic / dies.sum() / (~dies).sum()


def test_those_who_stay_and_those_who_leave_are_read_at_the_same_time():
    rng, size = np.random.default_rng(0), 3000
    level = rng.normal(size=size)
    death = np.log1p(0.3 * rng.exponential(size=size) / np.exp(-3 + 0.2 * level)) / 0.3
    subjects = ended(pd.DataFrame({"id": range(size)}), death, rng.choice([2.2, 4.2, 7], size))
    who, step = np.nonzero(np.arange(0, 7, 0.5) < subjects["end"].to_numpy()[:, None])
    visits = pd.DataFrame(
        {"id": who, "t": step / 2, "y": rng.normal(level[who] + 0.75 * step, 0.3)}
    )
    hazards = {"dead": pj.Hazard("value(y)", "constant")}
    model = pj.JointModel(pj.Study(visits, subjects, **NAMES), {"y": "y ~ t"}, hazards)
    fit = fixed(model, dict(zip(model.parameters, [0, 1.5, 0.3, 0.2, -3, 1], strict=True)))
    scores = fit.score(landmark=1, horizon=6)
    (window,) = scores._windows
    dies = death[death > 1] <= 6
    assert scores["brier"].item() == pytest.approx(
        np.mean((dies - window.risk[:, 0]) ** 2), abs=0.004
    )
    assert window.weights().max() < 4  # a third stay


def test_centres_that_opened_late_do_not_flatter_the_model():
    rng, size = np.random.default_rng(0), 6000
    effects, centre, x = rng.normal(size=20), np.arange(size) % 20, rng.normal(size=size)
    rate = np.exp(-2.3 + effects[centre] + 0.5 * x)
    death, is_late = rng.exponential(1 / rate), effects[centre] > np.median(effects)
    censoring = np.where(is_late, rng.uniform(0.2, 6, size), rng.uniform(6, 10, size))
    subjects = ended(pd.DataFrame({"id": range(size), "x": x, "centre": centre}), death, censoring)
    hazards = {"dead": pj.Hazard("x + (1 | centre)", "constant")}
    model = pj.JointModel(pj.Study(None, subjects, **NAMES), {}, hazards)
    fit = fixed(model, dict(zip(model.parameters, [0.5, -2.3, *effects, 1], strict=True)))
    expected, window = auc(rate, death <= 5), {"landmark": 0, "horizon": 5}
    assert fit.score(**window, censoring="kaplan-meier")["auc"].item() > expected + 0.03
    scores = fit.score(**window)
    assert scores["auc"].item() == pytest.approx(expected, abs=0.012)
    # Over seeds, the slope has a mean of 1.01 and an sd of 0.065.
    assert scores.calibration_slope()["slope"].item() == pytest.approx(1, abs=0.2)


def found_at_checks(first_check):
    rng, size = np.random.default_rng(1), 6000
    x = rng.normal(size=size)
    rate = np.exp(-3.5 + 0.6 * x)
    death, first = np.sqrt(rng.exponential(1 / rate)), first_check(rng, size)
    found = first + 2 * np.ceil(np.maximum(death - first, 0) / 2)
    subjects = ended(pd.DataFrame({"id": range(size), "x": x}), found, first + 8)
    subjects["after"] = np.maximum(subjects["end"] - 2, 0).where(subjects["status"] == "dead")
    study = pj.Study(None, subjects, event_after="after", **NAMES)
    model = pj.JointModel(study, {}, {"dead": pj.Hazard("x", "weibull")})
    return model, x, death


def observed_risk(scores):
    return np.average(scores.calibration["observed"], weights=scores.calibration["subjects"])


def test_a_time_between_common_checks_is_refused_with_those_that_can_be_scored():
    model, x, death = found_at_checks(lambda rng, size: np.full(size, 2.0))
    fit = fixed(model, {"dead_coef[x]": 0.6, "dead_log_rate": -3.5, "dead_shape": 2})
    for what, window in {"horizon": (0, 5), "landmark": (3, 6)}.items():
        with pytest.raises(pj.DataError, match=f"either side of the {what}.*2, 4, 6, 8"):
            fit.score(landmark=window[0], horizon=window[1])
    scores = fit.score(landmark=2, horizon=6)
    assert observed_risk(scores) == pytest.approx(np.mean(death[death > 2] <= 6))
    assert scores["auc"].item() == pytest.approx(auc(x[death > 2], death[death > 2] <= 6), abs=1e-4)


@pytest.mark.parametrize("log_rate", [-3.5, -5.0])
def test_staggered_checks_give_the_true_risk_whatever_the_model_says(log_rate):
    model, x, death = found_at_checks(lambda rng, size: rng.uniform(0.01, 2, size))
    fit = fixed(model, {"dead_coef[x]": 0.6, "dead_log_rate": log_rate, "dead_shape": 2})
    scores, dies = fit.score(landmark=2, horizon=5), death[death > 2] <= 5
    assert observed_risk(scores) == pytest.approx(dies.mean(), abs=0.012)
    assert scores["auc"].item() == pytest.approx(auc(x[death > 2], dies), abs=0.01)
    if log_rate == -3.5:
        assert scores.calibration_slope()["intercept"].item() == pytest.approx(0, abs=0.08)


def noise(size, columns, seed):
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame(rng.normal(size=(size, columns))).add_prefix("z").assign(id=range(size))
    study = pj.Study(None, ended(subjects, rng.exponential(8, size), 10), **NAMES)
    formula = " + ".join(subjects.columns[:-1])
    return pj.JointModel(study, {}, {"dead": pj.Hazard(formula, "constant")})


def test_a_fits_own_subjects_are_recognised_in_any_study():
    model, window = noise(300, 20, 0), {"landmark": 0, "horizon": 5}
    fit, study = model.fit(**QUIET), model.study
    left_out, apparent = (
        fit.score(**window, leave_out=each)["auc"].item() for each in (True, False)
    )
    assert apparent > left_out + 0.08
    shortened = study.subjects.assign(end=lambda t: t["end"].clip(upper=7))
    shortened["status"] = shortened["status"].where(shortened["end"] < 7, "censored")
    for own in (study.select(study.ids[1:]), pj.Study(None, shortened, **NAMES)):
        scores = fit.score(own, **window)
        assert scores["auc"].item() == pytest.approx(left_out, abs=0.01)
        assert scores["validation"].item() == "leave-one-out"

    strangers = noise(300, 20, 1).study  # who have the same ids
    assert fit.score(strangers, **window)["validation"].item() == "given study"
    mixed = pd.concat([study.subjects[:150], strangers.subjects[150:]])
    validation = fit.score(pj.Study(None, mixed, **NAMES), **window)["validation"].item()
    assert validation == "given study, 50% leave-one-out"


def test_weights_that_cannot_leave_subjects_out_are_reported():
    fit = noise(100, 25, 0).fit(**QUIET)
    with pytest.warns(pj.ConvergenceWarning, match="Pareto k.*cross_validate"):
        scores = fit.score(landmark=0, horizon=5)
    assert scores["high_pareto_k"].item() > 5


def test_a_copy_of_the_study_is_recognised_with_other_ids_digits_or_imputations():
    model, window = noise(300, 20, 0), {"landmark": 0, "horizon": 5}
    fit, table = model.fit(**QUIET), model.study.subjects
    expected = fit.score(**window)["auc"].item()
    imputed = table.assign(z0=table["z0"].where(table["id"] % 2 == 0, 0.0))
    rounded = table.round(1).assign(end=np.ceil(table["end"] * 12) / 12)
    for copy in (table.assign(id=table["id"].map("{:03}".format)), rounded, imputed):
        scores = fit.score(pj.Study(None, copy, **NAMES), **window)
        assert scores["validation"].item() == "leave-one-out"
        assert scores["auc"].item() == pytest.approx(expected, abs=0.02)


def true_fit(subjects, hazards=None, **columns):
    """Fix a model of x at the truth, in which the log hazard of death is x - 2."""
    hazards = {"dead": [1, -2]} | (hazards or {})
    specs = dict.fromkeys(hazards, pj.Hazard("x", "constant"))
    model = pj.JointModel(pj.Study(None, subjects, **NAMES, **columns), {}, specs)
    return fixed(model, dict(zip(model.parameters, np.ravel([*hazards.values()]), strict=True)))


@pytest.mark.parametrize("censoring", ["cox", "kaplan-meier"])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_follow_up_that_ends_at_a_check_near_the_horizon(censoring, dropout):
    rng, size = np.random.default_rng(0), 12_000
    x = rng.normal(size=size)
    death, rows = rng.exponential(np.exp(2 - x)), np.arange(size)
    checks = np.c_[np.zeros(size), np.arange(1, 6) + rng.normal(0, 0.03, (size, 5))]
    last = np.minimum(rng.geometric(dropout or 1e-9, size), 5)
    found = np.minimum((checks < death[:, None]).sum(axis=1), last)
    subjects = ended(pd.DataFrame({"id": rows, "x": x}), death, checks[rows, last])
    subjects["end"] = checks[rows, found]
    subjects["after"] = np.where(subjects["status"] == "dead", checks[rows, found - 1], np.nan)
    fit = true_fit(subjects, event_after="after")
    scores = fit.score(landmark=3, horizon=5, censoring=censoring)
    assert observed_risk(scores) == pytest.approx(np.mean(death[death > 3] <= 5), abs=0.012)


def test_a_horizon_that_a_high_risk_group_never_reaches_is_refused():
    rng, size = np.random.default_rng(0), 2000
    x = np.arange(size) % 2 + rng.normal(0, 0.1, size)
    death, censoring = rng.exponential(np.exp(2 - x)), rng.uniform(1, np.where(x > 0.5, 3.5, 9))
    fit = true_fit(ended(pd.DataFrame({"id": range(size), "x": x}), death, censoring))
    with pytest.raises(pj.DataError, match=r"risk of 'dead'.*earlier horizon"):
        fit.score(landmark=0, horizon=4)
    scores = fit.score(landmark=0, horizon=2.5)
    assert scores["auc"].item() == pytest.approx(auc(x, death <= 2.5), abs=0.02)


def test_causes_that_are_more_often_unknown_in_some_subjects():
    rng, size = np.random.default_rng(0), 5000
    x = rng.normal(size=size)
    death, other = rng.exponential(np.exp(2 - x)), rng.exponential(np.exp(2 + x / 2))
    end, cause = np.minimum(death, other), np.where(death < other, "dead", "other")
    cause = np.where(rng.random(size) < np.where(x > 0, 0.6, 0.05), "unsure", cause)
    subjects = pd.DataFrame({"id": range(size), "x": x, "end": np.minimum(end, 6)})
    subjects["status"] = np.where(end < 6, cause, "censored")
    fit = true_fit(subjects, {"other": [-0.5, -2]}, unknown="unsure")
    expected = auc(x, (death < other) & (death <= 4))
    assert fit.score(landmark=0, horizon=4)["auc"]["dead"] == pytest.approx(expected, abs=0.01)


def test_late_recruits_who_cannot_reach_the_horizon_are_stood_in_for():
    rng, size = np.random.default_rng(0), 6000
    x, year = rng.normal(size=size), rng.integers(6, size=size)
    death, censoring = rng.exponential(np.exp(2 - x)), 7 - year - rng.random(size)
    subjects = ended(pd.DataFrame({"id": range(size), "x": x, "year": year}), death, censoring)
    hazards = {"dead": pj.Hazard("x + year", "constant")}
    model = pj.JointModel(pj.Study(None, subjects, **NAMES), {}, hazards)
    fit = fixed(model, dict(zip(model.parameters, [1, 0, -2], strict=True)))
    scores = fit.score(landmark=0, horizon=4)
    assert observed_risk(scores) == pytest.approx(np.mean(death <= 4), abs=0.02)
    assert scores["auc"].item() == pytest.approx(auc(x, death <= 4), abs=0.02)
