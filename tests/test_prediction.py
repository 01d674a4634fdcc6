"""Predicted risks and trajectories."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmjoint as pj

from . import cases, oracle
from .studies import LINE, QUIET, SIMULATED, TRUTH, WEIBULL, by_hand, fixed, pbc_model

VISITS, SUBJECTS = pj.datasets.pbc()
ALIVE = SUBJECTS[SUBJECTS["years"] > 4].drop(columns=["years", "status"])
THEIRS = VISITS[VISITS["id"].isin(ALIVE["id"])]
FAR = {"assume": pj.Assume(trajectories="continue")}


def posterior_grid(case, s, landmark):
    v = cases.VISITS[(cases.VISITS.id == s.id) & (cases.VISITS.t <= landmark)]
    hazards = case.hazards(s)
    b, terms = oracle.grid(
        lambda b: (
            case.log_markers(v, b, s) + oracle.log_survival(hazards, b, landmark, case.breaks)
        ),
        oracle.covariance(case.truth),
    )
    weights = special.softmax(terms)
    return b[weights > 1e-8], weights[weights > 1e-8], hazards


def ask(case, method, **question):
    subjects = case.subjects.drop(columns=["end", "status"])
    return getattr(fixed(case.model(), case.truth), method)(
        cases.VISITS[cases.VISITS.id.isin(subjects.id)], subjects, **question
    )


@pytest.mark.parametrize(
    ("name", "landmark"),
    [
        ("weibull", 2),
        ("weibull below 1", 0),
        ("spline", 0.5),
        ("piecewise", 2),
        ("area", 1),
        ("lag", 0.5),
        ("two markers", 2),
        ("bernoulli", 2),
        ("serial", 2),
        ("entry", 3),
    ],
)
def test_risks_match_brute_force(name, landmark):
    case, times = cases.CASES[name], [3.5, 6.0]
    found = ask(case, "predict_risk", landmark=landmark, times=times).set_index(
        ["id", "cause", "time"]
    )["mean"]
    for s in case.subjects.iloc[[0, 1, 5]].itertuples():
        b, weights, hazards = posterior_grid(case, s, landmark)
        before = oracle.log_survival(hazards, b, landmark, case.breaks)
        for time in times:
            free = np.exp(oracle.log_survival(hazards, b, time, case.breaks) - before)
            first = np.exp(oracle.log_event(hazards, b, time, [0], case.breaks, landmark) - before)
            expected = {"a": first, "b": 1 - free - first, "event-free": free}
            for cause, risk in expected.items():
                assert found[s.id, cause, time] == pytest.approx(weights @ risk, abs=0.002)


def test_a_covariate_keeps_its_value_from_the_landmark():
    case = cases.CASES["changing covariate"]
    fit, subjects = fixed(case.model(), case.truth), case.subjects.drop(columns=["end", "status"])
    cut = cases.VISITS[cases.VISITS.t <= 1.5]
    results = [
        fit.predict_risk(visits, subjects, landmark=1.5, times=5) for visits in (cases.VISITS, cut)
    ]
    pd.testing.assert_frame_equal(*results)
    with pytest.raises(pj.DataError, match="no value by the landmark for subjects 2"):
        fit.predict_risk(cases.VISITS, subjects, landmark=0.2, times=5)


def test_trajectories_match_brute_force():
    case = cases.CASES["weibull"]
    fit, subjects = fixed(case.model(), case.truth), case.subjects.drop(columns=["end", "status"])
    many = pj.Fit(fit.model, fit.idata.isel(draw=[0] * 2000))
    found = many.predict_marker(cases.VISITS, subjects, landmark=2, times=4, draws=2000).set_index(
        "id"
    )
    for s in case.subjects.itertuples():
        b, weights, _ = posterior_grid(case, s, 2)
        u = cases.line(4, b, s)[:, 0]
        mean, sd = weights @ u, np.sqrt(np.cov(u, aweights=weights, bias=True))
        assert found["mean"][s.id] == pytest.approx(mean, abs=0.03 * sd)
        assert weights @ (u < found["upper"][s.id]) == pytest.approx(0.975, abs=0.012)
        assert weights @ stats.norm.cdf(found["new_lower"][s.id], u, 0.4) == pytest.approx(
            0.025, abs=0.012
        )


def test_a_new_value_follows_a_correlated_residual():
    case = cases.CASES["serial"]
    fit = fixed(case.model(), case.truth)
    many = pj.Fit(fit.model, fit.idata.isel(draw=[0] * 200))
    soon = many.predict_marker(
        cases.VISITS.iloc[:2], pd.DataFrame({"id": [0], "x": [0]}), times=1.0001
    )
    assert soon[["new_lower", "new_upper"]].to_numpy() == pytest.approx(1.9, abs=0.02)


def test_population_curves_average_over_the_effects():
    profiles, case = pd.DataFrame({"x": [0, 1]}), cases.CASES["poisson"]
    means = fixed(case.model(), case.truth).population_marker(profiles, times=2)
    variance = 0.81 + 4 * 0.054 + 4 * 0.04
    assert means["mean"].tolist() == pytest.approx(
        np.exp(1.4 - 0.3 * profiles["x"] + variance / 2).tolist()
    )
    _, subjects, time, cause = by_hand(20_000, 3)
    fit = fixed(pj.JointModel(pj.Study(*by_hand(50, 0)[:2], **SIMULATED), LINE, WEIBULL), TRUTH)
    risks = (
        fit.population_risk(subjects[["x", "w"]][:2000], times=5).groupby("cause")["mean"].mean()
    )
    assert risks["a"] == pytest.approx(np.mean((cause == "a") & (time <= 5)), abs=0.012)


def test_risks_are_calibrated_on_new_subjects():
    fit = pj.JointModel(pj.Study(*by_hand(3000, 10)[:2], **SIMULATED), LINE, WEIBULL).fit(**QUIET)
    visits, subjects, time, cause = by_hand(20_000, 20)
    known = (subjects["follow_up"] > 2).to_numpy()
    risks = fit.predict_risk(
        visits[visits["id"].isin(subjects["id"][known])],
        subjects[known],
        landmark=2,
        times=6,
        draws=20,
    )
    for label in "ab":
        risk = risks["mean"][risks["cause"] == label].to_numpy()
        frame = pd.DataFrame({"risk": risk, "event": ((cause == label) & (time <= 6))[known]})
        deciles = frame.groupby(pd.qcut(risk, 10), observed=True).mean()
        assert (deciles["risk"] - deciles["event"]).abs().max() < 0.04


@pytest.mark.parametrize("method", ["predict_risk", "predict_marker"])
def test_alone_in_a_batch_or_reordered(marginal, method):
    def predict(visits, subjects):
        frame = getattr(marginal, method)(visits, subjects, landmark=4, times=[5, 9], draws=20)
        return frame[frame["id"] == 11].select_dtypes("number").to_numpy()

    batch = predict(THEIRS, ALIVE)
    assert predict(THEIRS[THEIRS["id"] == 11], ALIVE[ALIVE["id"] == 11]) == pytest.approx(
        batch, abs=1e-12
    )
    assert predict(THEIRS[::-1], ALIVE[::-1]) == pytest.approx(batch, abs=1e-12)
    assert predict(THEIRS.merge(ALIVE), None) == pytest.approx(batch, abs=1e-12)


def test_risks_start_at_zero_and_rise_far_into_the_future(marginal):
    risks = marginal.predict_risk(
        THEIRS, ALIVE, landmark=4, times=[4, 5, 10, 14, 20, 50], draws=10, return_draws=True, **FAR
    )
    assert (risks.sel(cause=["dead", "transplanted"]).diff("time") >= 0).all()
    assert (risks.sel(cause="event-free", time=4) == 1).all()


def test_risks_far_into_the_future_match_a_closed_form():
    # Both hazards are constant and share exp(0.7 b0), so the causes keep the ratio of their rates.
    hazards, times = dict.fromkeys("ab", pj.Hazard("shared(y)", "constant")), np.array([5, 20, 200])
    study = pj.Study(cases.VISITS, cases.SUBJECTS, **cases.STUDY)
    params = {"y_coef[Intercept]": 1.0, "y_sigma": 0.4, "re_sd[y:Intercept]": 0.9}
    for cause, rate in [("a", 0.05), ("b", 0.15)]:
        params |= {f"{cause}_log_rate": np.log(rate), f"{cause}_coef[shared(y)[Intercept]]": 0.7}
    fit = fixed(pj.JointModel(study, {"y": "y ~ 1"}, hazards), params)
    risks = fit.predict_risk(None, pd.DataFrame({"id": [0]}), landmark=0, times=times)
    b = np.linspace(-8, 8, 401)
    free = np.exp(-0.2 * times[:, None] * np.exp(0.7 * b)) @ special.softmax(-0.5 * (b / 0.9) ** 2)
    for cause, expected in [("a", (1 - free) / 4), ("b", (1 - free) * 0.75), ("event-free", free)]:
        assert risks["mean"][risks["cause"] == cause].tolist() == pytest.approx(expected, abs=0.002)


def test_a_risk_that_no_rule_settles_says_so():
    # With this association the risk is a step in b, and lands between any rule's nodes.
    study = pj.Study(cases.VISITS, cases.SUBJECTS, **cases.STUDY)
    hazards = {"a": pj.Hazard("shared(y)", "constant", ["a", "b"])}
    params = {"y_coef[Intercept]": 1.0, "y_sigma": 0.4, "re_sd[y:Intercept]": 1.0}
    params |= {"a_log_rate": -30.0, "a_coef[shared(y)[Intercept]]": 1000.0}
    fit = fixed(pj.JointModel(study, {"y": "y ~ 1"}, hazards), params)
    with pytest.warns(pj.ConvergenceWarning, match="risk has not settled for subjects"):
        fit.population_risk(times=1)


def test_a_spline_baseline_is_flat_past_the_last_follow_up(marginal):
    hazard = marginal.baseline_hazard([SUBJECTS["years"].max(), 20, 100])
    assert (hazard.groupby("cause")["median"].nunique() == 1).all()


def test_few_or_no_values_need_no_made_up_outcome():
    model = pbc_model("pbc_three")
    fit = fixed(model, model.maximize().params)
    subject = pd.DataFrame({"id": ["new"], "age": [50], "drug": ["placebo"]})

    def risk(visits):
        return fit.predict_risk(visits, subject, landmark=1, times=5)["mean"][0]

    one = pd.DataFrame({"id": ["new"], "year": [0.5], "bili": [20.0]})
    assert risk(None) == risk(one[:0]) == risk(one.assign(bili=np.nan))
    assert risk(one) == risk(one.assign(albumin=np.nan, protime=None)) > risk(None) + 0.4
    with pytest.raises(pj.DataError, match="Did you mean 'Albumin'"):
        risk(one.assign(Albumin=3.0))


def test_levels_keep_their_training_meaning(marginal):
    subject = pd.DataFrame({"id": [1], "age": [50], "drug": pd.Categorical(["placebo"])})
    both = pd.DataFrame({"id": [1, 2], "age": 50, "drug": ["placebo", "penicillamine"]})
    alone, together = (
        marginal.predict_risk(None, s, landmark=0, times=3)["mean"][0] for s in (subject, both)
    )
    assert alone == pytest.approx(together, abs=1e-12)
    for drug in ("aspirin", 1):
        with pytest.raises(pj.DataError, match="has not seen"):
            marginal.predict_risk(None, subject.assign(drug=drug), landmark=0, times=3)


def test_visits_after_the_landmark_are_never_read(marginal):
    spoilt = THEIRS.assign(bili=THEIRS["bili"].where(THEIRS["year"] <= 2, 0.0))
    results = [
        marginal.predict_risk(v, ALIVE, landmark=2, times=6, draws=5)
        for v in (spoilt, THEIRS[THEIRS["year"] <= 2])
    ]
    pd.testing.assert_frame_equal(*results)


def test_a_landmark_and_horizon_for_each_subject(marginal):
    subjects = ALIVE[:3].assign(seen=[1.0, 2.5, 4.0], until=[3.0, 9.0, 5.0])
    visits = THEIRS[THEIRS["id"].isin(subjects["id"])]
    found = marginal.predict_risk(
        visits, subjects, landmark="seen", horizon=subjects.set_index("id")["until"], draws=5
    )
    for s in subjects.itertuples():
        alone = marginal.predict_risk(
            visits[visits["id"] == s.id],
            subjects.loc[[s.Index]],
            landmark=s.seen,
            times=s.until,
            draws=5,
        )
        assert found[found["id"] == s.id]["mean"].tolist() == pytest.approx(
            alone["mean"].tolist(), abs=1e-12
        )


def test_impossible_questions_are_refused(marginal):
    with pytest.raises(pj.DataError, match="shows an event by then for subjects 1, 3"):
        marginal.predict_risk(VISITS, SUBJECTS, landmark=4, times=6)
    with pytest.raises(pj.DataError, match="study's clock"):
        marginal.predict_risk(THEIRS, ALIVE, landmark=4, times=[1, 2])
    with pytest.raises(pj.SpecificationError, match="1,000 times"):
        marginal.predict_risk(THEIRS, ALIVE, landmark=4, times=np.arange(5, 9000))
