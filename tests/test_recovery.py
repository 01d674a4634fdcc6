"""Each feature's parameters come back from data simulated with it, and it works in every call."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .cases import CASES
from .studies import (
    LINE,
    QUIET,
    SIMULATED,
    TRUTH,
    WEIBULL,
    assert_recovers,
    by_hand,
    covariates,
    fixed,
    simulated,
)

FEATURES = [name for name in CASES if name not in ("constant", "spline", "unlinked marker")]
PLAIN = ("weibull", "slope", "interaction", "curve", "effect that steps", "entry", "interval")
PLAIN += ("weibull below 1", "running mean", "lag", "effect that drifts", "entrants", "poisson")
PLAIN += ("interval and entrants", "beta", "bernoulli")  # each is like one that is tried


def enlarged(name, subjects):
    case = CASES[name]
    template = case.model()
    study = template.simulate(
        case.truth, 4, subjects=subjects, visits=np.arange(0, 6, 0.75), censoring=(4.5, 6)
    )
    return template.with_study(study), case.truth


@pytest.mark.parametrize("name", FEATURES)
def test_parameters_are_recovered(name):
    model, truth = enlarged(name, 600 if name in ("beta", "two markers") else 1500)
    assert_recovers(model.maximize(), truth)


@pytest.mark.filterwarnings(
    "ignore::pmjoint.ConvergenceWarning", "ignore:Estimated shape parameter"
)
@pytest.mark.parametrize("name", [name for name in FEATURES if name not in PLAIN])
def test_a_feature_works_in_every_call(name, tmp_path):
    model, _ = enlarged(name, 100)
    short = {"draws": 150, "tune": 100, "target_accept": 0.8} | QUIET
    fit, other = model.fit("marginal", **short), model.fit("sampled", **short)
    assert pj.compare_formulations(fit, other).parameters["difference_mcse"].abs().max() < 5
    assert fit.loo().elpd == pytest.approx(other.loo().elpd, abs=3)
    assert abs(fit.residuals(draws=20)["residual"].mean()) < 0.2
    assert abs(fit.residuals("martingale", draws=20)["residual"].mean()) < 0.05
    assert fit.posterior_predictive(30).summary["p"].mean() > 0.2

    subjects = model.study.subjects.drop(columns=["status", "end"])
    question = {
        "visits": model.study.visits,
        "subjects": subjects,
        "landmark": 2,
        "times": [3, 5],
        "draws": 10,
    }
    risks, paths = fit.predict_risk(**question), fit.predict_marker(**question)
    by_time = risks[risks["cause"] != "event-free"].set_index("time")["mean"]
    assert (by_time[3].to_numpy() < by_time[5].to_numpy()).all()
    assert risks["mean"].between(0, 1).all()
    assert (paths["lower"] <= paths["mean"]).all()
    fit.save(tmp_path / "fit.nc")
    loaded = pj.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.predict_risk(**question), risks, check_exact=True)
    assert loaded.model.log_likelihood(fit.params).equals(model.log_likelihood(fit.params))


def test_a_spline_baseline_follows_the_true_hazard():
    study = pj.Study(*by_hand(4000, 1)[:2], **SIMULATED)
    fit = pj.JointModel(study, LINE, dict.fromkeys("ab", "x + w + value(y)")).fit(**QUIET)
    curve = fit.baseline_hazard([1, 2, 4, 8], typical=False, ci_prob=0.999).query("cause == 'a'")
    truth = np.exp(-4.6) * 1.3 * curve["time"] ** 0.3
    assert ((curve["lower"] < truth) & (truth < curve["upper"])).all()


def test_simulation_agrees_with_one_written_by_hand():
    n = 20_000
    ours = simulated(n, censoring=10)
    _, _, time, cause = by_hand(n, 5)
    for label in "ab":
        for t in (0.5, 2, 5, 9.9):
            share = ((ours.subjects["status"] == label) & (ours.subjects["follow_up"] <= t)).mean()
            expected = np.mean((cause == label) & (time <= t))
            assert share == pytest.approx(expected, abs=4 * np.sqrt(2 * expected / n))
    assert (
        ours.visits["t"] <= ours.subjects.set_index("id")["follow_up"][ours.visits["id"]].to_numpy()
    ).all()


def test_heavy_delayed_entry_is_corrected():
    visits, subjects, *_ = by_hand(8000, 2)
    subjects["entry"] = np.random.default_rng(0).uniform(0, 7, len(subjects))
    subjects = subjects[subjects["follow_up"] > subjects["entry"]]
    visits = visits[visits["t"] >= visits["id"].map(subjects.set_index("id")["entry"])]
    assert_recovers(
        pj.JointModel(
            pj.Study(visits, subjects, entry="entry", **SIMULATED),
            LINE,
            WEIBULL,
            population="origin",
        ).maximize(),
        TRUTH,
    )
    naive = pj.JointModel(pj.Study(visits, subjects, **SIMULATED), LINE, WEIBULL).maximize()
    assert naive.params["a_shape"] > TRUTH["a_shape"] + 10 * naive.standard_errors["a_shape"]


def test_discrete_effects_are_recovered_in_order():
    markers, points = {"y": pj.Marker("y ~ t + x")}, {"random_effects": pj.Discrete(3)}
    truth = {k: v for k, v in TRUTH.items() if not k.startswith("re_")}
    for c, (point, weight) in enumerate([(-1.0, 0.3), (0.0, 0.5), (1.5, 0.2)]):
        truth |= {f"re_support[{c}, y:Intercept]": point, f"re_weight[{c}]": weight}
    model = pj.JointModel(
        simulated(600, 0, markers, truth=truth, **points), markers, WEIBULL, **points
    )
    assert_recovers(model.maximize(), truth)
    fit = model.fit(**QUIET)
    support, weight = (
        fit.idata["posterior"][name].to_numpy() for name in ("re_support", "re_weight")
    )
    assert (np.diff(support) > 0).all()
    assert (support * weight).sum(axis=-1) == pytest.approx(0, abs=1e-12)
    classes = fit.class_probabilities()
    assert classes.mean().tolist() == pytest.approx([0.3, 0.5, 0.2], abs=0.06)
    assert fit.random_effects()["mean"].to_numpy()[:, 0] == pytest.approx(
        classes @ support.mean(axis=(0, 1)), abs=0.1
    )
    aucs = [each.score(landmark=2, horizon=6)["auc"]["a"] for each in (fit, fixed(model, truth))]
    assert aucs[0] == pytest.approx(aucs[1], abs=0.02) and aucs[1] > 0.6
    assert not fit.posterior_predictive().summary["flagged"].any()
    assert fit.loo().p == pytest.approx(len(truth) - 2, rel=0.25)
    assert fit.population_marker(covariates(1), times=0)["mean"].item() == pytest.approx(
        0.7, abs=0.2
    )
    assert (
        len(fit.predict_marker(model.study.visits, model.study.subjects, times=3, draws=5)) == 600
    )
    with pytest.raises(pj.SpecificationError, match="marginal"):
        model.fit("sampled")
