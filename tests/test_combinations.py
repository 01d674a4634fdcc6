"""Pools and stacks answer every call of a fit, as the mixture of their fits' posteriors."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import LINE, SIMULATED, TRUTH, WEIBULL, by_hand, covariates, fixed

VISITS, SUBJECTS, *_ = by_hand(150, 0)
PATIENT = VISITS[VISITS["id"] == 3], SUBJECTS.loc[SUBJECTS["id"] == 3, ["id", "x", "w"]]


@pytest.fixture(scope="module")
def imputed():
    """Fits to two tables that differ in a covariate, and in a parameter by a known amount."""
    models = [
        pj.JointModel(pj.Study(VISITS, SUBJECTS.assign(w=w), **SIMULATED), LINE, WEIBULL)
        for w in (SUBJECTS["w"], SUBJECTS["w"] / 2)
    ]
    return [fixed(m, TRUTH | {"a_coef[x]": x}) for m, x in zip(models, [0.5, 1.5], strict=True)]


CALLS = {
    "predict_risk": (PATIENT, {"landmark": 1, "times": [3, 6]}, "mean"),
    "predict_state": (PATIENT, {"landmark": 1, "times": 3}, "mean"),
    "population_risk": ([covariates(2)], {"times": 4}, "mean"),
    "population_marker": ([covariates(2)], {"times": 4}, "mean"),
    "contrast": ([{"x": [0, 1]}], {"times": 4}, "mean"),
    "mediation": ([{"x": [0, 1]}], {"times": 4}, "mean"),
    "fitted": ([], {}, "fitted"),
    "linear_predictor": ([], {}, "a"),
    "random_effects": ([], {}, "mean"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_mixtures_mean_is_the_weighted_mean_of_its_fits(imputed, name):
    arguments, options, column = CALLS[name]
    mixed = pj.Combination(dict(enumerate(imputed)), np.array([0.25, 0.75]))
    first, second, found = (
        getattr(f, name)(*arguments, **options)[column] for f in (*imputed, mixed)
    )
    assert np.allclose(found, 0.25 * first + 0.75 * second)


def test_draws_counts_those_of_all_the_fits(imputed):
    pooled, question = pj.pool(imputed), {"landmark": 1, "times": 3, "return_draws": True}
    for call in (pooled.predict_risk, pooled.predict_marker):
        assert call(*PATIENT, draws=20, **question).sizes["draw"] == 20
    people = covariates(30_000).assign(id=range(30_000)).clip(-3, None)
    found = pooled.predict_risk(None, people, landmark=0, times=0, draws=20)
    assert len(found) == 90_000


def test_a_pool_scores_the_mean_of_its_fits_risks(imputed):
    window = {"landmark": 2, "horizon": 6}
    risks = [fit.score(**window)._windows[0].risk for fit in (*imputed, pj.pool(imputed))]
    assert risks[2] == pytest.approx((risks[0] + risks[1]) / 2)


@pytest.mark.parametrize("subjects", [True, False])
def test_a_saved_stack_opens_as_it_was(imputed, subjects, tmp_path):
    mixed = pj.Combination({"one": imputed[0], 2: imputed[1]}, np.array([0.3, 0.7]))
    mixed.save(tmp_path / "both.nc", subjects=subjects)
    loaded = pj.load(tmp_path / "both.nc")
    pd.testing.assert_series_equal(loaded.weights, mixed.weights)
    pd.testing.assert_frame_equal(
        *(x.predict_risk(*PATIENT, landmark=1, times=4) for x in (loaded, mixed))
    )
    assert loaded.fits["one"].model._bound.has_study == subjects


@pytest.mark.filterwarnings("ignore:Dataset.to_array:FutureWarning")  # raised inside ArviZ
def test_a_pool_of_one_fit_twice_is_that_fit(marginal):
    fit, patient = marginal, [t[t["id"] == 11] for t in pj.datasets.pbc()]
    pooled = pj.pool([fit, fit])
    assert pooled.params.to_dict() == pytest.approx(fit.params.to_dict())
    assert pooled.loo().elpd == pytest.approx(fit.loo().elpd)
    for name, arguments in {
        "baseline_hazard": [[2]],
        "hazard_ratio_curve": ["value(bili)"],
    }.items():
        ours, theirs = (getattr(each, name)(*arguments)["median"] for each in (pooled, fit))
        # The pool takes every other draw of each fit, so it differs by Monte Carlo error.
        assert ours.tolist() == pytest.approx(theirs.tolist(), rel=0.03)
    for name in ("prior_influence", "residuals", "random_effects"):
        pd.testing.assert_frame_equal(getattr(pooled, name)(), getattr(fit, name)())
    assert len(pooled.plot_prediction(*patient, landmark=2, horizon=8).axes) == 2
    assert "dead_coef" in pooled.plot().data
    assert pooled.thin(50).fits[0].idata["posterior"].sizes["draw"] == 50
    public = {name for name in dir(pj.Fit) if not name.startswith("_")}
    assert public - set(dir(pooled)) == {"formulation", "integration"}


def test_a_marker_and_its_log_are_not_averaged(caplog):
    study = pj.Study(VISITS.assign(y=np.exp(VISITS["y"])), SUBJECTS, **SIMULATED)
    markers = [{"y": pj.Marker(f"{y} ~ t + x", "t")} for y in ("y", "log(y)")]
    mixed = pj.pool([fixed(pj.JointModel(study, each, WEIBULL), TRUTH) for each in markers])
    for ask in (
        lambda: mixed.population_marker(covariates(1), times=1),
        lambda: mixed.predict_marker(None, PATIENT[1], times=1),
        mixed.summary,
        mixed.hazard_ratios,
        mixed.loo,
    ):
        with pytest.raises(pj.SpecificationError, match="response"):
            ask()
    assert set(mixed.contrast({"x": [0, 1]}, times=3)["quantity"]) == {"risk", "rmst"}
    assert "has no rows" in caplog.text


@pytest.mark.parametrize("random", ["0 + latent_class", "latent_class"])
def test_latent_classes_are_numbered_alike_before_they_are_pooled(random):
    markers = {"y": pj.Marker("y ~ t + latent_class", random)}
    hazards = {"a": pj.Hazard("latent_class", "constant", ["a", "b"])}
    study = pj.Study(VISITS, SUBJECTS, **SIMULATED)
    model = pj.JointModel(study, markers, hazards, random_effects=pj.LatentClasses(2))
    # One model under both labellings. Within its class, an intercept has the sd 0.3 or 0.6.
    ours = [0.2, 0.2, 1.5, 0.4, np.log(3), -3, -0.5]
    theirs = [1.7, 0.2, -1.5, 0.4, -np.log(3), -3 + np.log(3), 0.5]
    spreads = [[0.3, 0.6, 0], [0.6, 0.3, 0]]
    if random == "latent_class":
        gap = np.hypot(0.3, 0.6)
        spreads = [[0.3, gap, -0.3 / gap], [0.6, gap, -0.6 / gap]]
    fits = [
        fixed(model, dict(zip(model.parameters, [*values, *spread], strict=True)))
        for values, spread in zip([ours, theirs], spreads, strict=True)
    ]
    pooled = pj.pool(fits)
    assert pooled.hazard_ratios()[["lower", "upper"]].to_numpy() == pytest.approx(3)
    assert pooled.params.to_dict() == pytest.approx(fits[0].params.to_dict(), abs=1e-8)
    by_class = pd.DataFrame({"latent_class": [0, 1]})
    pd.testing.assert_frame_equal(
        *(f.population_risk(by_class, times=3) for f in (pooled, fits[0]))
    )
    assert np.allclose(pooled.class_probabilities(), fits[0].class_probabilities(), atol=1e-3)


def test_an_estimate_contrasts_as_its_normal_approximation_does():
    rng = np.random.default_rng(0)
    x = np.arange(2000) % 2
    subjects = pd.DataFrame({"id": range(2000), "x": x, "status": "a"})
    subjects["follow_up"] = rng.exponential(10 / (1 + x))
    model = pj.JointModel(
        pj.Study(None, subjects, **SIMULATED), {}, {"a": pj.Hazard("x", "constant")}
    )
    found = model.maximize().contrast({"x": [0, 1]}, times=5).iloc[0]
    totals = 5 / subjects.groupby("x")["follow_up"].mean().to_numpy()
    error = np.hypot(*(totals * np.exp(-totals))) / np.sqrt(1000)  # by the delta method
    assert found["mean"] == pytest.approx(-np.diff(np.exp(-totals)).item(), abs=0.02 * error)
    assert found["upper"] - found["lower"] == pytest.approx(3.92 * error, rel=0.05)


def test_a_mixtures_predictive_check_has_the_spread_between_its_fits():
    model = pj.JointModel(pj.Study(VISITS, SUBJECTS, **SIMULATED), LINE, WEIBULL)
    fits = [fixed(model, TRUTH | {"y_sigma": sigma}) for sigma in (0.01, 10)]
    sd = pj.pool(fits).posterior_predictive().curves.query("statistic == 'sd'").iloc[0]
    assert sd["lower"] == pytest.approx(0.9, abs=0.2)  # the sd of the intercepts alone
    assert sd["upper"] == pytest.approx(10, abs=1.5)
    other = pj.JointModel(pj.Study(VISITS[1:], SUBJECTS, **SIMULATED), LINE, WEIBULL)
    with pytest.raises(pj.SpecificationError, match="no one study"):
        pj.pool([fits[0], fixed(other, TRUTH)]).posterior_predictive()
