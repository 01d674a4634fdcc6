"""Predictive checks pass true models, however their events were recorded, and flag wrong ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint._check.multiplicity import adjusted_p_values

from .recorded import DESIGNS, Design, true_model
from .studies import QUIET, SIMULATED, fixed

QUICK = [
    "jittered checks",
    "checks on the study's clock",
    "values until the clean check",
    "quarters from entry, down",
    "illness ends the checks",
    "a value at each flare",
]


def check_of_truth(name, size, seed):
    model, truth = true_model(DESIGNS[name], size, seed)
    return fixed(model, truth).posterior_predictive(random_seed=seed)


@pytest.mark.parametrize("name", QUICK)
def test_the_true_model_passes(name):
    assert not check_of_truth(name, 600, 0).summary["flagged"].any()


@pytest.mark.slow
def test_about_one_true_model_in_100_is_flagged_over_all_ways_of_recording():
    p = np.array(
        [check_of_truth(name, 1000, seed).summary["p"].min() for seed, name in enumerate(DESIGNS)]
    )
    for level in (0.01, 0.1):
        assert (p <= level).sum() <= stats.binom.isf(0.005, len(p), level)


def test_a_fit_to_events_at_checks_passes_and_a_wrong_rate_does_not():
    model, truth = true_model(DESIGNS["two-yearly checks"], 500, 1)
    assert not model.fit(**QUIET).posterior_predictive().summary["flagged"].any()
    wrong = fixed(model, truth | {"b_log_rate": truth["b_log_rate"] + 0.8})
    assert wrong.posterior_predictive().summary["flagged"]["b", "incidence"]


def test_a_ten_point_error_early_in_a_long_follow_up_is_flagged_and_can_be_seen():
    # Of 1,000 subjects, 60% have the event around day 20, and the rest are followed for years.
    rng = np.random.default_rng(0)
    time = np.where(rng.random(1000) < 0.6, rng.gamma(4, 5, 1000), rng.exponential(9000, 1000))
    time, censoring = np.ceil(time), np.ceil(rng.uniform(500, 6000, 1000))
    subjects = pd.DataFrame({"id": range(1000), "follow_up": np.minimum(time, censoring)})
    subjects["status"] = np.where(time <= censoring, "e", "censored")
    study = pj.Study(None, subjects, **SIMULATED)

    def check(knots):
        model = pj.JointModel(study, {}, {"e": pj.Hazard("1", "piecewise", knots=knots)})
        return model.fit(**QUIET).posterior_predictive()

    stiff = check([25, 50, 200])
    error = (stiff.curves["observed"] - stiff.curves["median"]).abs()
    assert 0.08 < error.max() < 0.13
    assert stiff.curves["time"][error.idxmax()] < 25
    assert stiff.summary["flagged"].all()
    assert stiff.plot().axes[0].get_xscale() == "log"
    assert not check([4, 8, 12, 25, 35, 50, 200]).summary["flagged"].any()


def test_p_values_allow_for_every_curve():
    # Whichever of 101 like studies is the observed one, one is flagged, and ten have p under 0.1.
    rng = np.random.default_rng(0)
    curves = [rng.standard_t(df, (101, 8)).cumsum(axis=1) for df in (2, 5, 30, 30, 30, 30)]
    p = [adjusted_p_values([np.roll(c, -i, axis=0) for c in curves]).min() for i in range(101)]
    assert np.sort(p) == pytest.approx(np.arange(1, 102) / 101)


def test_a_heavy_tailed_curve_leaves_the_others_their_power():
    rng, flags = np.random.default_rng(0), []
    for _ in range(30):
        spread = np.sqrt(rng.standard_t(2, (501, 8, 20)).std(axis=2))
        shifted = 0.8 * rng.normal(size=(501, 1)) + 0.6 * rng.normal(size=(501, 30))
        shifted[0] += 5
        flags.append(adjusted_p_values([spread, shifted])[1] <= 0.01)
    assert np.mean(flags) > 0.8


def test_a_few_draws_can_still_flag():
    model, truth = true_model(Design(), 200, 0)
    wrong = fixed(model, truth | {"y_coef[Intercept]": 1.0}, draws=2)
    assert wrong.posterior_predictive(2).summary["flagged"]["y", "mean"]
    assert not model.prior_predictive(2).summary["flagged"].any()


def test_an_ordinal_marker_is_shown_on_the_scale_of_its_scores():
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"id": np.repeat(range(100), 2), "t": [0, 1] * 100})
    visits["y"] = rng.choice([10, 26, 28], 200)
    subjects = pd.DataFrame({"id": range(100), "follow_up": 2, "status": "censored"})
    markers = {"y": pj.Marker("y ~ t", family="ordinal")}
    model = pj.JointModel(pj.Study(visits, subjects, **SIMULATED), markers, {})
    curves = model.prior_predictive().curves.set_index("statistic")
    by_time = visits.groupby("t")["y"]
    assert curves["observed"]["mean"].tolist() == pytest.approx(by_time.mean().tolist())
    assert curves["observed"]["sd"].tolist() == pytest.approx(by_time.std(ddof=0).tolist())
    assert curves["median"]["mean"].between(10, 28).all()


@pytest.mark.parametrize(
    ("status", "options", "advice"),
    [("flare", {"recurrent": True}, r"count\(flare\)"), ("ill", {}, "after='ill'")],
)
def test_a_covariate_that_records_events_is_refused(status, options, advice):
    first = pd.DataFrame({"id": range(20), "start": 0, "follow_up": np.linspace(1, 2, 20)})
    second = first.assign(start=first["follow_up"], follow_up=3, status="dead", number=2)
    rows = pd.concat([first.assign(status=status, number=1), second])
    after = None if options else [None, "ill"]
    hazards = {
        status: pj.Hazard("1", "constant", **options),
        "dead": pj.Hazard("number", "constant", after=after),
    }
    model = pj.JointModel(pj.Study(None, rows, start="start", **SIMULATED), {}, hazards)
    params = dict.fromkeys(model.parameters, 0.0)
    for call in (
        lambda: model.simulate(params),
        model.prior_predictive,
        fixed(model, params).posterior_predictive,
    ):
        with pytest.raises(pj.SpecificationError, match=f"'number'.*{advice}"):
            call()
