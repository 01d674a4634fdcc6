"""AUC, Brier score, calibration and cross-validation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint._check import scores
from pmjoint._kernel.integral import integrate

from .studies import LINE, SIMULATED, TRUTH, WEIBULL, by_hand, fixed


def test_scores_match_riskregression():
    # From Score() in R's riskRegression 2022.11.28. Times and risks are tied, also at the horizon.
    visits, subjects = pj.datasets.pbc()
    bili = visits.groupby("id")["bili"].first().to_numpy()
    risk = np.c_[(bili / (bili + 4)).round(1), (5 / subjects["age"]).round(2)]
    cause = subjects["status"].map({"alive": -1, "dead": 0, "transplanted": 1}).to_numpy()
    predictions = scores.Predictions(
        0, 7, ("dead", "transplanted"), np.ceil(subjects["years"].to_numpy() * 2) / 2, cause, risk
    )
    found = scores.score([predictions], 0.95)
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
    apparent = marginal.score(landmark=2, horizon=6)
    assert validated[["at_risk", "cases", "brier_null"]].to_numpy() == pytest.approx(
        apparent[["at_risk", "cases", "brier_null"]].to_numpy()
    )
    assert validated["auc"]["dead"] == pytest.approx(apparent["auc"]["dead"], abs=0.03)
    assert len(integrate.signatures) == 1


def test_a_fold_never_sees_the_subjects_that_it_predicts(competing, monkeypatch):
    predict, seen = scores.predict, []

    def spy(model, draws, study, *window):
        seen.append((set(model.study.ids), set(study.ids)))
        return predict(model, draws, study, *window)

    monkeypatch.setattr(scores, "predict", spy)
    pj.cross_validate(competing, **OPTIONS)
    assert all(not trained & held and len(trained | held) == 312 for trained, held in seen)
    assert sum(len(held) for _, held in seen) == 312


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
