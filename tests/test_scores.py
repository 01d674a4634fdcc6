"""AUC, Brier score, calibration and cross-validation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmjoint as pj
from pmjoint._check import scores
from pmjoint._check.windows import Predictions
from pmjoint._kernel.integral import integrate

from .studies import LINE, QUIET, SIMULATED, TRUTH, WEIBULL, by_hand, fixed


def scored(risk, end, cause, horizon):
    names, ids = ("dead", "transplanted")[: risk.shape[1]], np.arange(len(end))
    risk = np.c_[risk, np.zeros((len(end), 2 - risk.shape[1]))]
    times = 0 * end, 0 * end + horizon, end
    each = Predictions(0.0, horizon, names, end, cause, risk, risk, ids, *times, np.nan * end)
    return scores.score([each], None, False, "given", 0.95)


def test_scores_match_riskregression():
    # From Score() in R's riskRegression 2022.11.28. Times and risks are tied.
    visits, subjects = pj.datasets.pbc()
    bili = visits.groupby("id")["bili"].first().to_numpy()
    risk = np.c_[(bili / (bili + 4)).round(1), (5 / subjects["age"]).round(2)]
    cause = subjects["status"].map({"alive": -1, "dead": 0, "transplanted": 1}).to_numpy()
    found = scored(risk, np.ceil(subjects["years"].to_numpy() * 2) / 2, cause, 7.2)
    assert found["auc"].tolist() == pytest.approx([0.8173783, 0.7727636], abs=1e-6)
    assert found["brier"].tolist() == pytest.approx([0.1624754, 0.08027824], abs=1e-6)
    assert found["brier_null"].tolist() == pytest.approx([0.2302216, 0.08331094], abs=1e-6)
    assert found["auc_lower"]["dead"] == pytest.approx(0.7656013, abs=0.005)
    assert found["brier_upper"].tolist() == pytest.approx([0.1854073, 0.1053209], abs=0.004)


@pytest.mark.parametrize(("horizon", "unknown"), [(8, 0), (8, 0.3), (10, 0)])
def test_scores_match_those_before_censoring(horizon, unknown):
    visits, subjects, time, cause = by_hand(10_000, 4)
    hidden = (subjects["status"] != "censored") & (
        np.random.default_rng(0).random(len(time)) < unknown
    )
    study = pj.Study(
        visits,
        subjects.assign(status=subjects["status"].mask(hidden, "?")),
        unknown="?",
        **SIMULATED,
    )
    fit = fixed(pj.JointModel(study, LINE, WEIBULL), TRUTH)
    found = fit.score(landmark=2, horizon=horizon, ci_prob=0.999)
    known = (subjects["follow_up"] > 2).to_numpy()
    risks = fit.predict_risk(
        visits[visits["id"].isin(subjects["id"][known])], subjects[known], landmark=2, times=horizon
    )
    for label, row in found.iterrows():
        risk = risks["mean"][risks["cause"] == label].to_numpy()
        event = ((cause == label) & (time <= horizon))[known]
        auc = stats.mannwhitneyu(risk[event], risk[~event]).statistic / event.sum() / (~event).sum()
        assert row["auc_lower"] < auc < row["auc_upper"] < row["auc_lower"] + 0.08
        assert row["brier_lower"] < np.mean((event - risk) ** 2) < row["brier_upper"]
        assert row["brier"] < row["brier_null"]
    groups = found.calibration
    assert groups["predicted"].between(groups["lower"] - 0.003, groups["upper"] + 0.003).all()


def test_several_landmarks_at_once(marginal):
    both = marginal.score(landmark=[2, 5], horizon=[5, 8], draws=10)
    second = marginal.score(landmark=5, horizon=8, draws=10)
    pd.testing.assert_frame_equal(both[both["landmark"] == 5], pd.DataFrame(second))
    with pytest.raises(pj.DataError, match="followed until 30"):
        marginal.score(landmark=5, horizon=30, draws=10)
    with pytest.raises(pj.SpecificationError, match="after its landmark"):
        marginal.score(landmark=5, horizon=3)


OPTIONS = {"landmark": 2, "horizon": 6, "folds": 3, "chains": 2}


@pytest.fixture(scope="module")
def validated(competing):
    return pj.cross_validate(competing, **OPTIONS)


def test_cross_validation_scores_each_subject_once(validated, marginal):
    apparent = marginal.score(landmark=2, horizon=6, leave_out=False)
    assert validated[["at_risk", "cases", "brier_null"]].to_numpy() == pytest.approx(
        apparent[["at_risk", "cases", "brier_null"]].to_numpy(), abs=1e-5
    )
    assert validated["auc"]["dead"] == pytest.approx(apparent["auc"]["dead"], abs=0.03)
    assert len(integrate.signatures) <= 2  # with and without curves


def test_no_subject_is_scored_by_a_fold_that_saw_it(competing, validated, monkeypatch):
    predict = scores.predict

    def spoilt(part, *arguments):
        found = predict(part, *arguments)
        for each in found:
            each.risk[np.isin(each.ids, part.posterior.model.study.ids)] = 1
        return found

    monkeypatch.setattr(scores, "predict", spoilt)
    found = pj.cross_validate(competing, **OPTIONS)
    assert found["brier"].tolist() == pytest.approx(validated["brier"].tolist())


def test_folds_run_on_a_dask_cluster(competing, validated):
    distributed = pytest.importorskip("distributed")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        found = pj.cross_validate(competing, executor=client.get_executor(), **OPTIONS)
    # Workers use other BLAS threads, whose rounding sends the chains another way.
    limits = [name for name in found if name.endswith(("lower", "upper"))]
    pd.testing.assert_frame_equal(
        found.drop(columns=limits), validated.drop(columns=limits), atol=0.005
    )
    # Other risks reorder the bootstrap, whose 200 samples give a margin to about 5%.
    pd.testing.assert_frame_equal(found[limits], validated[limits], atol=0.02)


@pytest.mark.parametrize("last", ["a", "censored"])
def test_a_horizon_past_all_follow_up_is_refused(last):
    visits, subjects, _, _ = by_hand(30, 1)
    subjects.loc[0, ["follow_up", "status"]] = [10.5, last]
    fit = fixed(pj.JointModel(pj.Study(visits, subjects, **SIMULATED), LINE, WEIBULL), TRUTH)
    with pytest.raises(pj.DataError, match=r"until 11\. The longest follow-up is 10\.5"):
        fit.score(landmark=1, horizon=11)


def test_paired_differences_match_riskregression():
    # Its contrasts, each with its 95% interval.
    expected = {"auc": (0.0744881, 0.0065, 0.1425), "brier": (-0.0584791, -0.0783, -0.0387)}
    visits, subjects = pj.datasets.pbc()
    first, end = visits.groupby("id").first(), np.ceil(subjects["years"].to_numpy() * 2) / 2
    cause = subjects["status"].map({"alive": -1, "dead": 0, "transplanted": 1}).to_numpy()
    risks = (first["bili"] / (first["bili"] + 4)).round(1), (1 / first["albumin"]).round(2)
    a, b = (scored(risk.to_numpy()[:, None], end, cause, 7.2) for risk in risks)
    found = a.difference(b).iloc[0]
    for measure, (change, lower, upper) in expected.items():
        assert found[measure] == pytest.approx(change, abs=1e-6)
        width = found[f"{measure}_upper"] - found[f"{measure}_lower"]
        assert width == pytest.approx(upper - lower, rel=0.12)


def test_further_measures_are_their_definitions_without_censoring():
    rng = np.random.default_rng(0)
    risk = rng.beta(2, 4, 20_000)
    case = rng.random(len(risk)) < special.expit(0.3 + 0.7 * special.logit(risk))
    found = scored(risk[:, None], np.where(case, 1.0, 3.0), np.where(case, 0, -1), 2.0)
    called, roc = risk > 0.3, found.roc([0.3]).iloc[0]
    expected = called[case], ~called[~case], case[called], ~case[~called]
    assert roc.iloc[-4:].tolist() == pytest.approx([each.mean() for each in expected])
    benefit = np.mean(called * np.where(case, 1, -0.3 / 0.7))
    assert found.net_benefit([0.3])["net_benefit"].item() == pytest.approx(benefit)
    slope = found.calibration_slope().iloc[0]
    assert slope["slope_lower"] < 0.7 < slope["slope_upper"] < 0.8
    curve = found.calibration_curve()
    truth = special.expit(0.3 + 0.7 * special.logit(curve["predicted"]))
    assert curve["observed"].tolist() == pytest.approx(truth.tolist(), abs=0.03)


def test_stacking_finds_the_mixture_that_made_the_outcomes():
    rng = np.random.default_rng(0)
    risks = rng.random((3, 20_000, 1))
    case = rng.random(20_000) < 0.7 * risks[0, :, 0] + 0.3 * risks[1, :, 0]
    each = [scored(r, np.where(case, 1.0, 3.0), np.where(case, 0, -1), 2.0) for r in risks]
    assert pj.Scores.stacking_weights(each) == pytest.approx([0.7, 0.3, 0], abs=0.02)


def test_censoring_by_the_marker_leaves_default_scores_as_without_it():
    visits, subjects, *_ = by_hand(8000, 2)
    rng = np.random.default_rng(1)
    leaves = visits[
        (rng.random(len(visits)) < special.expit(visits["y"] - 3.5)) & (visits["t"] > 2)
    ]
    left = subjects["id"].map(leaves.groupby("id")["t"].min() + 0.01)
    fewer = subjects.assign(
        follow_up=np.fmin(subjects["follow_up"], left),
        status=subjects["status"].mask(left < subjects["follow_up"], "censored"),
    )
    fit = fixed(pj.JointModel(pj.Study(visits, subjects, **SIMULATED), LINE, WEIBULL), TRUTH)
    study = pj.Study(visits, fewer, late_visits="drop", **SIMULATED)
    whole, default, plain = (
        fit.score(data, landmark=2, horizon=6, censoring=model).loc["a", ["brier", "brier_null"]]
        for data, model in [(None, "cox"), (study, "cox"), (study, "kaplan-meier")]
    )
    assert default.tolist() == pytest.approx(whole.tolist(), abs=0.008)
    assert abs(plain["brier_null"] - whole["brier_null"]) > 0.02


def test_leaving_out_is_the_conjugate_posterior_without_the_subject():
    end, is_case = np.linspace(0.2, 3, 12), np.arange(12) % 2 == 0
    table = pd.DataFrame({"id": range(12), "follow_up": end})
    study = pj.Study(None, table.assign(status=np.where(is_case, "a", "censored")), **SIMULATED)
    flat = {"a_log_rate": pj.Prior("Normal", mu=0, sigma=100)}
    model = pj.JointModel(study, {}, {"a": pj.Hazard("1", "constant")}, priors=flat)
    found = model.fit(**QUIET).score(landmark=0, horizon=2, draws=2000)
    exposure = end.sum() - end
    expected = 1 - (exposure / (exposure + 2)) ** (is_case.sum() - is_case)
    assert found._windows[0].risk[:, 0] == pytest.approx(expected, abs=0.015)
    assert found["validation"].item() == "leave-one-out"


def test_landmarks_by_subject_are_each_subjects_own(marginal):
    ids = marginal.model.study.ids
    landmark = pd.Series(1.0 + ids % 2, ids)
    (window,) = marginal.score(landmark=landmark, horizon=6, leave_out=False, draws=10)._windows
    study = marginal.model.study.select(window.predictions.ids)
    risks = marginal.predict_risk(
        study.visits, study.subjects, landmark=landmark, times=6, draws=10
    )
    assert window.risk[:, 0] == pytest.approx(risks.query("cause == 'dead'")["mean"], abs=1e-6)
    assert len(study) == (marginal.model.study.subjects["years"] > landmark.to_numpy()).sum()


def test_the_integrated_brier_score_of_an_exponential_is_its_closed_form():
    end = stats.expon.ppf((np.arange(2000) + 0.5) / 2000)
    table = pd.DataFrame({"id": range(2000), "follow_up": end, "status": "a"})
    model = pj.JointModel(pj.Study(None, table, **SIMULATED), {}, {"a": pj.Hazard("1", "constant")})
    found = fixed(model, {"a_log_rate": 0}).score(landmark=0, horizon=np.linspace(0.1, 2, 20))
    expected = (1 - np.exp(-2) - (1 - np.exp(-4)) / 2) / 2
    assert found.integrated_brier()["brier"].item() == pytest.approx(expected, abs=1e-3)


def test_a_subject_censored_at_the_horizon_is_a_control_however_long_others_are_followed():
    rng = np.random.default_rng(0)
    risk = rng.random((300, 1))
    case = rng.random(300) < risk[:, 0]
    end = np.where(case, 1.0, 5.0)
    end[np.argmin(case)] = 5.01
    found = scored(risk, end, np.where(case, 0, -1), 5.0)
    assert found["brier"].item() == pytest.approx(np.mean((case - risk[:, 0]) ** 2))


@pytest.mark.parametrize("folds", [None, 5])
def test_holding_subjects_out_does_not_sort_tied_risks_by_outcome(folds):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=600)
    end = rng.exponential(10 / (1 + x))
    table = pd.DataFrame({"id": range(600), "x": x, "end": end, "status": "a"})
    study = pj.Study(None, table, id="id", time="t", follow_up="end", status="status", censored="c")
    model, window = pj.JointModel(study, {}, {"a": pj.Hazard("x", "constant")}), {"landmark": 0}
    if folds:
        scores = pj.cross_validate(model, **window, horizon=3, folds=folds)
    else:
        scores = model.fit(**QUIET).score(**window, horizon=3)
    assert scores["auc"].item() == pytest.approx((1 + x[end < 3].mean() - x[end > 3].mean()) / 2)
    shares = [np.mean(end[x == arm] < 3) for arm in (0, 1)]
    assert scores.calibration["observed"].tolist() == pytest.approx(shares)
